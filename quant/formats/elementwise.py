"""What fp8 and int8 share: one code for each value, times a scale for the tensor or for each row."""

from __future__ import annotations

from dataclasses import replace

from ..kernels.nest import Reader
from ..kernels.readers import dense
from ..packed import PackedWeight, Shape


def elementwise_reader(weight: PackedWeight) -> Reader:
    codes = weight.tensors["weight"]
    # A bank may have a scale for each row of each expert.
    rows = max(weight.shape[0], weight.tensors["weight_scale"].numel())
    return dense(codes.dtype, rows, codes.numel() // rows).scaled_by(weight.tensors, "weight_scale")


def reshape_elementwise(weight: PackedWeight, shape: Shape) -> PackedWeight:
    codes, scale = weight.tensors["weight"], weight.tensors["weight_scale"]
    if "convrot_groupsize" in weight.options or (scale.ndim and scale.numel() != shape[0]):
        return weight.fit(shape)
    scale = scale.reshape(-1, *[1] * (len(shape) - 1)) if scale.ndim else scale
    tensors = {**weight.tensors, "weight": codes.reshape(shape), "weight_scale": scale}
    return replace(weight, shape=shape, tensors=tensors)
