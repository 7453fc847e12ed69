"""Weights that take the place of a file's: with scales folded in, or with a patch merged once."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from .. import quant
from ..aimdo.write_back import MOST_LOOSE_BYTES
from ..quant.balance import Balance, survey
from ..quant.ops.ratings import REWRITE_ERROR, USUAL_ALLOWANCE
from .adapters import LayerPatch, Merge
from .layer import PagedLayer
from .merged_store import Store
from .sweep import take_in

_ROW_SCALED = ("int8_tensorwise", "float8_e4m3fn", "float8_e5m2")
_MERGED_FORMAT = "int8_convrot"
# Rounding to the nearest code must keep this much of a change.
_LEAST_KEPT = 0.95
# The weight before and after, and the four f32 matrices that a LoHa makes.
_MATRICES_OF_A_MERGE = 6


def fold_scales(weight: quant.PackedWeight, patch: LayerPatch) -> LayerPatch:
    """The same patch, with those of its scales that the format has a place for in the weight's own."""
    own, rows, columns = dict(weight.tensors), patch.row_scales, patch.column_scales
    if rows is not None and weight.format in _ROW_SCALED:
        own["weight_scale"], rows = own["weight_scale"] * rows.unsqueeze(1), None
    if columns is not None and not weight.is_plain:
        own["pre_quant_scale"], columns = own.get("pre_quant_scale", 1) * columns, None
    if rows is patch.row_scales and columns is patch.column_scales:
        return patch
    return replace(patch, weight=weight.with_tensors(own), row_scales=rows, column_scales=columns)


def merged_bytes(layer: PagedLayer) -> int | None:
    """About the size of `merge_once`'s result. None for a layer that must be merged on each call."""
    weight = layer.weight
    # A GGUF layer's own loader never rounds it again, and floats would be four times the size.
    if layer.index < 0 or layer.role == "table" or weight.format.startswith("gguf"):
        return None
    if dtype := _float_type(layer):
        return math.prod(weight.shape) * dtype.itemsize
    return weight.nbytes if _keeps_format(weight) else math.prod(weight.shape)


def working_bytes(layer: PagedLayer) -> int:
    """About the device memory that `merge_once` needs."""
    return _MATRICES_OF_A_MERGE * math.prod(layer.weight.shape) * torch.float32.itemsize + MOST_LOOSE_BYTES


def merge_once(layer: PagedLayer, merge: Merge, store: Store) -> quant.PackedWeight:
    """The layer's weight with the patch in it, off the device. In a sweep, it stays in the pages too."""
    placed = _merged(layer, merge)
    placed = placed.with_tensors({name: tensor.contiguous() for name, tensor in placed.tensors.items()})
    kept = store.keep(layer, placed)
    take_in(layer, placed, kept)
    return kept


def _merged(layer: PagedLayer, merge: Merge) -> quant.PackedWeight:
    before = layer.file_values()
    if dtype := _float_type(layer):
        return quant.PackedWeight.plain(merge(before).to(dtype))
    if layer.weight.layout.operands == "int8" or _keeps_format(layer.weight):
        return _repacked(layer, before, merge(before.clone()))
    return _balanced(layer, merge(before))


def _repacked(layer: PagedLayer, before: Tensor, after: Tensor) -> quant.PackedWeight:
    """For a weight whose new codes have the same kind of noise as its old. It uses up `before`."""
    factors = layer.weight.tensors.get("pre_quant_scale")
    packed = _pack(layer, after, factors, seed=None)
    # A change far below the step between two codes is rounded away, where the old and the new codes line up.
    kept = layer.values_of(packed).sub_(before).flatten()
    change = torch.sub(after, before, out=before).flatten()
    if kept.dot(change) < _LEAST_KEPT * change.dot(change):
        del kept
        return _pack(layer, after, factors, seed=layer.index)
    return packed


def _balanced(layer: PagedLayer, values: Tensor) -> quant.PackedWeight:
    """For one that was in fp8, whose noise is as small as each column. Floats, if int8 cannot match that.

    The bound is for any input, since no floats are left to check the layer against.
    """
    balance = Balance.of(survey(values), len(values))
    if balance.worst_gain(Balance.flat(values.shape[1])) * REWRITE_ERROR <= USUAL_ALLOWANCE:
        return _pack(layer, values, None, seed=None)
    if balance.worst_gain(balance) * REWRITE_ERROR <= USUAL_ALLOWANCE:
        # With no factor above one, an input in fp16 cannot overflow.
        return _pack(layer, values, torch.from_numpy(balance.sizes / balance.sizes.max()), seed=None)
    return quant.PackedWeight.plain(values.to(layer.model.dtype))


def _float_type(layer: PagedLayer) -> torch.dtype | None:
    """A layer that the file keeps wider than the model's type may be computed in its own."""
    stored, dtype = layer.weight.tensors["weight"].dtype, layer.model.dtype
    if layer.weight.is_float:
        return stored if stored.itemsize > dtype.itemsize else dtype
    return None if layer.role == "linear" else dtype


def _keeps_format(weight: quant.PackedWeight) -> bool:
    """8 bits would double what a 4-bit model streams."""
    return weight.layout.bits < 8 and weight.format in quant.WRITABLE_FORMATS


def _pack(layer: PagedLayer, values: Tensor, factors: Tensor | None, seed: int | None) -> quant.PackedWeight:
    """`factors` are left to the input. With a seed it rounds at random, which errs more but loses nothing."""
    weight, model = layer.weight, layer.model
    if _keeps_format(weight):
        return _in_own_format(layer, values, seed)
    if factors is not None:
        factors = factors.where(factors != 0, 1).to(values)
        values = values / factors
    quantize = quant.plan_quantize(_MERGED_FORMAT, model.device, model.kernels)
    packed = quantize(values)
    if seed is not None:
        packed = quantize(_dither(layer, packed, seed).add_(values))
    if factors is not None:
        packed = packed.with_tensors({**packed.tensors, "pre_quant_scale": factors})
    asked = {key: value for key, value in weight.options.items() if key == "full_precision_matrix_mult"}
    return replace(packed, options={**packed.options, **asked})


def _dither(layer: PagedLayer, nearest: quant.PackedWeight, seed: int) -> Tensor:
    """Noise of up to half a step on each rotated value, after which the nearest code is a random rounding.

    That takes a few kernels, where the quantizer's twin takes hundreds. The largest values of a row get none,
    so its step stays the same.
    """
    codes, steps = nearest.tensors["weight"], nearest.tensors["weight_scale"]
    noise = torch.empty_like(codes).random_(
        -127, 128, generator=torch.Generator(codes.device).manual_seed(seed)
    )
    noise.masked_fill_(codes.abs() == 127, 0)
    return layer.values_of(nearest.with_tensors({"weight": noise, "weight_scale": steps / 255}))


def _in_own_format(layer: PagedLayer, values: Tensor, seed: int | None) -> quant.PackedWeight:
    weight, model = layer.weight, layer.model
    if seed is not None or weight.format != "nvfp4" or "pre_quant_scale" in weight.tensors:
        return quant.requantize(weight, values, seed)
    packed = quant.plan_quantize(weight.format, model.device, model.kernels)(values)  # the same, by a kernel
    inputs = {name: own.to(values.device) for name, own in weight.tensors.items() if name == "input_scale"}
    return replace(packed, tensors={**packed.tensors, **inputs}, options={**weight.options, **packed.options})
