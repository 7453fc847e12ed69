"""What the passes between convolutions take, and their twins in plain torch.

Frames have five axes here, in their best order in memory: items, frames, lines, pixels, channels.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .formula import Term, evaluate

#: Torch's names for them, in the order of `Border` in cuda/frames.cu.
BORDERS = "zeros", "replicate", "reflect", "circular"
#: The channels that lie together among the codes.
CHUNK = 32


class Frames(NamedTuple):
    """Values that are computed as they are needed. A mean in the formula is over a pixel's channels."""

    formula: Term
    #: Each has nine axes: the items, and each of the others as an outer and an inner one.
    operands: tuple[Tensor, ...]
    numbers: tuple[float, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return _merged(self.operands[0].shape)


class Window(NamedTuple):
    """Where in some frames a result's corner lies. Its lines and pixels may reach past theirs."""

    item: int = 0
    frame: int = 0
    line: int = 0
    pixel: int = 0
    border: str = "zeros"


class Codes(NamedTuple):
    #: [frames, channels / CHUNK, lines, pixels, CHUNK]
    codes: Tensor
    #: [frames, lines]
    scales: Tensor


def _merged(shape: torch.Size) -> tuple[int, ...]:
    return shape[0], *(shape[axis] * shape[axis + 1] for axis in (1, 3, 5, 7))


def within(index: int, size: int, border: str) -> int | None:
    """The index whose value a border repeats there. None for a zero."""
    if 0 <= index < size:
        return index
    if border == "reflect":
        return -index if index < 0 else 2 * size - 2 - index
    return {"zeros": None, "replicate": min(max(index, 0), size - 1), "circular": index % size}[border]


def _values_of(frames: Frames, part: tuple[slice, ...] = ()) -> Tensor:
    operands = []
    for operand in frames.operands:
        own = operand.reshape(_merged(operand.shape))[part]
        # What is repeated is converted once.
        operands.append(own[tuple(slice(None if step else 1) for step in own.stride()[:4])].float())
    return evaluate(frames.formula, operands, frames.numbers).expand(own.shape)


def write(frames: Frames, out: Tensor, window: Window) -> None:
    """The twin of cuda/frames.cu. Channels that only `out` has become zeros."""
    (_, _, height, width, channels), (items, count, lines, pixels, _) = frames.shape, out.shape
    rows = [within(window.line + each, height, window.border) for each in range(lines)]
    columns = [within(window.pixel + each, width, window.border) for each in range(pixels)]
    read = [each for each in rows if each is not None] or [0]
    part = slice(window.item, window.item + items), slice(window.frame, window.frame + count)
    values = _values_of(frames, (*part, slice(min(read), max(read) + 1))).to(out.dtype)
    for axis, wanted, first in ((2, rows, min(read)), (3, columns, 0)):
        if wanted != list(range(first, first + values.shape[axis])):
            places = torch.tensor([first - 1 if each is None else each for each in wanted], device=out.device)
            values = values.index_select(axis, (places - first).clamp(min=0))
            values.index_fill_(axis, (places < first).nonzero()[:, 0], 0)
    out[..., :channels], out[..., channels:] = values, 0


def group_factors(
    frames: Frames, items: int, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """The twin of cuda/group_factors.cu: [2, items, channels], with which a group norm is `x * [0] + [1]`."""
    values = _values_of(frames).reshape(items, -1, frames.shape[4])
    means = values.mean(1, keepdim=True)
    variances = (values - means).square_().mean(1).view(items, groups, -1)
    means = means.view(variances.shape)
    mean = means.mean(2, keepdim=True)
    factors = ((variances + (means - mean).square()).mean(2, keepdim=True) + eps).rsqrt().expand_as(means)
    factors = factors.flatten(1) * (1 if weight is None else weight.float())
    return torch.stack(
        (factors, (0 if bias is None else bias.float()) - mean.expand_as(means).flatten(1) * factors)
    )


def group_of(channels: int) -> int:
    """How many channels are turned together before they are rounded."""
    return 64 if channels % 64 == 0 else CHUNK


def line_codes(values: Tensor) -> Codes:
    """The twin of cuda/line_codes.cu, for [frames, lines, pixels, channels]."""
    group = group_of(values.shape[3])
    turned = values.float().unflatten(3, (group // 8, -1, 8)).transpose(3, 4).flatten(3)
    for apart in (1 << bit for bit in range(group.bit_length() - 1)):
        a, b = turned.unflatten(3, (-1, 2, apart)).unbind(4)
        turned = torch.stack((a + b, a - b), dim=4).flatten(3)
    scales = (turned.abs().amax((2, 3)) / turned.new_tensor(127)).clamp(min=1e-30)
    codes = (turned * scales.reciprocal()[..., None, None]).round().to(torch.int8)
    return Codes(codes.unflatten(3, (-1, CHUNK)).permute(0, 3, 1, 2, 4).contiguous(), scales)


def convolve_codes(x: Codes, weight: Codes, out: Tensor) -> None:
    """The twin of cuda/convolve_sm80.cu. The weight is a frame whose lines are outputs and pixels taps."""

    def values_of(own: Codes) -> Tensor:
        return own.codes.permute(0, 2, 3, 1, 4).flatten(3) * own.scales[..., None, None]

    taps = values_of(weight)[0].unflatten(1, (-1, 3, 3)) / group_of(CHUNK * x.codes.shape[1])
    out.copy_(functional.conv3d(values_of(x)[None].movedim(4, 1), taps.movedim(4, 1))[0].movedim(0, 3))
