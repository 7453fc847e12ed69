"""NVFP4: 4-bit floats, an e4m3 scale for each 16 of them, and one f32 scale for the tensor."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..kernels.nest import Reader
from ..kernels.readers import packed_rows
from ..nibbles import pack_nibbles, unpack_nibbles
from ..packed import Layout, Options, PackedWeight, Shape, Tensors
from ..rounding import Scale, cast_to_fp8, choose_scale, divide, divide_blocks, round_to_minifloat
from ..swizzle import TILE_ROWS, pad_to, round_up, swizzle, unswizzle
from .checks import as_bytes, packed_matrix, require_codes_below, swizzled_scales, tensor_scale, wrong_tensor
from .zero_scales import cleared_of_nan

BLOCK = 16
E2M1_MAX = 6.0
E4M3_MAX = 448.0
E4M3_NAN = 0x7F

# An e2m1 code's three low bits, put at bits 9 to 11 of an fp16, read as its magnitude over this.
_FP16_FACTOR = 2.0**14


def decode_e2m1(codes: Tensor) -> Tensor:
    wide = codes.to(torch.int16)
    return (((wide & 7) << 9) | ((wide & 8) << 12)).view(torch.float16).float().mul_(_FP16_FACTOR)


def encode_e2m1(values: Tensor, seed: int | None = None) -> Tensor:
    """The nearest code, ties to the even one. Bit 3 is the value's sign bit, for zeros too."""
    magnitudes = round_to_minifloat(values.abs().clamp_(max=E2M1_MAX), 0.5, 1.0, seed)
    low_bits = magnitudes.mul_(1 / _FP16_FACTOR).half().view(torch.int16) >> 9
    return low_bits.to(torch.uint8) | (values.signbit().to(torch.uint8) << 3)


class Nvfp4Layout(Layout):
    """weight: uint8 [N, K / 2], even columns in the high nibble, N and K padded to 16.

    weight_scale: e4m3, swizzled. weight_scale_2: an f32 scalar.
    """

    name = "nvfp4"
    aliases = {alias: {} for alias in ("nv_fp4", "nvfp4_awq", "nvfp4_awq_lite", "w4a16_nvfp4")}
    required = ("weight", "weight_scale", "weight_scale_2")
    padding = BLOCK
    granule = TILE_ROWS
    bits = 4
    operands = "nvfp4"
    read_by_expert = True
    stock_smooths = True

    @classmethod
    def read(cls, tensors: Tensors, options: Options) -> PackedWeight:
        codes = packed_matrix(tensors, torch.uint8)
        *experts, rows, columns = *codes.shape[:-1], codes.shape[-1] * 2
        if columns % BLOCK:
            raise wrong_tensor("weight", codes, f"whole blocks of {BLOCK // 2} bytes")
        scales = swizzled_scales(
            as_bytes(tensors, "weight_scale", torch.float8_e4m3fn), codes, columns // BLOCK
        )
        outer = tensor_scale(tensors, "weight_scale_2", codes)
        scales = cleared_of_nan(scales, outer.reshape(-1, 1))
        require_codes_below(scales, E4M3_NAN, "weight_scale")
        canonical = {
            "weight": pad_to(codes, round_up(rows, BLOCK), columns // 2),
            "weight_scale": scales,
            "weight_scale_2": outer,
        }
        return PackedWeight(cls, (*experts, rows, columns), canonical)

    @classmethod
    def decode(cls, weight: PackedWeight) -> Tensor:
        rows, columns = cls.stored_shape(weight)
        block_scales = unswizzle(weight.tensors["weight_scale"], rows, columns // BLOCK)
        steps = block_scales.float() * weight.tensors["weight_scale_2"]
        values = decode_e2m1(unpack_nibbles(weight.tensors["weight"], high_first=True))
        return values.unflatten(1, (-1, BLOCK)).mul_(steps.unsqueeze(-1)).flatten(1)

    @classmethod
    def reader(cls, weight: PackedWeight) -> Reader:
        # The reader folds the tensor's scale into each block's.
        return replace(
            packed_rows("Nvfp4", weight),
            block_scales="weight_scale",
            row_scales="weight_scale_2",
            blocks_in_row=weight.tensors["weight_scale"].shape[1],
        )

    @classmethod
    def quantize(cls, matrix: Tensor, options: Options, scale: Scale, seed: int | None) -> PackedWeight:
        outer = cls.shared_scale(matrix, scale)
        padded = pad_to(matrix.float(), *(round_up(size, BLOCK) for size in matrix.shape))
        blocks = padded.unflatten(1, (-1, BLOCK))
        block_scales = cast_to_fp8(divide(blocks.abs().amax(dim=2), E2M1_MAX) / outer, torch.float8_e4m3fn)
        codes = encode_e2m1(divide_blocks(blocks, block_scales.float() * outer), seed)
        tensors = {
            "weight": pack_nibbles(codes, high_first=True),
            "weight_scale": swizzle(block_scales),
            "weight_scale_2": outer,
        }
        return PackedWeight(cls, tuple(matrix.shape), tensors)

    @classmethod
    def shared_scale(cls, matrix: Tensor, scale: Scale) -> Tensor:
        return choose_scale(matrix, E4M3_MAX * E2M1_MAX, scale)

    @classmethod
    def stored_shape(cls, weight: PackedWeight) -> Shape:
        *leading, row_bytes = weight.tensors["weight"].shape
        return (*leading, row_bytes * 2)

    @classmethod
    def stock_reads(cls, weight: PackedWeight) -> bool:
        return True
