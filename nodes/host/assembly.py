"""Turns a model that the host has built from our layers into a paged one, or says what its file lacks."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ... import quant
from ...runtime import LazyWeight, PagedLayer, PagedModel
from ...runtime.quantizing import quantize_layers
from .layers import Adoption, Paged
from .memory import HostSurroundings
from .options import LoadOptions
from .patcher import Paging, install
from .progress import progress

_INCOMPLETE = "The file is incomplete, or is a part of a model. Download or convert it again."
_BLOCK = re.compile(r".*?\.\d+\.")


def page(patcher: Any, files: Sequence[quant.Checkpoint], options: LoadOptions) -> None:
    model, device = patcher.model, patcher.load_device
    name = " + ".join(file.name for file in files)
    modules = {path: module for path, module in model.named_modules() if isinstance(module, Paged)}
    loaded = {path: module for path, module in modules.items() if module.adoption is not None}
    if not loaded:
        raise quant.CheckpointError(
            name, "none of its layers belong to the model that ComfyUI built", _INCOMPLETE
        )
    _refuse_holes(name, modules, loaded, patcher.is_clip)

    unpaged_bytes = comfy.model_management.module_size(model)  # before the paged layers join the state dict
    layers: list[PagedLayer] = []
    for path, module in modules.items():
        if path in loaded:
            layers += _adopt(path, module, files, name)
        else:
            _stand_in(name, path, module)
    quantize_layers(layers, options.quantize, device, options.kernels, progress(len(layers)))

    # Like stock, a text encoder computes in f32 and leaves its activations alone.
    dtype = torch.float32 if patcher.is_clip else model.get_dtype_inference()
    matmul = "exact" if patcher.is_clip and options.matmul == "auto" else options.matmul
    paged = PagedModel(
        name, layers, device, dtype, matmul=matmul, kernels=options.kernels, surroundings=HostSurroundings()
    )
    for module in loaded.values():
        module.publish(paged)
    install(patcher, Paging(paged, loaded, files[0].metadata, unpaged_bytes))


def _adopt(path: str, module: Paged, files: Sequence[quant.Checkpoint], name: str) -> list[PagedLayer]:
    adoption, module.adoption = module.adoption, None
    assert adoption is not None
    weight, bias = adoption.weight, adoption.bias
    if isinstance(weight, LazyWeight) and weight.packed is not None:
        packed = weight.packed
    elif weight.is_floating_point():
        weight = weight.to("cpu")
        packed = quant.PackedWeight.plain(
            weight, next((f.file for f in files if f.file.offset_of(weight) is not None), None)
        )
    else:
        problem = f"the weight is {weight.dtype}, and nothing says how it was quantized"
        raise quant.CheckpointError(name, problem, _INCOMPLETE, adoption.prefix.rstrip("."))
    try:
        packed = packed.fit(module.weight.shape)
        if bias is not None:
            bias = _own_bias(bias, module.bias.shape)
    except quant.LayoutError as error:
        file = packed.source.path if packed.source else name
        raise quant.CheckpointError(file, error.problem, error.fix, adoption.prefix.rstrip(".")) from None
    return module.make_layers(path.removeprefix("diffusion_model."), packed, bias)


def _own_bias(bias: Tensor, shape: torch.Size) -> Tensor:
    if bias.shape != shape:
        raise quant.LayoutError(f"the bias has shape {list(bias.shape)}, but the model needs {list(shape)}")
    return bias.to("cpu", bias.dtype if bias.element_size() > 1 else torch.bfloat16, copy=True)


def _part(path: str, is_clip: bool) -> str:
    """What a file may leave out whole: an unused branch, a vision tower, an encoder's last blocks."""
    if is_clip:
        block = _BLOCK.match(path)
        return block.group() if block else path
    names = path.split(".")  # diffusion_model, the branch, ...
    return ".".join(names[:2]) + "." if len(names) > 2 else ""


def _refuse_holes(name: str, modules: dict[str, Paged], loaded: dict[str, Paged], is_clip: bool) -> None:
    """Stock fills a missing weight with zeros or leftover memory, and paints a picture with it."""
    present = {_part(path, is_clip) for path in loaded} | {""}
    holes = [f"{path}.weight" for path in modules if path not in loaded and _part(path, is_clip) in present]
    adoptions: dict[int, tuple[str, Adoption]] = {
        id(module.adoption.missing_keys): (path, module.adoption)
        for path, module in loaded.items()
        if module.adoption
    }
    for path, adoption in adoptions.values():
        root = (path + ".").removesuffix(adoption.prefix)
        for key in adoption.missing_keys:
            layer = (root + key).rpartition(".")[0]
            in_a_block = (
                _BLOCK.match(root + key) and _part(layer, is_clip) in present and layer not in modules
            )
            if (layer in loaded and key.endswith(".bias")) or (
                in_a_block and key.endswith((".weight", ".bias"))
            ):
                holes.append(root + key)
    if holes:
        layer, _, leaf = holes[0].removeprefix("diffusion_model.").rpartition(".")
        more = f", and so are {len(holes) - 1} more tensors" if len(holes) > 1 else ""
        raise quant.CheckpointError(name, f"its {leaf} is missing{more}", _INCOMPLETE, layer)


def _stand_in(name: str, path: str, module: Paged) -> None:
    """For a part that the file leaves out. It is an error only if it is used."""

    def load(shape: torch.Size, device: torch.device, dtype: torch.dtype) -> Tensor:
        if path.endswith("text_projection"):  # always computed, and unused by the models whose files lack it
            return torch.zeros(shape, device=device, dtype=dtype)
        raise quant.CheckpointError(name, "this workflow needs it, but the file lacks it", _INCOMPLETE, path)

    module.stand_in(load)
