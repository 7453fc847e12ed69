"""GGUF's ternary, 4-bit float and lattice types. They have no kernel, and run on these twins.

A lattice type stores, for each 4 or 8 values, an index into a fixed table of points. The `gguf` package has
the tables. A weight carries its own as `weight_codebook`, so that it reaches the device with the weight.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ..packed import Options, PackedWeight, Tensors
from .gguf import GgufLayout, block_layout
from .gguf_blocks import centred, half, planes, scaled
from .nvfp4 import E4M3_NAN, decode_e2m1

_IQ1_OFFSET = 0.125
_CHECKED_BLOCKS = 64


class RareLayout(GgufLayout):
    @classmethod
    def decode(cls, weight: PackedWeight) -> Tensor:
        blocks = weight.tensors["weight"].reshape(-1, cls.block_bytes)
        lattice = weight.tensors.get("weight_codebook")
        return cls.decode_blocks(blocks) if lattice is None else cls.decode_blocks(blocks, lattice)

    @classmethod
    def factors_of(cls, blocks: Tensor) -> Tensor:
        # Not all of these types keep an fp16 in one place, but a bad factor shows in the values.
        return cls.decode(cls.read({"weight": blocks[:_CHECKED_BLOCKS]}, {}))


class _LatticeLayout(RareLayout):
    optional = ("weight_codebook",)

    @classmethod
    def read(cls, tensors: Tensors, options: Options) -> PackedWeight:
        weight, lattice = super().read(tensors, options), _lattice(cls.name.removeprefix("gguf_").upper())
        return weight.with_tensors({**weight.tensors, "weight_codebook": lattice})


@functools.cache
def _lattice(kind: str) -> Tensor:
    import gguf.quants

    decoder = getattr(gguf.quants, kind)
    decoder.init_grid()
    with torch.inference_mode(False):
        return torch.tensor(decoder.grid[0, 0], dtype=torch.int8)


def _words(field: Tensor, size: int) -> Tensor:
    """Little-endian words of `size` bytes, as int64."""
    digits = field.unflatten(1, (-1, size)).long().unbind(-1)
    return functools.reduce(torch.bitwise_or, (digit << 8 * place for place, digit in enumerate(digits)))


def _fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The lowest `count` fields of each word, in order."""
    return torch.stack([words >> bits * place & 2**bits - 1 for place in range(count)], dim=-1).flatten(1)


def _signed(points: Tensor, signs: Tensor) -> Tensor:
    """`signs` has a byte for each 8 values, whose set bits mark the negative ones."""
    points = points.flatten(1)
    return torch.where(_fields(signs, 1, 8).bool(), -points, points)


def _with_parity(signs: Tensor) -> Tensor:
    """Seven signs are stored. The eighth makes the number of negative values even."""
    parity = signs ^ signs >> 4
    parity = parity ^ parity >> 2
    return signs | ((parity ^ parity >> 1) & 1) << 7


def _iq2_steps(step: Tensor, codes: Tensor) -> Tensor:
    return half(step) * (codes + 0.5) * 0.25


def _trits(field: Tensor, count: int) -> Tensor:
    """A byte is a fraction of 256, whose digits in base 3 come out by multiplying."""
    return torch.cat([(field.int() * 3**place & 255) * 3 >> 8 for place in range(count)], dim=1)


def tq1_0(blocks: Tensor) -> Tensor:
    first, second, last, step = blocks.split((32, 16, 4, 2), dim=1)
    return scaled(torch.cat((_trits(first, 5), _trits(second, 5), _trits(last, 4)), dim=1) - 1, half(step))


def tq2_0(blocks: Tensor) -> Tensor:
    codes, step = blocks.split((64, 2), dim=1)
    return scaled(centred(planes(codes, 2, 32), 1), half(step))


def mxfp4(blocks: Tensor) -> Tensor:
    exponent, codes = blocks.split((1, 16), dim=1)
    # Half of 2^(e - 127), which f32 holds for every e, the first two as subnormals.
    wide = exponent.int()
    steps = torch.where(wide < 2, (wide + 1) << 21, (wide - 1) << 23).view(torch.float32)
    return scaled(decode_e2m1(planes(codes, 4, 16)) * 2, steps)


def nvfp4(blocks: Tensor) -> Tensor:
    steps, codes = blocks.split((4, 32), dim=1)
    # The scales are e4m3 with no sign and no NaN: the top bit is ignored, and NaN's code alone means zero.
    bits = (steps.int() & 127) << 20
    values = torch.where(bits < 1 << 23, (steps & 7) * 2.0**-9, (bits + (120 << 23)).view(torch.float32))
    return scaled(decode_e2m1(planes(codes, 4, 8)), torch.where(steps == E4M3_NAN, 0.0, values))


def iq2_xxs(blocks: Tensor, lattice: Tensor) -> Tensor:
    step, parts = blocks.split((2, 64), dim=1)
    indices, rest = _words(parts, 4).unflatten(1, (-1, 2)).unbind(-1)
    codes = _signed(lattice[_fields(indices, 8, 4)], _with_parity(_fields(rest, 7, 4)))
    return scaled(codes, _iq2_steps(step, rest >> 28))


def iq2_xs(blocks: Tensor, lattice: Tensor) -> Tensor:
    step, runs, steps = blocks.split((2, 64, 8), dim=1)
    words = _words(runs, 2)
    codes = _signed(lattice[words & 511], _with_parity(words >> 9))
    return scaled(codes, _iq2_steps(step, planes(steps, 4, 1)))


def iq2_s(blocks: Tensor, lattice: Tensor) -> Tensor:
    step, low, signs, top, steps = blocks.split((2, 32, 32, 8, 8), dim=1)
    codes = _signed(lattice[low | planes(top, 2, 1).long() << 8], signs)
    return scaled(codes, _iq2_steps(step, planes(steps, 4, 1)))


def iq3_xxs(blocks: Tensor, lattice: Tensor) -> Tensor:
    step, indices, parts = blocks.split((2, 64, 32), dim=1)
    words = _words(parts, 4)
    codes = _signed(lattice[indices.long()], _with_parity(_fields(words, 7, 4)))
    return scaled(codes, half(step) * ((words >> 28) + 0.5) * 0.5)


def iq3_s(blocks: Tensor, lattice: Tensor) -> Tensor:
    step, low, top, signs, steps = blocks.split((2, 64, 8, 32, 4), dim=1)
    codes = _signed(lattice[low | planes(top, 1, 1).long() << 8], signs)
    return scaled(codes, half(step) * (2 * planes(steps, 4, 1) + 1))


def _offset(points: Tensor, downwards: Tensor) -> Tensor:
    """Each flag moves an equal run of the values."""
    offsets = torch.where(downwards.bool(), -_IQ1_OFFSET, _IQ1_OFFSET).unsqueeze(-1)
    return (points.reshape(*downwards.shape, -1) + offsets).flatten(1)


def iq1_s(blocks: Tensor, lattice: Tensor) -> Tensor:
    step, low, parts = blocks.split((2, 32, 16), dim=1)
    words = _words(parts, 2)
    codes = _offset(lattice[low | _fields(words, 3, 4) << 8], words >> 15)
    return scaled(codes, half(step) * (2 * (words >> 12 & 7) + 1))


def iq1_m(blocks: Tensor, lattice: Tensor) -> Tensor:
    low, top, steps = blocks.split((32, 16, 8), dim=1)
    nibbles = planes(top, 4, 1).long()
    codes = _offset(lattice[low | (nibbles & 7) << 8], nibbles >> 3)
    # The block's fp16 factor is spread over the top nibbles of four words.
    step = half(steps[:, 1::4] >> 4 | steps[:, 3::4] & 0xF0)
    return scaled(codes, step * (2 * _fields(_words(steps, 2), 3, 4) + 1))


_FIRST, _LAST, _NOWHERE = slice(0, 2), slice(-2, None), slice(0, 0)
RARE_GGUF_LAYOUTS = (
    block_layout(tq1_0, 256, 54, _LAST, RareLayout),
    block_layout(tq2_0, 256, 66, _LAST, RareLayout),
    block_layout(mxfp4, 32, 17, _NOWHERE, RareLayout),
    block_layout(nvfp4, 64, 36, _NOWHERE, RareLayout),
    block_layout(iq3_s, 256, 110, _FIRST, _LatticeLayout),
    block_layout(iq3_xxs, 256, 98, _FIRST, _LatticeLayout),
    block_layout(iq2_s, 256, 82, _FIRST, _LatticeLayout),
    block_layout(iq2_xs, 256, 74, _FIRST, _LatticeLayout),
    block_layout(iq2_xxs, 256, 66, _FIRST, _LatticeLayout),
    block_layout(iq1_m, 256, 56, _NOWHERE, _LatticeLayout),
    block_layout(iq1_s, 256, 50, _FIRST, _LatticeLayout),
)
