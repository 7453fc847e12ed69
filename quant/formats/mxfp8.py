"""MXFP8: e4m3 codes with a power-of-two scale for each 32 of them."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..errors import LayoutError
from ..kernels.nest import Reader
from ..kernels.readers import packed_rows
from ..packed import Layout, Options, PackedWeight, Tensors
from ..rounding import Scale, cast_to_fp8, divide, divide_blocks
from ..swizzle import TILE_ROWS, pad_to, round_up, swizzle, unswizzle
from .checks import packed_matrix, require_codes_below, swizzled_scales, wrong_tensor
from .zero_scales import cleared_of_nan

BLOCK = 32
E8M0_NAN = 0xFF
_MANTISSA_BITS = 23


def decode_e8m0(exponents: Tensor) -> Tensor:
    """2^(e - 127). As in comfy-kitchen, e = 0 marks a block of zeros."""
    return (exponents.to(torch.int32) << _MANTISSA_BITS).view(torch.float32)


def encode_e8m0(values: Tensor) -> Tensor:
    """The exponent of the next power of two at or above each value: exact, which log2 is not."""
    exponents = (values.view(torch.int32) + (2**_MANTISSA_BITS - 1)) >> _MANTISSA_BITS
    return exponents.clamp_(0, E8M0_NAN - 1).to(torch.uint8)


class Mxfp8Layout(Layout):
    """weight: e4m3 [N, K], N and K padded to 32. weight_scale: e8m0 exponents as uint8, swizzled."""

    name = "mxfp8"
    aliases = {alias: {} for alias in ("mx_fp8", "mxfp8_e4m3", "mxfp8_e4m3fn", "hybrid_mxfp8")}
    padding = BLOCK
    granule = TILE_ROWS
    code_dtype = torch.float8_e4m3fn
    operands = "mxfp8"
    read_by_expert = True

    @classmethod
    def read(cls, tensors: Tensors, options: Options) -> PackedWeight:
        codes = packed_matrix(tensors, torch.float8_e4m3fn)
        *_, rows, columns = codes.shape
        if columns % BLOCK:
            raise wrong_tensor("weight", codes, f"whole blocks of {BLOCK} values")
        scales = tensors["weight_scale"]
        if scales.element_size() != 1:
            raise wrong_tensor("weight_scale", scales, "one-byte exponents")
        scales = swizzled_scales(scales.view(torch.uint8), codes, columns // BLOCK)
        require_codes_below(scales, E8M0_NAN, "weight_scale")
        if not scales.numpy().min():
            by_rows = [unswizzle(own, rows, columns // BLOCK) for own in scales.view(-1, *scales.shape[-2:])]
            codes = cleared_of_nan(codes, torch.cat(by_rows), BLOCK)
        padded = pad_to(codes.view(torch.uint8), round_up(rows, BLOCK), columns).view(codes.dtype)
        return PackedWeight(cls, tuple(codes.shape), {"weight": padded, "weight_scale": scales})

    @classmethod
    def decode(cls, weight: PackedWeight) -> Tensor:
        rows, columns = cls.stored_shape(weight)
        steps = decode_e8m0(unswizzle(weight.tensors["weight_scale"], rows, columns // BLOCK))
        return weight.tensors["weight"].float().unflatten(1, (-1, BLOCK)).mul_(steps.unsqueeze(-1)).flatten(1)

    @classmethod
    def reader(cls, weight: PackedWeight) -> Reader:
        blocks = weight.tensors["weight_scale"].shape[1]
        return replace(packed_rows("Mxfp8", weight), block_scales="weight_scale", blocks_in_row=blocks)

    @classmethod
    def quantize(cls, matrix: Tensor, options: Options, scale: Scale, seed: int | None) -> PackedWeight:
        if not isinstance(scale, str):
            raise LayoutError("mxfp8 has no scale for the whole tensor", 'Leave scale at "recalculate".')
        padded = pad_to(matrix.float(), *(round_up(size, BLOCK) for size in matrix.shape))
        blocks = padded.unflatten(1, (-1, BLOCK))
        exponents = encode_e8m0(divide(blocks.abs().amax(dim=2), torch.finfo(torch.float8_e4m3fn).max))
        codes = cast_to_fp8(divide_blocks(blocks, decode_e8m0(exponents)), torch.float8_e4m3fn, seed)
        return PackedWeight(cls, tuple(matrix.shape), {"weight": codes, "weight_scale": swizzle(exponents)})

    @classmethod
    def stock_reads(cls, weight: PackedWeight) -> bool:
        return True
