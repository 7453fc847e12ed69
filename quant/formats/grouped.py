"""W3A8 to W6A8: short codes that a scale for each group widens to rotated int8."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from ..errors import LayoutError
from ..kernels.errors import Unsupported
from ..kernels.nest import RUN, Reader
from ..kernels.readers import element_type, packed_rows
from ..nibbles import bit_fields, pack_nibbles
from ..packed import Options, PackedWeight, Shape, Tensors
from ..rotation import rotate, rotation_group
from ..rounding import Scale
from .checks import (
    as_bytes,
    bulk_floats,
    count,
    finite_floats,
    packed_matrix,
    require_codes_below,
    reshaped,
    rotation_option,
    row_scale,
)
from .codebook import fit_groups, levels_on
from .int8 import IntegerLayout
from .nvfp4 import E4M3_NAN
from .zero_scales import cleared_of_nan

_GROUP = 16
# A row's largest group scale brings its largest level to 127: some 18 for uniform 4-bit levels, and some 130
# for a codebook, whose levels end near 1.
_LARGEST_UNIFORM_SCALE = 64.0
_SAMPLED_ROWS = 16


class GroupedInt8Layout(IntegerLayout):
    """weight: int8 [N, K * bits / 8]. A row is a plane of each code's low 4 bits (2 of a 3-bit code), then
    a plane of its other bits. In both, a byte's first column is in its lowest bits.

    weight_s_rel: e4m3 or f32 [N, K / group_size]. weight_s_channel: f32 [N].
    Optional: weight_codebook, f32 [2^bits]; weight_correction, f32, bf16 or fp16 [K / group_size, N].
    Options: group_size and convrot_groupsize.
    """

    read_by_expert = True
    required: ClassVar[tuple[str, ...]] = ("weight", "weight_s_rel", "weight_s_channel")

    @classmethod
    def read(cls, tensors: Tensors, options: Options) -> PackedWeight:
        codes = packed_matrix(tensors, torch.int8)
        *experts, rows, row_bytes = codes.shape
        columns, spare_bits = divmod(row_bytes * 8, cls.bits)
        group = count(options, "group_size", _GROUP)
        if spare_bits or columns % group:
            raise LayoutError(
                f"rows of {row_bytes} bytes are not whole groups of {group} {cls.bits}-bit codes"
            )
        row_scales = row_scale(tensors, "weight_s_channel", codes)
        canonical = {
            "weight": codes,
            "weight_s_rel": _group_scales(tensors, row_scales, columns // group),
            "weight_s_channel": row_scales,
        }
        if "weight_codebook" in tensors:
            levels = finite_floats(tensors, "weight_codebook")
            canonical["weight_codebook"] = reshaped(levels, "weight_codebook", (2**cls.bits,))
        elif cls.bits == 4 and _needs_codebook(canonical["weight_s_rel"]):
            raise LayoutError("weight_codebook is missing: the group scales are too large for uniform levels")
        if "weight_correction" in tensors:
            offsets = bulk_floats(tensors, "weight_correction")
            canonical["weight_correction"] = reshaped(
                offsets, "weight_correction", (*experts, columns // group, rows)
            )
        kept = {"group_size": group, "convrot_groupsize": rotation_option(options, columns)}
        return PackedWeight(cls, (*experts, rows, columns), canonical, kept)

    @classmethod
    def integers(cls, weight: PackedWeight) -> tuple[Tensor, Tensor]:
        """clamp(round(level * s_rel)). A correction, if there is one, is not in these."""
        packed = weight.tensors["weight"]
        low_bits = 4 if cls.bits >= 4 else 2
        low_bytes = cls.stored_shape(weight)[-1] * low_bits // 8
        codes = bit_fields(packed[..., :low_bytes], low_bits, dim=-1).flatten(-2)
        if cls.bits > low_bits:
            codes |= bit_fields(packed[..., low_bytes:], cls.bits - low_bits, dim=-1).flatten(-2) << low_bits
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
    def reader(cls, weight: PackedWeight) -> Reader:
        tensors, group = weight.tensors, weight.options["group_size"]
        if group % RUN:
            raise Unsupported(f"there is no kernel for groups of {group}")
        scales, correction = tensors["weight_s_rel"], tensors.get("weight_correction")
        arguments = f"{cls.bits}, {group}, {element_type(scales.dtype)}, {int('weight_codebook' in tensors)}"
        return replace(
            packed_rows(f"Grouped<{arguments}>", weight).scaled_by(weight.tensors, "weight_s_channel"),
            block_scales="weight_s_rel",
            blocks_in_row=scales.shape[1],
            correction=None if correction is None else (group, element_type(correction.dtype)),
        )

    @classmethod
    def matmul_obstacle(cls, weight: PackedWeight) -> str | None:
        corrected = "weight_correction" in weight.tensors
        return "the int8 matmul cannot apply a weight_correction" if corrected else None

    @classmethod
    def row_axis(cls, weight: PackedWeight, suffix: str) -> tuple[int, int]:
        return int(suffix == "weight_correction"), 1

    @classmethod
    def stored_shape(cls, weight: PackedWeight) -> Shape:
        packed = weight.tensors["weight"]
        return (*packed.shape[:-1], packed.shape[-1] * 8 // cls.bits)


class W3A8Layout(GroupedInt8Layout):
    name = "w3a8_int8"
    aliases = {"asym_w3a8_int8": {}}
    bits = 3
    required = (*GroupedInt8Layout.required, "weight_codebook")


class W4A8Layout(GroupedInt8Layout):
    name = "asym_w4a8_int8"
    aliases = {"w4a8_int8": {}, "w4a8": {}}
    bits = 4
    optional = ("weight_codebook", "weight_correction")

    @classmethod
    def quantize(cls, matrix: Tensor, options: Options, scale: Scale, seed: int | None) -> PackedWeight:
        columns = matrix.shape[1]
        rotation = options.get("convrot_groupsize") or rotation_group(columns)
        if not isinstance(scale, str):
            raise LayoutError(
                f"{cls.name} has no scale for the whole tensor", 'Leave scale at "recalculate".'
            )
        if rotation is None:
            raise LayoutError(f"{cls.name} needs a multiple of {_GROUP} inputs, not {columns}", "Use int8.")
        group = math.gcd(columns, _GROUP)
        codes, group_scales, row_scales = fit_groups(rotate(matrix, rotation).unflatten(1, (-1, group)), seed)
        tensors = {
            "weight": pack_nibbles(codes.flatten(1), high_first=False).view(torch.int8),
            "weight_s_rel": group_scales,
            "weight_s_channel": row_scales,
            "weight_codebook": levels_on(matrix.device),
        }
        kept = {"group_size": group, "convrot_groupsize": rotation}
        return PackedWeight(cls, tuple(matrix.shape), tensors, kept)

    @classmethod
    def stock_reads(cls, weight: PackedWeight) -> bool:
        return len(weight.shape) == 2 and "weight_correction" not in weight.tensors


class W5A8Layout(GroupedInt8Layout):
    name = "w5a8_int8"
    aliases = {"asym_w5a8_int8": {}}
    bits = 5


class W6A8Layout(GroupedInt8Layout):
    name = "w6a8_int8"
    aliases = {"asym_w6a8_int8": {}}
    bits = 6
    optional = ("weight_correction",)


def _group_scales(tensors: Tensors, row_scales: Tensor, groups: int) -> Tensor:
    shape = (*row_scales.shape, groups)
    if tensors["weight_s_rel"].element_size() > 1:
        return reshaped(bulk_floats(tensors, "weight_s_rel").float(), "weight_s_rel", shape)
    scales = reshaped(as_bytes(tensors, "weight_s_rel", torch.float8_e4m3fn), "weight_s_rel", shape)
    scales = cleared_of_nan(scales, row_scales.reshape(-1, 1))
    require_codes_below(scales, E4M3_NAN, "weight_s_rel")
    return scales


def _needs_codebook(group_scales: Tensor) -> bool:
    return bool(group_scales.flatten(0, -2)[:_SAMPLED_ROWS].float().max() > _LARGEST_UNIFORM_SCALE)
