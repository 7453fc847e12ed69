"""Converts float layers as a model loads, or marks those that `matmul=fast` may round on each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from .. import quant
from ..aimdo.ram import unpooled
from ..quant.files.mapped import in_ram
from .layer import PagedLayer

QUANTIZE_CHOICES = ("none", *quant.WRITABLE_FORMATS)


def quantize_layers(
    layers: Sequence[PagedLayer],
    format: str,
    device: torch.device,
    kernels: str = "auto",
    progress: Callable[[int], None] | None = None,
) -> None:
    """Before the layers join a model. Quantized ones stay as they are: a second rounding only adds error."""
    if format not in QUANTIZE_CHOICES:
        raise ValueError(f"quantize is {format!r}. Choose one of: {', '.join(QUANTIZE_CHOICES)}.")
    if format == "none":
        return
    convert = quant.plan_quantize(format, device, kernels)
    for done, layer in enumerate(layers, 1):
        weight = layer.weight
        is_float = layer.role == "linear" and weight.is_float and len(weight.tensors) == 1
        if is_float and quant.should_quantize(f"{layer.name}.weight", weight.shape, format):
            packed = convert(in_ram(weight.tensors["weight"]).to(device))
            kept = {name: unpooled.copy_of(part) for name, part in packed.tensors.items()}
            layer.weight = packed.with_tensors(kept)
        if progress is not None:
            progress(done)


def mark_roundable_floats(layers: Sequence[PagedLayer]) -> None:
    """Before the layers join a model, and after any quantizing. Only `matmul=fast` heeds the mark."""
    names = quant.roundable_floats({layer.name: layer.weight for layer in layers if layer.role == "linear"})
    for layer in layers:
        layer.round_floats = layer.name in names
