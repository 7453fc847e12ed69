"""Where the elements of a view lie in a buffer, in integers.

Torch works out each view's strides on the meta device, so no view operation has to be understood here. What
is needed is to follow a view of a result back to the same elements of an operand.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

#: One axis as (size, stride) pairs, the outermost first. A tensor's own axis has one, or none if its size is
#: one. A row of a table that is repeated for the 30 tokens of each of 4 frames has ((4, width), (30, 0)).
Axis = tuple[tuple[int, int], ...]
#: For each of a buffer's axes, the first and the last index that a view touches.
Box = tuple[tuple[int, int], ...]


class Layout(NamedTuple):
    offset: int
    axes: tuple[Axis, ...]

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Layout:
        return cls(offset, tuple(_joined([pair]) for pair in zip(shape, strides, strict=True)))

    @classmethod
    def dense(cls, shape: Sequence[int]) -> Layout:
        return cls.of(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])

    @property
    def shape(self) -> tuple[int, ...]:
        return _shape_of(self.axes)

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    @property
    def is_strided(self) -> bool:
        """Whether a tensor can have it."""
        return all(len(axis) < 2 for axis in self.axes)

    @property
    def strides(self) -> tuple[int, ...]:
        """For one that `is_strided`. An axis of one element gets the stride that it has in a dense tensor."""
        strides, inner = [], 1
        for axis in reversed(self.axes):
            size, stride = axis[0] if axis else (1, inner)
            strides.append(stride)
            inner = size * stride or inner
        return tuple(reversed(strides))

    @property
    def is_contiguous(self) -> bool:
        return self.merged(len(self.axes)).axes[0] in ((), ((self.count, 1),))

    @property
    def is_dense(self) -> bool:
        """Whether it fills a stretch of memory, in any order."""
        pairs = sorted((pair for axis in self.axes for pair in axis), key=lambda pair: -pair[1])
        return _joined(pairs) in ((), ((self.count, 1),))

    @property
    def overlaps_itself(self) -> bool:
        """Or may: its strides do not nest."""
        reach = 0
        for size, stride in sorted((pair for axis in self.axes for pair in axis), key=lambda pair: pair[1]):
            if stride <= reach:
                return True
            reach += (size - 1) * stride
        return False

    def repeats_along(self, axis: int) -> bool:
        return any(stride == 0 for _, stride in self.axes[axis])

    def merged(self, *counts: int) -> Layout:
        """With each so many neighbouring axes as one."""
        axes = iter(self.axes)
        groups = [[pair for _ in range(count) for pair in next(axes)] for count in counts]
        return Layout(self.offset, tuple(map(_joined, groups)))

    def permuted(self, *order: int) -> Layout:
        return Layout(self.offset, tuple(self.axes[axis] for axis in order))

    def with_axis(self, axis: int, *own: Axis) -> Layout:
        """With any number of axes in that one's place."""
        axis %= len(self.axes)
        return Layout(self.offset, (*self.axes[:axis], *map(_joined, own), *self.axes[axis + 1 :]))

    def narrowed(self, axis: int, start: int, stop: int) -> Layout | None:
        if len(self.axes[axis]) > 1:
            return None
        stride = self.strides[axis]
        return self._replace(offset=self.offset + start * stride).with_axis(axis, ((stop - start, stride),))

    def expanded(self, shape: Sequence[int]) -> Layout:
        """As torch broadcasts it."""
        axes = (*[()] * len(shape), *self.axes)[len(self.axes) :]
        return Layout(
            self.offset, tuple(own or _joined([(size, 0)]) for own, size in zip(axes, shape, strict=True))
        )


@functools.lru_cache(maxsize=4096)
def _shape_of(axes: tuple[Axis, ...]) -> tuple[int, ...]:
    return tuple(math.prod(size for size, _ in axis) for axis in axes)


def _joined(pairs: Iterable[tuple[int, int]]) -> Axis:
    axis: list[tuple[int, int]] = []
    for size, stride in pairs:
        if size == 1:
            continue
        if axis and axis[-1][1] == size * stride:
            size *= axis.pop()[0]
        axis.append((size, stride))
    return tuple(axis)


class _Placed(NamedTuple):
    """A view in the terms of a buffer's axes. Each of its axes is a list of (size, buffer's axis, step)."""

    starts: list[int]
    axes: list[list[tuple[int, int, int]]]
    box: Box


def _place(view: Layout, offset: int, grid: Sequence[tuple[int, int]]) -> _Placed | None:
    """`grid` has the buffer's (size, stride) pairs, by falling stride. None if the view cuts across them."""
    starts, rest = [], view.offset - offset
    for _, stride in grid:
        start, rest = divmod(rest, stride)
        starts.append(start)
    lasts, axes = starts[:], []
    for axis in view.axes:
        parts: list[tuple[int, int, int]] = []
        for size, stride in reversed(axis):
            if stride == 0:
                parts.append((size, 0, 0))
            while stride and size > 1:
                along = next((place for place, (_, own) in enumerate(grid) if own <= stride), None)
                if along is None or stride % grid[along][1]:
                    return None
                room, step = grid[along][0], stride // grid[along][1]
                taken = size if (size - 1) * step < room else room // step
                if taken < 2 or size % taken or (taken < size and room % step):
                    return None
                parts.append((taken, along, step))
                lasts[along] += (taken - 1) * step
                size, stride = size // taken, stride * taken
        axes.append(parts[::-1])
    fits = all(start >= 0 and last < size for start, last, (size, _) in zip(starts, lasts, grid, strict=True))
    return _Placed(starts, axes, tuple(zip(starts, lasts, strict=True))) if fits and not rest else None


def _grid(layout: Layout) -> list[tuple[int, int]]:
    return sorted((axis[0] for axis in layout.axes if axis), key=lambda pair: -pair[1])


@functools.lru_cache(maxsize=4096)
def follow(view: Layout, own: Layout, operand: Layout) -> Layout | None:
    """The elements of `operand` that make those of `view`, if `own` is made from it element by element.

    `own` and `operand` are strided and have one shape.
    """
    triples = [(*mine[0], theirs[0][1]) for mine, theirs in zip(own.axes, operand.axes, strict=True) if mine]
    grid: list[tuple[int, int, int]] = []
    for size, stride, theirs in sorted(triples, key=lambda triple: -triple[1]):
        if grid and grid[-1][1:] == (size * stride, size * theirs):
            size *= grid.pop()[0]
        grid.append((size, stride, theirs))
    placed = _place(view, own.offset, [triple[:2] for triple in grid])
    if placed is None:
        return None
    offset = operand.offset + sum(
        start * triple[2] for start, triple in zip(placed.starts, grid, strict=True)
    )
    axes = ([(size, step and step * grid[along][2]) for size, along, step in axis] for axis in placed.axes)
    return Layout(offset, tuple(map(_joined, axes)))


def columns_of(view: Layout, own: Layout) -> Layout | None:
    """For each element of `view`, its index along the last axis of `own`."""
    return follow(view, own, Layout.of(own.shape, (*[0] * (len(own.axes) - 1), 1)))


def box_of(view: Layout, buffer: Layout) -> Box | None:
    placed = _place(view, buffer.offset, _grid(buffer))
    return placed and placed.box


def fills(view: Layout, box: Box) -> bool:
    return not view.overlaps_itself and view.count == math.prod(last - first + 1 for first, last in box)


def are_apart(one: Box | None, other: Box | None) -> bool:
    if one is None or other is None:
        return False
    return any(mine[1] < theirs[0] or theirs[1] < mine[0] for mine, theirs in zip(one, other, strict=True))


def take_turns(one: Layout, other: Layout) -> bool:
    """Whether two views of one form lie in each other's gaps, which their boxes do not show."""
    both = one._replace(axes=(((2, abs(one.offset - other.offset)),), *one.axes))
    return one.axes == other.axes and not both.overlaps_itself


def is_inside(inner: Box | None, outer: Box) -> bool:
    if inner is None:
        return False
    return all(
        theirs[0] <= mine[0] and mine[1] <= theirs[1] for mine, theirs in zip(inner, outer, strict=True)
    )


def cuts(view: Layout, buffer: Layout, boxes: Iterable[Box], axis: int) -> Iterator[int]:
    """The indices along one of the view's axes at which it enters or leaves a box."""
    placed = _place(view, buffer.offset, _grid(buffer))
    if placed is None or len(placed.axes[axis]) != 1:
        return
    size, along, step = placed.axes[axis][0]
    for box in boxes if step else ():
        for border in (box[along][0], box[along][1] + 1):
            if 0 < (index := -((placed.starts[along] - border) // step)) < size:
                yield index
