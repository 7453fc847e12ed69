"""Launchers of the int8 convolution: cuda/line_codes.cu and cuda/convolve_sm80.cu."""

from __future__ import annotations

import struct
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..frames import CHUNK, Codes, group_of
from .card import Card
from .compiler import Source
from .launcher import current_stream, load
from .readers import element_type

#: The most frames of taps.
MOST_DEPTH = 3
_CODES = struct.Struct("3Q4I")
_CONVOLVE = struct.Struct("5Q4q6I")
_CODES_THREADS = 256
# Two blocks of this size fit a GeForce multiprocessor, so one computes while the other starts or ends.
_THREADS, _STAGES = 128, 3
# By a tile's columns, the blocks that a multiprocessor has the registers for.
_BLOCKS = {64: 3, 96: 2}


def codes_source(dtype: torch.dtype, channels: int) -> Source:
    return Source.of(
        "line_codes", _CODES, IN=element_type(dtype), GROUP=group_of(channels), THREADS=_CODES_THREADS
    )


def line_codes(values: Tensor, card: Card) -> Codes:
    """For contiguous [frames, lines, pixels, channels]. The convolution may read a tile past their end."""
    frames, lines, pixels, channels = values.shape
    room = values.new_empty(values.numel() + (_THREADS + 2) * CHUNK, dtype=torch.int8)
    codes = room[: values.numel()].view(frames, channels // CHUNK, lines, pixels, CHUNK)
    scales = values.new_empty((frames, lines), dtype=torch.float32)
    params = _CODES.pack(values.data_ptr(), codes.data_ptr(), scales.data_ptr(), lines, pixels, channels, 0)
    kernel = load(codes_source(values.dtype, channels), card)
    kernel.launch(frames * lines, _CODES_THREADS, 0, current_stream(card.device.index), params)
    return Codes(codes, scales)


def _columns_for(outputs: int) -> int:
    """The wider tile reads less for each product, but would be partly idle on other sizes."""
    return 96 if outputs % 96 == 0 else 64


def convolve_source(dtype: torch.dtype, outputs: int) -> Source:
    columns = _columns_for(outputs)
    shared_bytes = _STAGES * (_THREADS + 8 + 3 * columns) * CHUNK + MOST_DEPTH * 3 * _THREADS * 4
    return Source.of(
        "convolve_sm80",
        _CONVOLVE,
        OUT=element_type(dtype),
        TILES=columns // 16,
        THREADS=_THREADS,
        STAGES=_STAGES,
        BLOCKS=_BLOCKS[columns],
        SHARED_BYTES=shared_bytes,
    )


class Int8Weight(NamedTuple):
    """In the order of the kernel's stages, each as it lies in shared memory."""

    codes: Tensor
    scales: Tensor

    @classmethod
    def of(cls, weight: Codes) -> Int8Weight:
        (codes,), (scales,) = weight
        chunks, outputs, taps, _ = codes.shape
        columns = _columns_for(outputs)
        if extra := -outputs % columns:
            codes, scales = functional.pad(codes, (0, 0, 0, 0, 0, extra)), functional.pad(scales, (0, extra))
        # A lane has columns 2 * quarter and the next in each of its warp's tiles. Here they get neighbours.
        # chunk, tile across, warp, quarter, tile, pair, line of taps, tap; a chunk moves as four longs
        codes = codes.view(torch.int64).view(chunks, -1, 2, 4, columns // 16, 2, taps // 3, 3, CHUNK // 8)
        return cls(codes.permute(1, 6, 0, 7, 2, 4, 3, 5, 8).contiguous(), scales / group_of(chunks * CHUNK))


def convolve_codes(x: Codes, weight: Int8Weight, out: Tensor, card: Card) -> None:
    """Each frame of `out` is contiguous, with a multiple of 16 channels of two bytes."""
    (_, chunks, lines, pixels, _), (frames, *_, outputs) = x.codes.shape, out.shape
    across, depth = len(weight.codes), weight.codes.shape[1] // 3
    addresses = (each.data_ptr() for each in (*x, *weight, out))
    plane, line = lines * pixels * CHUNK, pixels * CHUNK
    steps = plane, line - (chunks - 1) * plane, plane - 2 * line
    params = _CONVOLVE.pack(*addresses, out.stride(0), *steps, frames, depth, lines, pixels, chunks, outputs)
    source = convolve_source(out.dtype, outputs)
    blocks = across * frames * -(-(lines - 2) * pixels // _THREADS)
    stream = current_stream(card.device.index)
    load(source, card).launch(blocks, _THREADS, source.number("SHARED_BYTES"), stream, params)
