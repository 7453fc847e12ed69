"""Finds the norm and the rope behind some queries or keys.

Every `Ref` here has four axes: items, tokens, heads and a head's values.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from ...quant.formula import FIRST, LEAVES, ONE, Term, rms_norm, terms_of
from ...quant.kernels.errors import Unsupported
from ...quant.kernels.passes import RopeKind
from .graph import Node, Ref
from .layouts import Layout, columns_of, follow
from .lens import Lens, Straddles
from .operands import Ones, Turning, View, is_aligned

_PLUS_ONE = ("add", FIRST, ONE), ("add", ONE, FIRST)


class Stream(NamedTuple):
    """A run of tokens before its norm and its rope."""

    values: Ref
    turning: Turning

    @property
    def turns(self) -> bool:
        return bool(self.turning.norm or self.turning.rope)


def streams_of(ref: Ref, lens: Lens) -> list[Stream]:
    spans = lens.attempt(lambda: lens.by_spans(ref, functools.partial(_stream, lens)))
    return [
        Stream(values, turning._replace(tokens=slice(start, stop)))
        for start, stop, (values, turning) in spans
    ]


def without_repeats(ref: Ref, lens: Lens) -> tuple[Ref, int]:
    """With one of each head, if the block has repeated them, and how often it has."""
    inner: Ref | None = ref
    while inner and (inner := lens.through_copy(inner)):
        *heads, (repeats, stride) = inner.layout.axes[2] or ((1, 1),)
        if stride == 0 and inner.node.dtype is lens.dtype:
            return inner.at(inner.layout.with_axis(2, tuple(heads))), repeats
    return ref, 1


def are_loadable(ref: Ref) -> bool:
    """Whether a kernel can load each head where it lies. Those of q, k and v may take turns in a row."""
    return ref.layout.is_strided and ref.layout.axes[3] == ((ref.layout.shape[3], 1),) and is_aligned(ref)


def _is_in_a_row(ref: Ref) -> bool:
    flat = ref.layout.merged(1, 1, 2)
    return flat.is_strided and flat.axes[2] == ((flat.shape[2], 1),) and is_aligned(ref.at(flat))


def kind_of(values: View, turning: Turning) -> RopeKind:
    _, _, heads, head = values.shape
    norm = (turning.norm[1].shape[0], turning.norm[2]) if turning.norm else (0, False)
    kind = RopeKind(values.ref.node.dtype, heads * head, head, *norm)
    if not turning.rope:
        return kind
    table, split = turning.rope
    return kind._replace(
        table_dtype=table.ref.node.dtype, pairs=table.shape[3], split=split, table_per_head=table.shape[2] > 1
    )


def _stream(lens: Lens, ref: Ref) -> Stream:
    try:
        moved, turning = lens.through_moves(ref), Turning(slice(None))
    except Straddles as straddle:
        if len(cuts := straddle.cuts(3)) == 1 and (stream := _partly_turned(ref, cuts[0], lens)):
            return stream
        raise
    plain = Stream(moved if moved.node.dtype is lens.dtype else ref, turning)
    values = moved
    if moved.node.kind == "turn" and _is_ours_alone(moved.node, lens):
        if (turned := _turned(moved, lens)) is None:
            return plain
        values, turning = turned
        values = lens.through_moves(values)
    stream = Stream(values, turning)
    if not turning.norm and _is_ours_alone(values.node, lens):
        stream = _before_its_norm(stream, lens)
    return stream if stream.values is not moved and _has_a_kernel(stream, lens) else plain


def _partly_turned(ref: Ref, width: int, lens: Lens) -> Stream | None:
    """Where the block has turned the start of each head, and put it back or joined the rest to it."""
    head = ref.layout.shape[3]
    parts = ref.layout.narrowed(3, 0, width), ref.layout.narrowed(3, width, head)
    if not parts[0] or not parts[1]:
        return None
    start, rest = lens.through_moves(ref.at(parts[0])), lens.through_moves(ref.at(parts[1]))
    is_turned = start.node.kind == "turn" and _is_ours_alone(start.node, lens)
    if not is_turned or not (turned := _turned(start, lens)) or turned.turning.norm:
        return None
    before = lens.through_moves(turned.values)
    whole = before.layout.with_axis(3, ((head, 1),))
    if (before.layout, rest) != (whole.narrowed(3, 0, width), before.at(whole.narrowed(3, width, head))):  # type: ignore[arg-type]
        return None
    stream = turned._replace(values=before.at(whole))
    if lens.usage.uses(before.node) <= 2:  # the rope, and what joins the parts
        stream = _before_its_norm(stream, lens)
    return stream if _has_a_kernel(stream, lens) else None


def _before_its_norm(stream: Stream, lens: Lens) -> Stream:
    if not (normed := _normed(stream.values, lens)):
        return stream
    return Stream(lens.through_moves(normed.values), stream.turning._replace(norm=normed.turning.norm))


def _has_a_kernel(stream: Stream, lens: Lens) -> bool:
    try:
        kind_of(View.of(stream.values), stream.turning).macros()
    except Unsupported:
        return False
    return stream.values.node.dtype is lens.dtype


def _is_ours_alone(node: Node, lens: Lens) -> bool:
    """One that several use is computed once, and not for each."""
    return node is lens.root or lens.usage.uses(node) < 2


def _spans_a_head(ref: Ref) -> bool:
    shape = *ref.layout.shape[:3], ref.node.shape[-1]
    return columns_of(ref.layout, ref.node.layout) == Layout.of(shape, (0, 0, 0, 1))


def _spans_a_row(ref: Ref) -> bool:
    shape = ref.layout.shape
    is_whole = ref.node.shape[-1] == shape[2] * shape[3]
    return is_whole and columns_of(ref.layout, ref.node.layout) == Layout.of(shape, (0, 0, shape[3], 1))


def _turned(ref: Ref, lens: Lens) -> Stream | None:
    node, (x, table, *weight), (split, eps) = ref.node, ref.node.operands, ref.node.detail
    leading, pairs = table.layout.shape[:-3], table.layout.axes[-3:]
    fits = len(leading) == len(node.shape) - 1 and table.layout.shape[-2:] == (2, 2)
    if not fits or any(own not in (1, size) for own, size in zip(leading, node.shape, strict=False)):
        return None
    if not _spans_a_head(ref) or (not weight and 2 * table.layout.shape[-3] != node.shape[-1]):
        return None
    starts = Layout(table.layout.offset, (*table.layout.axes[:-3], ())).expanded(node.shape)
    values, rows = (follow(ref.layout, node.layout, each) for each in (x.layout, starts))
    if values is None or rows is None or (weight and weight[0].layout.shape != node.shape[-1:]):
        return None
    items, tokens, heads, _ = rows.axes
    items, heads = (axis if any(stride for _, stride in axis) else () for axis in (items, heads))
    own = table.at(Layout(rows.offset, (items, tokens, heads, *pairs)))
    rope = View.of(own, gathered=not _is_in_a_row(own.at(own.layout.merged(1, 1, 1, 3)))), split
    return Stream(
        x.at(values), Turning(slice(None), (eps, *_weight(weight[0], lens)) if weight else None, rope)
    )


def _normed(ref: Ref, lens: Lens) -> Stream | None:
    node = ref.node
    if node.kind != "formula" or len(node.operands) > 2:
        return None
    eps: Term | None = next((term for term in terms_of(node.detail) if term[0] in LEAVES[1:]), None)
    if eps is None or node.detail not in (bare := rms_norm(FIRST, eps), ("mul", bare, ("operand", 1))):
        return None
    x, weight = node.operands[0], node.operands[-1]
    if not (_spans_a_head(ref) or _spans_a_row(ref)) or not (
        values := follow(ref.layout, node.layout, x.layout)
    ):
        return None
    if node.detail == bare:
        return Stream(x.at(values), Turning(slice(None), (eps, Ones((node.shape[-1],), lens.dtype), False)))
    vector = weight.at(Layout(weight.layout.offset, weight.layout.axes[-1:]))
    return Stream(x.at(values), Turning(slice(None), (eps, *_weight(vector, lens))))


def _weight(ref: Ref, lens: Lens) -> tuple[View, bool]:
    """And whether the block adds one to it."""
    plus_one = False
    try:
        inner = lens.through_moves(ref)
        if inner.node.kind == "formula" and inner.node.detail in _PLUS_ONE:
            operand = inner.node.operands[0]
            if layout := follow(inner.layout, inner.node.layout, operand.layout):
                inner, plus_one = lens.through_moves(operand.at(layout)), True
        ref = inner
    except Straddles:
        plus_one = False
    return View.of(ref, gathered=not (ref.layout.is_contiguous and is_aligned(ref))), plus_one
