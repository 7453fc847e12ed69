"""Which loader stands for which, and where each input goes."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

DIRECTIONS = ("paged", "stock")
NO_FILE = "none"

_OPTIONS = ("matmul", "kernels", "quantize")
_ENCODERS = ("clip_name", "clip_name2", "clip_name3", "clip_name4")
_STOCK_ENCODERS = ("clip_name1", *_ENCODERS[1:])
FILE_INPUTS = ("unet_name", "text_encoder", "ckpt_name", "vae_name", *_ENCODERS)
_SHARD = re.compile(r"\d{4}-of-\d{4}|\.index.*\.json$", re.IGNORECASE)
_TOWER = re.compile(r"mmproj[^/\\]*\.gguf$", re.IGNORECASE)

#: Our loaders' widgets, in the order in which a saved workflow lists their values.
PAGED_LOADERS = {
    "LoadQuantizedModel": ("unet_name", *_OPTIONS, "weight_dtype", "attention"),
    "LoadQuantizedCLIP": ("clip_name", "type", *_OPTIONS, *_ENCODERS[1:], "device"),
    "LoadQuantizedCheckpoint": ("ckpt_name", *_OPTIONS, "attention"),
    "LoadQuantizedLTXEncoder": ("text_encoder", "ckpt_name", *_OPTIONS, "device"),
    "LoadQuantizedVAE": ("vae_name", "matmul", "kernels"),
}
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("matmul", "kernels", "attention"), "auto"),
    **dict.fromkeys(("weight_dtype", "device", "dequant_dtype", "patch_dtype"), "default"),
    **dict.fromkeys(_ENCODERS[1:], NO_FILE),
    "quantize": "none",
    "type": "stable_diffusion",
    "patch_on_device": False,
}


class StockLoader(NamedTuple):
    paged: str
    widgets: tuple[str, ...]


#: ComfyUI's loaders, then ComfyUI-GGUF's. Of two that fit a node of ours, the first is taken.
STOCK_LOADERS = {
    "UNETLoader": StockLoader("LoadQuantizedModel", ("unet_name", "weight_dtype")),
    "CLIPLoader": StockLoader("LoadQuantizedCLIP", ("clip_name", "type", "device")),
    "DualCLIPLoader": StockLoader("LoadQuantizedCLIP", (*_STOCK_ENCODERS[:2], "type", "device")),
    "TripleCLIPLoader": StockLoader("LoadQuantizedCLIP", _STOCK_ENCODERS[:3]),
    "QuadrupleCLIPLoader": StockLoader("LoadQuantizedCLIP", _STOCK_ENCODERS),
    "CheckpointLoaderSimple": StockLoader("LoadQuantizedCheckpoint", ("ckpt_name",)),
    "LTXAVTextEncoderLoader": StockLoader("LoadQuantizedLTXEncoder", ("text_encoder", "ckpt_name", "device")),
    "VAELoader": StockLoader("LoadQuantizedVAE", ("vae_name",)),
    "UnetLoaderGGUF": StockLoader("LoadQuantizedModel", ("unet_name",)),
    "UnetLoaderGGUFAdvanced": StockLoader(
        "LoadQuantizedModel", ("unet_name", "dequant_dtype", "patch_dtype", "patch_on_device")
    ),
    "CLIPLoaderGGUF": StockLoader("LoadQuantizedCLIP", ("clip_name", "type")),
    "DualCLIPLoaderGGUF": StockLoader("LoadQuantizedCLIP", (*_STOCK_ENCODERS[:2], "type")),
    "TripleCLIPLoaderGGUF": StockLoader("LoadQuantizedCLIP", _STOCK_ENCODERS[:3]),
    "QuadrupleCLIPLoaderGGUF": StockLoader("LoadQuantizedCLIP", _STOCK_ENCODERS),
}


class SideLoader(NamedTuple):
    widget: str
    folder: str
    #: Whether its model works during a diffusion model's steps.
    shares_steps: bool


#: Loaders that the switch takes over, although we have no node for them. A swap leaves them.
SIDE_LOADERS = {
    "ControlNetLoader": SideLoader("control_net_name", "controlnet", True),
    "ModelPatchLoader": SideLoader("name", "model_patches", True),
    "LatentUpscaleModelLoader": SideLoader("model_name", "latent_upscale_models", False),
}
# Inputs that are optional on our loaders only.
_REQUIRED = {"UNETLoader": "weight_dtype", "LTXAVTextEncoderLoader": "device"}
#: ComfyUI's other loaders of diffusion models, and why each stays as it is.
OTHER_LOADERS = {
    "ImageOnlyCheckpointLoader": "no PagedQuant loader gives its CLIP_VISION",
    "unCLIPCheckpointLoader": "no PagedQuant loader gives its CLIP_VISION",
    "CheckpointLoader": "no PagedQuant loader takes a configuration file",
    "DiffusersLoader": "no PagedQuant loader takes a folder of models",
}
OTHER_PAGED_NODES = (
    "SetVRAMWatermark",
    "SetCLIPWatermark",
    "ReplaySteps",
    "VBARStats",
    "SaveQuantizedModel",
    "InspectCheckpoint",
)


def stand_in_for(loader: str) -> str:
    """The type of the node that the switch runs instead. Errors name it, so it begins with the user's own."""
    return f"{loader} (PagedQuant)"


class Stays(Exception):
    """A node cannot be swapped. The message is a clause that says why."""


@dataclass
class Replacement:
    """What one loader becomes."""

    type: str
    widgets: tuple[str, ...]
    #: The new name of each input that carries over.
    names: dict[str, str]
    #: The new node's values. Those that it lacks here have their default.
    values: dict[str, Any]
    #: What the way back needs and could not work out.
    origin: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def is_gguf(value: Any) -> bool:
    return isinstance(value, str) and value.lower().endswith(".gguf")


def is_pickle(value: Any) -> bool:
    return isinstance(value, str) and value.lower().endswith((".ckpt", ".pt", ".pt2", ".pth", ".bin", ".pkl"))


def tiny_vae(name: Any) -> str | None:
    """The reason to leave it to Load VAE, for the names in that menu that are no file in models/vae."""
    if name == "pixel_space":
        return "pixel_space has no weights"
    is_tiny = isinstance(name, str) and name.startswith(("tae", "lighttae"))
    return f"{name} is a tiny autoencoder, with too few weights to page" if is_tiny else None


def paged_inputs(loader: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """A stock loader's inputs, as our loader takes them."""
    values = {new: inputs[old] for old, new in _paged_names(loader).items() if old in inputs}
    if STOCK_LOADERS[loader].paged == "LoadQuantizedCLIP":
        values.setdefault("type", DEFAULTS["type"])
    return values


def plan_swap(
    to: str, node_type: str, values: Mapping[str, Any], linked: Collection[str], origin: Mapping[str, Any]
) -> Replacement | None:
    """None for a node that is of no concern. Raises `Stays` for one that is, but has no other form."""
    if to == "paged" and node_type in OTHER_LOADERS:
        raise Stays(OTHER_LOADERS[node_type])
    if to == "paged" and node_type in STOCK_LOADERS:
        return _to_paged(node_type, values, linked)
    if to == "stock" and node_type in OTHER_PAGED_NODES:
        raise Stays("it has no stock form")
    if to == "stock" and node_type in PAGED_LOADERS:
        return _to_stock(node_type, values, linked, origin)
    return None


def _paged_names(loader: str) -> dict[str, str]:
    paged, widgets = STOCK_LOADERS[loader]
    names = {name: "clip_name" if name == "clip_name1" else name for name in widgets}
    return {old: new for old, new in names.items() if new in PAGED_LOADERS[paged]}


def _to_paged(loader: str, values: Mapping[str, Any], linked: Collection[str]) -> Replacement:
    paged, widgets = STOCK_LOADERS[loader]
    names = _paged_names(loader)
    for name in (*values, *linked):
        if name not in widgets or (name in linked and name not in names):
            raise Stays(f"{paged} has no input {name}")
    plan = Replacement(paged, PAGED_LOADERS[paged], names, paged_inputs(loader, values))
    if "GGUF" in loader:
        plan.origin = {"type": loader, "values": {name: values[name] for name in values if name not in names}}
    return plan


def _to_stock(
    paged: str, values: Mapping[str, Any], linked: Collection[str], origin: Mapping[str, Any]
) -> Replacement:
    files = [name for name in FILE_INPUTS if name in linked or values.get(name, NO_FILE) != NO_FILE]
    for name in files:
        if name not in linked and _SHARD.search(str(values[name])):
            raise Stays(f"no stock loader reads a model in shards, such as {values[name]}")
    # ComfyUI-GGUF finds a vision tower's file by itself.
    files = [name for name in files if not _TOWER.search(str(values.get(name)))]
    loader = _stock_form(paged, [values.get(name) for name in files], origin.get("type"))
    widgets = STOCK_LOADERS[loader].widgets
    names = dict(zip(files, _file_widgets(loader), strict=True))
    names |= {name: name for name in widgets if name in PAGED_LOADERS[paged] and name not in FILE_INPUTS}
    plan = Replacement(
        loader, widgets, names, {new: values[old] for old, new in names.items() if old in values}
    )

    for name in linked:
        if name not in names:
            raise Stays(f"{loader} has no input {name}")
    for name, value in values.items():
        # Three or four files tell the host their type.
        if name not in names and name != "type" and value != DEFAULTS.get(name):
            plan.notes.append(f"its {name} ({value}) has no stock form, and is dropped")
    if loader == origin.get("type"):
        plan.values |= origin.get("values", {})
    if "GGUF" in loader:
        plan.notes.append(f"{loader} needs ComfyUI-GGUF")
    if loader in _REQUIRED:
        plan.values.setdefault(_REQUIRED[loader], "default")
    # One type has two names, and each stock loader offers only one of them.
    if plan.values.get("type") in ("stable_diffusion", "sdxl"):
        plan.values["type"] = "sdxl" if len(files) == 2 else "stable_diffusion"
    return plan


def _file_widgets(loader: str) -> list[str]:
    return [name for name in STOCK_LOADERS[loader].widgets if name in (*FILE_INPUTS, "clip_name1")]


def _stock_form(paged: str, files: list[Any], earlier: str | None) -> str:
    fitting = [
        name
        for name, loader in STOCK_LOADERS.items()
        if loader.paged == paged and len(_file_widgets(name)) == len(files)
    ]
    if any(map(is_gguf, files)):
        fitting = [name for name in fitting if "GGUF" in name]
    elif paged == "LoadQuantizedModel" and files and isinstance(files[0], str):
        earlier = None  # ComfyUI-GGUF's model loaders read nothing but GGUF
    if not fitting:
        raise Stays("no stock loader reads these files" if files else "it names no file")
    return earlier if earlier in fitting else fitting[0]
