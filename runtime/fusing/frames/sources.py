"""Finds the passes that compute some frames. Every `Ref` here has the five axes of `quant.frames`."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ....quant.formula import LEAVES, ONE, Term, has_mean, terms_of, with_leaves
from ....quant.frames import Frames, Window, within
from ....quant.kernels.frames import runs_for_a_mean
from ....quant.kernels.passes import MOST_NUMBERS
from ....quant.ops import frames
from ..graph import Ref
from ..layouts import Layout, follow
from ..lens import Lens, Span, TooLarge
from ..operands import Run, View

# With more, a thread would run out of registers.
_MOST_OPERANDS = 7
# How many operations deep a formula is followed. At 0, it is the frames as they are stored.
_DEPTHS = 24, 4, 1, 0


class FrameSource(NamedTuple):
    """`Frames`, whose views have the nine axes of its operands."""

    formula: Term
    refs: tuple[Ref, ...]
    views: tuple[View, ...]
    #: As a term's leaves.
    numbers: tuple[Term, ...]

    def __call__(self, run: Run) -> Frames:
        return Frames(
            self.formula, tuple([view(run) for view in self.views]), tuple(map(run.number, self.numbers))
        )

    def on_meta(self) -> Frames:
        return Frames(self.formula, tuple(on_meta(view.ref) for view in self.views))


def on_meta(ref: Ref) -> Tensor:
    """With no values, but as aligned as the real one will be."""
    node, layout = ref
    is_misaligned = node.kind == "given" and not node.detail.traits
    space = torch.empty(1 << 40, dtype=node.dtype, device="meta")
    return space.as_strided(layout.shape, layout.strides, layout.offset + is_misaligned)


def sources_of(
    ref: Ref, lens: Lens, in_spans: bool = True, with_means: bool = True
) -> list[Span[FrameSource]]:
    """For runs of its frames that differ in their making. Empty if the lens's root stays closed."""

    def find(depth: int) -> list[Span[FrameSource]]:
        match = functools.partial(_source_of, lens=lens, depth=depth, with_means=with_means)
        return lens.by_spans(ref, match) if in_spans else [(0, ref.layout.shape[1], match(ref))]

    for depth in _DEPTHS:
        with contextlib.suppress(TooLarge):
            spans = lens.attempt(functools.partial(find, depth))
            if all(view.ref.node is not lens.root for view in views_of(spans)):
                return spans
    return []


def views_of(spans: list[Span[FrameSource]]) -> Iterator[View]:
    return (view for _, _, source in spans for view in source.views)


class Fill(NamedTuple):
    """Some of the frames of a result that has a border."""

    frames: slice
    #: Their source's place among the spans, or None for zeros.
    span: int | None
    window: Window


def fills_of(spans: list[Span[FrameSource]], wanted: range, window: Window) -> list[Fill]:
    """The frames that are wanted may reach past those of the spans."""

    def place_of(frame: int) -> tuple[int | None, int]:
        """Its span, and what leads from its index in the result to its index in the span."""
        if (own := within(wanted[frame], spans[-1][1], window.border)) is None:
            return None, 0
        span = next(place for place, (_, stop, _) in enumerate(spans) if own < stop)
        return span, own - spans[span][0] - frame

    fills = []
    for (span, shift), run in itertools.groupby(range(len(wanted)), place_of):
        first, *others = run
        fills.append(Fill(slice(first, first + 1 + len(others)), span, window._replace(frame=first + shift)))
    return fills


def fill(out: Tensor, fills: list[Fill], sources: list[Frames]) -> None:
    for own, span, window in fills:
        if span is None:
            out[:, own].zero_()
        else:
            frames.write(sources[span], out[:, own], window)


def _source_of(ref: Ref, lens: Lens, depth: int, with_means: bool) -> FrameSource:
    terms = _Terms(lens, with_means and runs_for_a_mean(ref.layout.shape[4]) is not None)
    formula, numbers = _for_a_kernel(terms.of(ref, depth))
    if len(terms.leaves) > _MOST_OPERANDS or len(numbers) > MOST_NUMBERS:
        raise TooLarge
    views = tuple(View.of(each.at(_in_nine_axes(each.layout))) for each in terms.leaves)
    return FrameSource(formula, tuple(terms.leaves), views, tuple(numbers))


@functools.lru_cache(maxsize=1024)
def _for_a_kernel(formula: Term) -> tuple[Term, list[Term]]:
    """With its constants among the numbers, so that one kernel serves frames of any width."""
    formula = _with_reciprocals(formula)
    numbers = [each for each in terms_of(formula) if each[0] in ("number", "constant") and each != ONE]
    return _with_numbers(formula, numbers), numbers


def _with_numbers(term: Term, numbers: list[Term]) -> Term:
    if term[0] in LEAVES:
        return ("number", numbers.index(term)) if term in numbers else term
    return term[0], *(_with_numbers(each, numbers) for each in term[1:])


@functools.lru_cache(maxsize=1024)
def _in_nine_axes(layout: Layout) -> Layout:
    items, *others = layout.axes
    return Layout(layout.offset, (items, *(part for axis in others for part in (axis[:1], axis[1:]))))


def _is_addressable(layout: Layout) -> bool:
    return len(layout.axes[0]) < 2 and all(len(axis) < 3 for axis in layout.axes)


def _is_the_same_in_a_pixel(term: Term) -> bool:
    if term[0] in LEAVES:
        return term[0] != "operand"
    return term[0] == "mean" or all(map(_is_the_same_in_a_pixel, term[1:]))


def _with_reciprocals(term: Term) -> Term:
    """A division takes as long as the rest of a norm."""
    if term[0] in LEAVES:
        return term
    kind, *parts = term[0], *map(_with_reciprocals, term[1:])
    if kind == "div" and parts[0] != ONE and _is_the_same_in_a_pixel(parts[1]):
        return "mul", parts[0], ("div", ONE, parts[1])
    return kind, *parts


class _Terms:
    def __init__(self, lens: Lens, with_means: bool) -> None:
        self._lens, self._with_means, self.leaves = lens, with_means, list[Ref]()
        self._known: dict[Ref, Term] = {}

    def of(self, ref: Ref, depth: int) -> Term:
        if depth and _is_addressable((inner := self._lens.through_patches(ref)).layout):
            ref = inner
        if ref not in self._known:
            term = self._open(ref, depth - 1) if depth and self._lens.may_open(ref.node) else None
            if term is None:
                term = "operand", len(self.leaves)
                self.leaves.append(ref)
            self._known[ref] = term
        return self._known[ref]

    def _open(self, ref: Ref, depth: int) -> Term | None:
        node, layout = ref
        if node.kind == "channel mean":
            return self._mean(ref, depth)
        # What serves every pixel is worked out once.
        is_everywhere = not any(stride for axis in layout.axes[2:4] for _, stride in axis)
        if node.kind != "formula" or has_mean(node.detail):
            return None
        if is_everywhere and layout.overlaps_itself and not node.is_copy:
            return None
        return self._lens.formula_of(
            ref, lambda each: _is_addressable(each.layout), lambda each: self.of(each, depth)
        )

    def _mean(self, ref: Ref, depth: int) -> Term | None:
        (node, layout), (x,) = ref, ref.node.operands
        first, channels = x.layout.narrowed(1, 0, 1), layout.shape[4]
        inner = first and follow(layout, node.layout, first)
        if not (self._with_means and inner and _is_addressable(inner)):
            return None
        if inner.axes[4] != ((channels, 0),) or x.layout.shape[1] != channels:
            return None
        values = self.of(x.at(inner.with_axis(4, x.layout.axes[1])), depth)
        return "mean", with_leaves(node.detail, "operand", [values])
