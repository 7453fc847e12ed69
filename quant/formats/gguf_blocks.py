"""GGUF's block types, decoded from bytes [blocks, block size] to f32 [blocks, values].

The `gguf` package does this with numpy on the CPU. These run on any device and give the same bits.
Every product is rounded to f32 before it is added to anything.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..nibbles import bit_fields

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def half(field: Tensor) -> Tensor:
    """An fp16 field [blocks, 2] as f32 [blocks, 1]. The copy aligns it."""
    return field.clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def planes(field: Tensor, bits: int, run: int) -> Tensor:
    """Codes stored by planes: of each `run` bytes, all the lowest fields come first, then the next."""
    return bit_fields(field.unflatten(1, (-1, run)), bits, dim=2).flatten(1)


def scaled(codes: Tensor, steps: Tensor, minima: Tensor | None = None) -> Tensor:
    """steps * codes - minima, where each of a block's steps covers an equal run of its codes."""
    values = codes.float().unflatten(1, (steps.shape[1], -1)).mul_(steps.unsqueeze(-1))
    return (values if minima is None else values.sub_(minima.unsqueeze(-1))).flatten(1)


def centred(codes: Tensor, zero: int) -> Tensor:
    return codes.view(torch.int8) - zero


def _five_bits(top: Tensor, low: Tensor) -> Tensor:
    return planes(low, 4, 16) | (planes(top, 1, 1) << 4)


def _k_steps_and_minima(head: Tensor) -> tuple[Tensor, Tensor]:
    """The first 16 bytes of Q4_K and Q5_K: two fp16 factors, then eight 6-bit pairs."""
    step, minimum, first_steps, first_minima, rest = head.split((2, 2, 4, 4, 4), dim=1)
    steps = torch.cat((first_steps & 63, (rest & 15) | (first_steps >> 6 << 4)), dim=1)
    minima = torch.cat((first_minima & 63, (rest >> 4) | (first_minima >> 6 << 4)), dim=1)
    return half(step) * steps, half(minimum) * minima


def _iq4_levels(field: Tensor) -> Tensor:
    # Filled on the device, because a copy from the host cannot be captured in a CUDA graph.
    levels = torch.cat([field.new_full((1,), level, dtype=torch.int8) for level in _IQ4_LEVELS])
    return levels[planes(field, 4, 16).int()]


def q8_0(blocks: Tensor) -> Tensor:
    step, codes = blocks.split((2, 32), dim=1)
    return scaled(codes.view(torch.int8), half(step))


def q5_1(blocks: Tensor) -> Tensor:
    step, offset, top, low = blocks.split((2, 2, 4, 16), dim=1)
    return scaled(_five_bits(top, low), half(step)).add_(half(offset))


def q5_0(blocks: Tensor) -> Tensor:
    step, top, low = blocks.split((2, 4, 16), dim=1)
    return scaled(centred(_five_bits(top, low), 16), half(step))


def q4_1(blocks: Tensor) -> Tensor:
    step, offset, codes = blocks.split((2, 2, 16), dim=1)
    return scaled(planes(codes, 4, 16), half(step)).add_(half(offset))


def q4_0(blocks: Tensor) -> Tensor:
    step, codes = blocks.split((2, 16), dim=1)
    return scaled(centred(planes(codes, 4, 16), 8), half(step))


def iq4_nl(blocks: Tensor) -> Tensor:
    step, codes = blocks.split((2, 16), dim=1)
    return scaled(_iq4_levels(codes), half(step))


def q6_k(blocks: Tensor) -> Tensor:
    low, top, steps, step = blocks.split((128, 64, 16, 2), dim=1)
    codes = planes(low, 4, 64) | (planes(top, 2, 32) << 4)
    return scaled(centred(codes, 32), half(step) * steps.view(torch.int8))


def q5_k(blocks: Tensor) -> Tensor:
    head, top, low = blocks.split((16, 32, 128), dim=1)
    return scaled(planes(low, 4, 32) | (planes(top, 1, 32) << 4), *_k_steps_and_minima(head))


def q4_k(blocks: Tensor) -> Tensor:
    head, codes = blocks.split((16, 128), dim=1)
    return scaled(planes(codes, 4, 32), *_k_steps_and_minima(head))


def iq4_xs(blocks: Tensor) -> Tensor:
    step, top_steps, low_steps, codes = blocks.split((2, 2, 4, 128), dim=1)
    steps = planes(low_steps, 4, 1) | (planes(top_steps, 2, 1) << 4)
    return scaled(_iq4_levels(codes), half(step) * centred(steps, 32))


def q3_k(blocks: Tensor) -> Tensor:
    top, low, low_steps, top_steps, step = blocks.split((32, 64, 8, 4, 2), dim=1)
    steps = planes(low_steps, 4, 8) | (planes(top_steps, 2, 4) << 4)
    codes = planes(low, 2, 32) | (planes(top, 1, 32) << 2)
    return scaled(centred(codes, 4), half(step) * centred(steps, 32))


def q2_k(blocks: Tensor) -> Tensor:
    pairs, codes, step, minimum = blocks.split((16, 64, 2, 2), dim=1)
    return scaled(planes(codes, 2, 32), half(step) * (pairs & 15), half(minimum) * (pairs >> 4))
