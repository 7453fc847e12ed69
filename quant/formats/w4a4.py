"""ConvRot W4A4: rotated 4-bit integers times an f32 scale for each row."""

from __future__ import annotations

import torch
from torch import Tensor

from ..errors import LayoutError, excerpt
from ..kernels.nest import Reader
from ..kernels.readers import packed_rows
from ..nibbles import unpack_nibbles
from ..packed import Options, PackedWeight, Shape, Tensors
from .checks import packed_matrix, rotation_option, row_scale
from .int8 import IntegerLayout


class ConvRotW4A4Layout(IntegerLayout):
    """weight: int8 [N, K / 2], two's-complement nibbles, even columns low. weight_scale: f32 [N].

    Options: convrot_groupsize, and linear_dtype ("int4" or "int8"), the precision meant for activations.
    """

    name = "convrot_w4a4"
    aliases = {alias: {} for alias in ("int4_convrot", "w4a4_convrot")}
    bits = 4
    read_by_expert = True

    @classmethod
    def read(cls, tensors: Tensors, options: Options) -> PackedWeight:
        codes = packed_matrix(tensors, torch.int8)
        columns = codes.shape[-1] * 2
        activations = options.get("linear_dtype") or "int4"
        if activations not in ("int4", "int8"):
            raise LayoutError(f"linear_dtype is {excerpt(activations)}, but should be int4 or int8")
        return PackedWeight(
            cls,
            (*codes.shape[:-1], columns),
            {"weight": codes, "weight_scale": row_scale(tensors, "weight_scale", codes)},
            {"convrot_groupsize": rotation_option(options, columns), "linear_dtype": activations},
        )

    @classmethod
    def integers(cls, weight: PackedWeight) -> tuple[Tensor, Tensor]:
        nibbles = unpack_nibbles(weight.tensors["weight"], high_first=False)
        return (nibbles << 4).view(torch.int8) >> 4, weight.tensors["weight_scale"].unsqueeze(-1)

    @classmethod
    def reader(cls, weight: PackedWeight) -> Reader:
        return packed_rows("Int4", weight).scaled_by(weight.tensors, "weight_scale")

    @classmethod
    def stored_shape(cls, weight: PackedWeight) -> Shape:
        return (*weight.tensors["weight"].shape[:-1], weight.tensors["weight"].shape[-1] * 2)

    @classmethod
    def stock_reads(cls, weight: PackedWeight) -> bool:
        return True
