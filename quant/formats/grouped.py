"""W4A8 and W6A8: short codes that a scale for each group widens to rotated int8."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from ..errors import LayoutError
from ..layout import Options, Shape, Tensors
from ..nibbles import bit_fields, unpack_nibbles
from ..packed import PackedWeight
from ..rotation import rotate
from .checks import (
    as_bytes,
    count,
    finite_floats,
    packed_matrix,
    require_codes_below,
    require_finite,
    reshaped,
    rotation_option,
    row_scale,
    wrong_tensor,
)
from .int8 import IntegerLayout
from .nvfp4 import E4M3_NAN


class GroupedInt8Layout(IntegerLayout):
    """weight: int8 [N, K * bits / 8]. A row is K / 2 bytes of nibbles, even columns low, then for
    6 bits K / 4 bytes of top bit pairs.

    weight_s_rel: e4m3 or f32 [N, K / group_size]. weight_s_channel: f32 [N].
    Optional: weight_codebook, f32 [16]; weight_correction, f32, bf16 or fp16 [K / group_size, N].
    Options: group_size and convrot_groupsize.
    """

    bits: ClassVar[int]
    required = ("weight", "weight_s_rel", "weight_s_channel")

    @classmethod
    def read(cls, tensors: Tensors, options: Options) -> PackedWeight:
        codes = packed_matrix(tensors, torch.int8)
        *experts, rows, row_bytes = codes.shape
        columns, spare_bits = divmod(row_bytes * 8, cls.bits)
        group = count(options, "group_size", 16)
        if spare_bits or columns % group:
            raise LayoutError(
                f"rows of {row_bytes} bytes are not whole groups of {group} {cls.bits}-bit codes"
            )
        canonical = {
            "weight": codes,
            "weight_s_rel": reshaped(
                _group_scales(tensors), "weight_s_rel", (*experts, rows, columns // group)
            ),
            "weight_s_channel": row_scale(tensors, "weight_s_channel", codes),
        }
        if "weight_codebook" in tensors:
            levels = finite_floats(tensors, "weight_codebook")
            canonical["weight_codebook"] = reshaped(levels, "weight_codebook", (2**cls.bits,))
        if "weight_correction" in tensors:
            offsets = _bulk_floats(tensors, "weight_correction")
            canonical["weight_correction"] = reshaped(
                offsets, "weight_correction", (*experts, columns // group, rows)
            )
        kept = {"group_size": group, "convrot_groupsize": rotation_option(options, columns)}
        return PackedWeight(cls, (*experts, rows, columns), canonical, kept)

    @classmethod
    def integers(cls, weight: PackedWeight) -> tuple[Tensor, Tensor]:
        """clamp(round(level * s_rel)). A correction, if there is one, is not in these."""
        packed = weight.tensors["weight"]
        nibble_bytes = cls.stored_shape(weight)[-1] // 2
        codes = unpack_nibbles(packed[..., :nibble_bytes], high_first=False)
        if cls.bits == 6:
            codes |= bit_fields(packed[..., nibble_bytes:], 2, dim=-1).flatten(-2) << 4
        codebook = weight.tensors.get("weight_codebook")
        levels = codes.float().sub_(2 ** (cls.bits - 1)) if codebook is None else codebook[codes.int()]
        groups = levels.unflatten(-1, (-1, weight.options["group_size"]))
        groups.mul_(weight.tensors["weight_s_rel"].float().unsqueeze(-1))
        return levels.round_().clamp_(-127, 127).to(torch.int8), weight.tensors["weight_s_channel"].unsqueeze(
            -1
        )

    @classmethod
    def decode(cls, weight: PackedWeight) -> Tensor:
        correction = weight.tensors.get("weight_correction")
        if correction is None:
            return super().decode(weight)
        codes, scales = cls.integers(weight)
        values = codes.float().mul_(scales)
        values.unflatten(-1, (-1, weight.options["group_size"])).add_(correction.mT.float().unsqueeze(-1))
        return rotate(values, weight.options["convrot_groupsize"])

    @classmethod
    def stored_shape(cls, weight: PackedWeight) -> Shape:
        packed = weight.tensors["weight"]
        return (*packed.shape[:-1], packed.shape[-1] * 8 // cls.bits)


class W4A8Layout(GroupedInt8Layout):
    name = "asym_w4a8_int8"
    aliases = {"w4a8_int8": {}}
    bits = 4
    optional = ("weight_codebook", "weight_correction")

    @classmethod
    def stock_reads(cls, weight: PackedWeight) -> bool:
        return len(weight.shape) == 2 and "weight_correction" not in weight.tensors


class W6A8Layout(GroupedInt8Layout):
    name = "w6a8_int8"
    aliases = {"asym_w6a8_int8": {}}
    bits = 6
    optional = ("weight_correction",)


def _group_scales(tensors: Tensors) -> Tensor:
    if tensors["weight_s_rel"].element_size() > 1:
        return _bulk_floats(tensors, "weight_s_rel").float()
    scales = as_bytes(tensors, "weight_s_rel", torch.float8_e4m3fn)
    require_codes_below(scales, E4M3_NAN, "weight_s_rel")
    return scales


def _bulk_floats(tensors: Tensors, suffix: str) -> Tensor:
    tensor = tensors[suffix]
    if tensor.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise wrong_tensor(suffix, tensor, "float32, bfloat16 or float16")
    require_finite(tensor, suffix)
    return tensor
