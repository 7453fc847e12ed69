"""Weights that take the place of a file's: with scales folded in, or with a patch merged once."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from .. import quant
from ..quant.balance import Balance, survey
from ..quant.ops.ratings import REWRITE_ERROR, USUAL_ALLOWANCE
from . import merged_store
from .adapters import LayerPatch, Merge
from .layer import PagedLayer

_ROW_SCALED = ("int8_tensorwise", "float8_e4m3fn", "float8_e5m2")
_MERGED_FORMAT = "int8_convrot"
# Rounding to the nearest code must keep this much of a change.
_LEAST_KEPT = 0.95


def file_values(layer: PagedLayer) -> Tensor:
    """The unpatched weight as a new f32 tensor on the model's device. It takes no step, and moves no page."""
    return _values(layer, layer.file_weight_on_device())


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


def merge_once(layer: PagedLayer, merge: Merge) -> quant.PackedWeight:
    """The layer's weight with the patch in it, off the device."""
    if dtype := _float_type(layer):
        return merged_store.keep(layer, quant.PackedWeight.plain(merge(file_values(layer)).to(dtype)))
    before = file_values(layer)
    after = merge(before.clone())
    on_its_grid = layer.weight.layout.operands == "int8" or _keeps_format(layer.weight)
    return merged_store.keep(
        layer, _repacked(layer, before, after) if on_its_grid else _balanced(layer, after)
    )


def _repacked(layer: PagedLayer, before: Tensor, after: Tensor) -> quant.PackedWeight:
    """For a weight whose new codes have the same kind of noise as its old. It uses up `before`."""
    factors = layer.weight.tensors.get("pre_quant_scale")
    packed = _pack(layer, after, factors, seed=None)
    # A change far below the step between two codes is rounded away, where the old and the new codes line up.
    kept = _values(layer, packed).sub_(before).flatten()
    change = torch.sub(after, before, out=before).flatten()
    if kept.dot(change) < _LEAST_KEPT * change.dot(change):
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
        return _pack(layer, values, balance.sizes / balance.sizes.max(), seed=None)
    return quant.PackedWeight.plain(values.to(layer.model.dtype))


def _values(layer: PagedLayer, placed: quant.PackedWeight) -> Tensor:
    plan = quant.plan_decode(placed, torch.float32, layer.model.device, layer.model.kernels)
    return plan.bind(placed.tensors)()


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
        return quant.requantize(weight, values, seed)
    if factors is not None:
        factors = factors.where(factors != 0, 1).to(values)
        values = values / factors
    if seed is None:
        packed = quant.plan_quantize(_MERGED_FORMAT, model.device, model.kernels)(values)
    else:
        packed = quant.quantize(values, _MERGED_FORMAT, seed=seed)
    if factors is not None:
        packed = packed.with_tensors({**packed.tensors, "pre_quant_scale": factors})
    asked = {key: value for key, value in weight.options.items() if key == "full_precision_matrix_mult"}
    return replace(packed, options={**packed.options, **asked})
