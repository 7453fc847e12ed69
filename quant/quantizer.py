"""Float tensors to packed weights, by the layouts' twins."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from .known_formats import resolve_format
from .packed import Layout, Options, PackedWeight, rows_per_chunk
from .rounding import Scale

WRITABLE_FORMATS = ("float8_e4m3fn", "float8_e5m2", "nvfp4", "mxfp8", "int8_convrot", "asym_w4a8_int8")


def quantize(
    tensor: Tensor, format: str, *, scale: Scale = "recalculate", seed: int | None = None
) -> PackedWeight:
    """Packs a matrix, a convolution's weight or a bank (E, N, K) on its own device.

    `scale` is the tensor's scale (int8: one, or one for each row). `seed` turns on stochastic rounding.
    """
    layout, options = resolve_format(format)
    if not _can_write(layout):
        raise ValueError(f"{format} can only be read. Choose one of: {', '.join(WRITABLE_FORMATS)}.")
    if tensor.ndim < 2 or not tensor.numel() or not tensor.is_floating_point():
        raise ValueError(f"Only float matrices can be quantized, not {tensor.dtype} {list(tensor.shape)}.")
    if not _is_scale(scale):
        raise ValueError(f'scale must be "recalculate", or positive and finite, not {scale!r}.')
    return _pack(tensor, layout, options, scale, seed)


def requantize(like: PackedWeight, tensor: Tensor, seed: int | None = None) -> PackedWeight:
    """`tensor` in the format and with the options of `like`, or plain if that format is only read."""
    if not _can_write(like.layout) or tuple(tensor.shape) != like.shape:
        return PackedWeight.plain(tensor)
    inputs = {
        suffix: like.tensors[suffix].to(tensor.device)
        for suffix in ("input_scale", "pre_quant_scale")
        if suffix in like.tensors
    }
    if (factors := inputs.get("pre_quant_scale")) is not None:
        # `dequantize` had folded them in. Dividing by a zero would put NaN in a scale that many values share.
        factors = inputs["pre_quant_scale"] = factors.where(factors != 0, 1)
        tensor = tensor.float() / factors
    packed = _pack(tensor, like.layout, like.options, "recalculate", seed)
    return replace(packed, tensors={**packed.tensors, **inputs}, options={**like.options, **packed.options})


def _can_write(layout: type[Layout]) -> bool:
    return any("quantize" in vars(base) for base in layout.__mro__ if base is not Layout)


def _is_scale(scale: Scale) -> bool:
    if isinstance(scale, str):
        return scale == "recalculate"
    values = torch.as_tensor(scale, dtype=torch.float32)
    return bool((values.isfinite() & (values > 0)).all())


def _pack(
    tensor: Tensor, layout: type[Layout], options: Options, scale: Scale, seed: int | None
) -> PackedWeight:
    tensor = tensor.detach().contiguous()
    if tensor.element_size() == 1:
        tensor = tensor.to(torch.bfloat16)  # Exact for fp8, on which torch has no arithmetic.
    shape = tuple(tensor.shape)
    if tensor.ndim != 3:
        return _pack_matrix(tensor.flatten(1), layout, options, scale, seed).fit(shape)
    experts = [
        _pack_matrix(matrix, layout, options, scale, _reseed(seed, index * len(matrix)))
        for index, matrix in enumerate(tensor)
    ]
    stacked = {
        suffix: torch.stack([expert.tensors[suffix].cpu() for expert in experts])
        if suffix not in layout.shared
        else first.cpu()
        for suffix, first in experts[0].tensors.items()
    }
    bank = layout.read(stacked, experts[0].options).fit(shape)
    return bank.with_tensors({suffix: part.to(tensor.device) for suffix, part in bank.tensors.items()})


def _pack_matrix(
    matrix: Tensor, layout: type[Layout], options: Options, scale: Scale, seed: int | None
) -> PackedWeight:
    step = rows_per_chunk(matrix.shape[1], layout.granule or len(matrix), matrix.device)
    if len(matrix) <= step:
        return layout.quantize(matrix, options, scale, seed)
    scale = layout.shared_scale(matrix, scale)
    runs = []
    for start in range(0, len(matrix), step):
        rows = slice(start, start + step)
        own_scale = scale[rows] if isinstance(scale, Tensor) and scale.numel() > 1 else scale
        runs.append(layout.quantize(matrix[rows], options, own_scale, _reseed(seed, start)))
    tensors = {
        suffix: torch.cat([run.tensors[suffix] for run in runs])
        if first.ndim and suffix not in layout.shared
        else first
        for suffix, first in runs[0].tensors.items()
    }
    return replace(runs[0], shape=tuple(matrix.shape), tensors=tensors)


def _reseed(seed: int | None, first_row: int) -> int | None:
    """Runs of rows that shared a seed would round the same way in the same places."""
    return None if seed is None else (seed + first_row) % 2**64
