"""Turns a model that the host has built from our layers into a paged one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from .... import quant
from ....runtime import LazyWeight, PagedLayer, PagedModel
from ....runtime.quantizing import mark_roundable_floats, quantize_layers
from ...titles import note_part
from ..attention.policy import Attention
from ..kinds import DIFFUSION_MODEL, TEXT_ENCODER, VAE, ModelKind
from ..layers import Paged
from ..memory import HostSurroundings
from ..options import LoadOptions
from ..patch.patcher import Paging, install
from ..server.progress import progress
from ..step import turns
from ..step.logits import page_in_pieces
from . import compute_type, copies, refusals
from .completeness import Audit
from .placeholders import Placeholders

# Gemma's table ends in rows that no token has, and llama.cpp may leave those out.
_SPARE_ROWS = 64


def page(patcher: Any, kind: ModelKind, files: Sequence[quant.Checkpoint], options: LoadOptions) -> None:
    model, device = patcher.model, patcher.load_device
    name, attributes = refusals.names_of(files), set(vars(model))
    modules = {path: module for path, module in model.named_modules() if isinstance(module, Paged)}
    loaded = {path: module for path, module in modules.items() if module.adoption is not None}
    audit = Audit(patcher.model, kind, files)
    audit.check()
    placeholders = Placeholders(model, audit.missing, name)

    layers: list[PagedLayer] = []
    for path, module in loaded.items():
        layers += _adopt(path, module, files, name)
    if options.only_check:
        return
    quantize_layers(layers, options.quantize, device, options.kernels, progress(len(layers)))
    if kind.rounds_floats:
        mark_roundable_floats(layers)

    if kind is TEXT_ENCODER:
        layers = page_in_pieces(model, layers)
    if kind is VAE:  # The first step is guessed to go in this order, and most prompts only decode.
        layers.sort(key=lambda layer: layer.name.startswith("encoder."))

    dtype = kind.dtype(model)
    matmul = kind.auto_matmul if options.matmul == "auto" else options.matmul
    paged = PagedModel(
        name, layers, device, dtype, matmul=matmul, kernels=options.kernels, surroundings=HostSurroundings()
    )
    note_part(paged, kind.name)
    unpaged_bytes = comfy.model_management.module_size(model)  # before the paged layers join the state dict
    if kind is DIFFUSION_MODEL:
        compute_type.show_in_linears(model, loaded.values())
    for module in loaded.values():
        module.publish(paged)
    if kind is DIFFUSION_MODEL:
        model.paged_attention = Attention(model.diffusion_model, paged, options.attention, files)
    install(patcher, Paging(kind, paged, loaded, files[0].metadata, unpaged_bytes))
    turns.watch(patcher)
    if kind is TEXT_ENCODER:
        placeholders.watch_tail(model)
    elif kind is not DIFFUSION_MODEL:
        copies.make_copyable(model, attributes)


def _adopt(path: str, module: Paged, files: Sequence[quant.Checkpoint], name: str) -> list[PagedLayer]:
    adoption, module.adoption = module.adoption, None
    assert adoption is not None
    weight, bias = adoption.weight, adoption.bias
    if isinstance(weight, LazyWeight) and weight.packed is not None:
        packed = weight.packed
    elif weight.is_floating_point():
        weight = weight.to("cpu")
        mapped = (shard for file in files for shard in file.files)
        source = next((shard for shard in mapped if shard.offset_of(weight) is not None), None)
        packed = quant.PackedWeight.plain(weight, source)
    else:
        problem = f"the weight is {weight.dtype}, and nothing says how it was quantized"
        raise quant.CheckpointError(name, problem, refusals.INCOMPLETE, adoption.prefix.rstrip("."))
    try:
        if not _lacks_spare_rows(path, packed, module.weight.shape):
            packed = packed.fit(module.weight.shape)
        if bias is not None:
            bias = _own_bias(bias, module.bias.shape)
    except quant.LayoutError as error:
        file = packed.source.path.name if packed.source else name
        raise refusals.misfit(files, file, error.problem, adoption.prefix.rstrip(".")) from None
    return module.make_layers(path.removeprefix("diffusion_model."), packed, bias)


def _lacks_spare_rows(path: str, table: quant.PackedWeight, shape: torch.Size) -> bool:
    is_alike = path.endswith(".embed_tokens") and table.shape[1:] == shape[1:]
    return is_alike and 0 < shape[0] - table.shape[0] <= _SPARE_ROWS


def _own_bias(bias: Tensor, shape: torch.Size) -> Tensor:
    if bias.shape != shape:
        raise quant.LayoutError(f"the bias has shape {list(bias.shape)}, but the model needs {list(shape)}")
    return bias.to("cpu", bias.dtype if bias.element_size() > 1 else torch.bfloat16, copy=True)
