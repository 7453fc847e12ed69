"""Other packs' loaders that do what a stock one does, as long as their extra options are left alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from .loaders import STOCK_LOADERS, paged_inputs


class Equivalent(NamedTuple):
    """How a loader that the switch takes over maps to a stock one."""

    stock: str
    #: The stock loader's name for each input that carries over.
    names: Mapping[str, str]
    #: The inputs that mean what stock's do only at these values.
    only: Mapping[str, tuple[Any, ...]] = {}
    #: The input whose value the loader gives as its last output.
    echoed: str | None = None
    #: The name of its Python class, if that is not the node's type.
    class_name: str | None = None


def _same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


_STOCK_DTYPES = ("default", "fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2")
_KJ_OPTIONS: dict[str, tuple[Any, ...]] = {
    "compute_dtype": ("default",),
    "patch_cublaslinear": (False,),
    "sage_attention": ("disabled",),
    "enable_fp16_accumulation": (False,),
}

#: Every loader that the switch takes over: the stock ones, then KJNodes' and Image Saver's.
EQUIVALENTS = {
    **{name: Equivalent(name, _same(*loader.widgets)) for name, loader in STOCK_LOADERS.items()},
    "DiffusionModelLoaderKJ": Equivalent(
        "UNETLoader",
        {"model_name": "unet_name", **_same("weight_dtype")},
        {"weight_dtype": _STOCK_DTYPES, **_KJ_OPTIONS},
    ),
    "CheckpointLoaderKJ": Equivalent(
        "CheckpointLoaderSimple", _same("ckpt_name"), {"weight_dtype": ("default",), **_KJ_OPTIONS}
    ),
    "GGUFLoaderKJ": Equivalent(
        "UnetLoaderGGUFAdvanced",
        {"model_name": "unet_name", **_same("dequant_dtype", "patch_dtype", "patch_on_device")},
        {
            "extra_model_name": ("none",),
            "enable_fp16_accumulation": (False,),
            "attention_override": ("none",),
        },
    ),
    "UNet loader with Name (Image Saver)": Equivalent(
        "UNETLoader", _same("unet_name", "weight_dtype"), echoed="unet_name", class_name="UNETLoaderWithName"
    ),
    "Checkpoint Loader with Name (Image Saver)": Equivalent(
        "CheckpointLoaderSimple",
        _same("ckpt_name"),
        echoed="ckpt_name",
        class_name="CheckpointLoaderWithName",
    ),
}


def paged_type(loader: str) -> str:
    return STOCK_LOADERS[EQUIVALENTS[loader].stock].paged


def paged_arguments(loader: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs of any loader that the switch takes over, as our loader takes them."""
    stock, names, *_ = EQUIVALENTS[loader]
    return paged_inputs(stock, {new: inputs[old] for old, new in names.items() if old in inputs})
