"""Launchers of the passes between convolutions: cuda/frames.cu and cuda/group_factors.cu."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..formula import Term, has_mean
from ..frames import BORDERS, Frames, Window
from ..swizzle import round_up
from .card import Card
from .compiler import Source
from .formulas import code_with
from .launcher import Kernel, current_stream, load
from .nest import RUN, address_of
from .passes import MOST_NUMBERS
from .readers import element_type

_THREADS, _MOST_THREADS, _WARP = 256, 512, 32
MOST_CHANNELS = _MOST_THREADS * RUN
# A thread's runs at a time: the fewest that keep the memory busy, and the most that fit its registers.
_FEWEST_RUNS, _USUAL_RUNS, _MOST_RUNS = 3, 4, 8
# A block takes about this many values. With fewer, finding its place would take much of its time.
_VALUES_OF_A_BLOCK = 1 << 17
# A multiprocessor's, and what a thread needs beside the values that it has loaded.
_REGISTERS, _FEWEST_REGISTERS, _WORKING_REGISTERS, _GATHERING_REGISTERS = 1 << 16, 64, 28, 48
_NO_NUMBERS = (0.0,) * MOST_NUMBERS
_FACTORS = struct.Struct("4Q2d4I")
_MOST_PASSES = 4096


@functools.cache
def _params(operands: int) -> struct.Struct:
    return struct.Struct(f"{'Qq' + '2qQ' * 4}" * operands + f"Q5q{MOST_NUMBERS}f4i4I2i6I")


class PassKind(NamedTuple):
    """All that the kernel is compiled for."""

    formula: Term
    #: Each one's type, whether its channels are packed, and the INNER of its pixels.
    operands: tuple[tuple[torch.dtype, bool, int], ...]
    #: A thread's runs in one pixel, or 0 without a mean.
    runs: int
    #: None for sums.
    dtype: torch.dtype | None
    out_is_packed: bool
    is_ragged: bool
    #: A pixel has more runs than a usual block has threads.
    is_wide: bool = False

    def _blocks(self) -> int:
        """The more a multiprocessor holds, the better they hide each other's waiting for memory."""
        runs = self.runs or _USUAL_RUNS
        loaded = sum(
            (runs if inner or self.runs else 1) * RUN * (dtype.itemsize if is_packed else 4) // 4
            for dtype, is_packed, inner in self.operands
        )
        is_gathered = not all(is_packed for _, is_packed, _ in self.operands)
        registers = max(loaded + _WORKING_REGISTERS + _GATHERING_REGISTERS * is_gathered, _FEWEST_REGISTERS)
        return max(_REGISTERS // (registers * _THREADS * (1 + self.is_wide)), 1)

    def source(self) -> Source:
        readers = [
            f"Operand<{element_type(dtype)}, {int(is_packed)}, {inner}>"
            f"(p.operands[{place}], lines[{place}], place, p.channels)"
            for place, (dtype, is_packed, inner) in enumerate(self.operands)
        ]
        return Source.of(
            "frames",
            _params(len(readers)),
            OPERANDS=len(readers),
            NUMBERS=MOST_NUMBERS,
            FORMULA=code_with(self.formula, readers),
            HAS_MEAN=self.runs > 0,
            RUNS=self.runs or _USUAL_RUNS,
            MOST_THREADS=_MOST_THREADS if self.is_wide else _THREADS,
            SUMS=self.dtype is None,
            OUT=element_type(self.dtype or torch.float32),
            OUT_IS_PACKED=self.out_is_packed,
            IS_RAGGED=self.is_ragged,
            KEEPS_EIGHT_BITS=self.dtype is torch.bfloat16,
            BLOCKS=self._blocks(),
        )


@functools.cache
def runs_for_a_mean(channels: int) -> int | None:
    """How many a thread takes, if a power of two of lanes is to share a pixel. None if they cannot."""
    runs = channels // RUN
    lanes = min(runs & -runs, _WARP)
    while lanes > 1 and runs // lanes < _FEWEST_RUNS:
        lanes //= 2
    return runs // lanes if channels % RUN == 0 and runs // lanes <= _MOST_RUNS else None


@functools.lru_cache(maxsize=4096)
def _is_packed(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, axes: int) -> bool:
    """Whether the channels, which are the last so many `axes`, can be taken in whole runs."""
    steps = math.gcd(*(stride for size, stride in zip(shape[:-axes], strides, strict=False) if size > 1))
    is_dense = strides[-axes] == 1 and math.prod(shape[-axes:]) == shape[-axes]
    return is_dense and shape[-axes] % RUN == 0 and steps * itemsize % 16 == 0


def is_packed(tensor: Tensor) -> bool:
    """For an operand or a result."""
    axes = 1 if tensor.ndim == 5 else 2
    return tensor.data_ptr() % 16 == 0 and _is_packed(tensor.shape, tensor.stride(), tensor.itemsize, axes)


def _inner_of(operand: Tensor) -> int:
    (outer, inner), strides = operand.shape[5:7], operand.stride()
    return inner if (outer > 1 and strides[5]) or (inner > 1 and strides[6]) else 0


_has_mean = functools.lru_cache(maxsize=1024)(has_mean)


def kind_of(frames: Frames, out: Tensor | None) -> PassKind:
    """The tensors may be on `meta`."""
    operands = tuple((each.dtype, is_packed(each), _inner_of(each)) for each in frames.operands)
    channels = frames.shape[4]
    runs = (runs_for_a_mean(channels) or 0) if _has_mean(frames.formula) else 0
    kind = PassKind(
        frames.formula, operands, runs, None, False, False, not runs and channels > _THREADS * RUN
    )
    if out is None:
        return kind
    return kind._replace(dtype=out.dtype, out_is_packed=is_packed(out), is_ragged=channels % RUN > 0)


@functools.cache
def _kernel_of(kind: PassKind, card: Card) -> Kernel:
    return load(kind.source(), card)


class _Grid(NamedTuple):
    """How the blocks of a line share it, and their threads a pixel."""

    parts: int
    part_pixels: int
    lanes: int
    slots: int

    @classmethod
    def of(cls, pixels: int, channels: int, runs: int) -> _Grid:
        lanes = -(-channels // RUN) // (runs or 1)
        slots = max(_THREADS // lanes, 1)
        at_once = slots * (1 if runs else _USUAL_RUNS)
        part_pixels = round_up(-(-pixels // -(-pixels * channels // _VALUES_OF_A_BLOCK)), at_once)
        return cls(-(-pixels // part_pixels), part_pixels, lanes, slots)


class _Pass:
    """All of a launch that follows from its formula and the forms of its tensors. Sums have no `out`."""

    def __init__(self, frames: Frames, out: Tensor | None, card: Card) -> None:
        kind, shape = kind_of(frames, out), frames.shape if out is None else out.shape
        self._grid = grid = _Grid.of(shape[3], shape[4], kind.runs)
        self.blocks = math.prod(shape[:3]) * grid.parts
        self._threads = round_up(grid.lanes * grid.slots, _WARP)
        self._operands = [_steps_of(operand) for operand in frames.operands]
        self._out = [0] * 5 if out is None else [stride * out.itemsize for stride in out.stride()]
        self._sizes = *shape[1:], *frames.shape[2:]
        self._params, self._kernel = _params(len(frames.operands)), _kernel_of(kind, card)

    def launch(self, frames: Frames, out: Tensor, window: Window, card: Card) -> None:
        located: list[int] = []
        for operand, steps in zip(frames.operands, self._operands, strict=True):
            located += operand.data_ptr(), *steps
        params = self._params.pack(
            *located,
            out.data_ptr(),
            *self._out,
            *frames.numbers,
            *_NO_NUMBERS[len(frames.numbers) :],
            *window[:4],
            *self._sizes,
            BORDERS.index(window.border),
            *self._grid,
        )
        self._kernel.launch(self.blocks, self._threads, 0, current_stream(card.device.index), params)


_passes: dict[Hashable, _Pass] = {}


def _pass_for(frames: Frames, out: Tensor | None, card: Card) -> _Pass:
    tensors = frames.operands if out is None else (*frames.operands, out)
    forms = [(each.shape, each.stride(), each.dtype, each.data_ptr() % 16) for each in tensors]
    key = frames.formula, card, out is None, *forms
    if (known := _passes.get(key)) is None:
        if len(_passes) >= _MOST_PASSES:
            _passes.clear()
        known = _passes[key] = _Pass(frames, out, card)
    return known


def _steps_of(operand: Tensor) -> list[int]:
    """In bytes: that of the items, and for each other axis the outer and the inner, with the inner size."""
    sizes, steps = operand.shape, [stride * operand.itemsize for stride in operand.stride()]
    return [steps[0], *(each for axis in (1, 3, 5, 7) for each in (*steps[axis : axis + 2], sizes[axis + 1]))]


def write(frames: Frames, out: Tensor, window: Window, card: Card) -> None:
    """`out` may have more channels, up to a whole run, and may be an operand that is laid out as it is."""
    _pass_for(frames, out, card).launch(frames, out, window, card)


@functools.cache
def factors_source(dtype: torch.dtype) -> Source:
    return Source.of("group_factors", _FACTORS, WEIGHT=element_type(dtype), THREADS=_THREADS)


def group_factors(
    frames: Frames,
    items: int,
    groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    card: Card,
) -> Tensor:
    """For a formula with no mean. The weight and the bias are contiguous, and of one type."""
    shape, like, summing = frames.shape, frames.operands[0], _pass_for(frames, None, card)
    channels = shape[4]
    sums = like.new_empty((summing.blocks, 2, channels), dtype=torch.float32)
    summing.launch(frames, sums, Window(), card)
    out = sums.new_empty((2, items, channels))
    addresses = map(address_of, (sums, weight, bias, out))
    count = math.prod(shape) // (items * groups)
    params = _FACTORS.pack(*addresses, count, eps, items, summing.blocks // items, channels, groups)
    dtype = next(each.dtype for each in (weight, bias, sums) if each is not None)
    load(factors_source(dtype), card).launch(
        items * groups, _THREADS, 0, current_stream(like.device.index), params
    )
    return out
