"""Finds the pass that computes some rows: the formula, and how a kernel addresses each of its operands.

Every `Ref` here has three axes: items, tokens and columns.
"""

from __future__ import annotations

import contextlib
import functools
import math
from typing import NamedTuple

from ...quant.formula import LEAVES, Term, has_mean, terms_of, with_leaves
from ...quant.kernels.nest import RUN
from ...quant.kernels.passes import MOST_COLUMNS, MOST_NUMBERS
from .graph import Graph, Node, Ref
from .layouts import Axis, Layout, columns_of, follow
from .lens import Lens, Span, Straddles, TooLarge
from .operands import Entries, EntryRun, Source, Table, View, is_aligned

# With more, a thread would run out of registers.
_MOST_OPERANDS = 8
# Operands of full size are all there at once, which a sum that grows term by term would avoid.
_MOST_WHOLE = 4
# How many operations deep a formula is followed: as far as any block goes, and less where that is too much.
_DEPTHS = 24, 4, 1
_CHEAP = frozenset(("add", "sub", "mul", "neg", *LEAVES))


class _Leaf(NamedTuple):
    ref: Ref
    #: For rows that an index picks: that index, and the axis of the table that it runs along.
    picks: Ref | None = None
    indexed: Axis = ()


def framed(layout: Layout) -> Layout:
    missing = max(3 - len(layout.axes), 0)
    padded = layout._replace(axes=(*[()] * missing, *layout.axes))
    return padded.merged(1, len(padded.axes) - 2, 1)


def source_of(ref: Ref, lens: Lens) -> Source | None:
    """None if no pass can make these rows, or if the lens's root stays closed."""
    columns = ref.layout.shape[2]
    if columns % RUN or columns > MOST_COLUMNS:
        return None
    for depth in _DEPTHS:
        with contextlib.suppress(TooLarge):
            source = lens.attempt(functools.partial(_with_lead, ref, lens, depth))
            if source and all(each.ref.node is not lens.root for each in source.views()):
                return source
    return None


def _with_lead(ref: Ref, lens: Lens, depth: int) -> Source | None:
    try:
        lens.through_moves(ref)
    except Straddles as straddle:
        if len(cuts := straddle.cuts(2)) == 1 and not cuts[0] % RUN and len(ref.layout.axes[2]) == 1:
            left, right = (
                ref.layout.narrowed(2, 0, cuts[0]),
                ref.layout.narrowed(2, cuts[0], ref.layout.shape[2]),
            )
            assert left and right
            lead, source = lens.through_moves(ref.at(left)), _without_lead(ref.at(right), lens, depth)
            if not source or has_mean(source.formula) or lead.node.dtype is not source.x.ref.node.dtype:
                raise
            return source._replace(lead=View.of(lead, gathered=not _is_streamed(lead)))
    lens.opened.clear()
    return _without_lead(ref, lens, depth)


def _without_lead(ref: Ref, lens: Lens, depth: int) -> Source | None:
    # An exception that is kept would hold the frames of the block, and their tensors, in a cycle.
    straddles: list[Ref] = []

    def match(part: Ref) -> tuple[Term, list[_Leaf]]:
        terms = _Terms(lens)
        try:
            return terms.of(part, depth), terms.leaves
        except Straddles as straddle:
            straddles.append(straddle.ref)
            raise

    spans = lens.by_spans(ref, match)
    formula, leaves = spans[0][2]
    source = None
    if all(own == formula for _, _, (own, _) in spans):
        tables = [
            _table_of([(start, stop, own[place]) for start, stop, (_, own) in spans], lens.usage.graph)
            for place in range(len(leaves))
        ]
        source = _numbered(formula, tables, ref, lens)
    if source is None and straddles:
        raise Straddles(straddles[0])
    return source


class _Terms:
    def __init__(self, lens: Lens) -> None:
        self._lens, self.leaves = lens, list[_Leaf]()
        self._known: dict[Ref, Term] = {}

    def of(self, ref: Ref, depth: int) -> Term:
        ref = self._lens.through_patches(ref)
        if ref not in self._known:
            opened = self._open(ref, depth - 1) if depth > 0 and self._lens.may_open(ref.node) else None
            if opened:
                self._lens.opened.add(ref.node)
            self._known[ref] = opened or self._leaf(_Leaf(ref))
        return self._known[ref]

    def _leaf(self, leaf: _Leaf) -> Term:
        self.leaves.append(leaf)
        return "operand", len(self.leaves) - 1

    def _open(self, ref: Ref, depth: int) -> Term | None:
        node, layout = ref
        if node.kind == "rows":
            return self._picked(ref)
        # What serves many tokens is worked out once, by torch, unless it is as quick as reading it.
        if layout.repeats_along(1) and not _is_trivial(node):
            return None
        if node.kind == "mean":
            x = node.operands[0]
            first, columns = x.layout.narrowed(-1, 0, 1), layout.shape[2]
            inner = first and follow(layout, node.layout, first)
            if not inner or inner.axes[2] != ((columns, 0),) or x.layout.shape[-1] != columns:
                return None
            return "mean", self.of(x.at(inner.with_axis(2, x.layout.axes[-1])), depth)
        if node.kind != "formula" or (has_mean(node.detail) and not _has_its_rows(ref)):
            return None
        return self._lens.formula_of(ref, _is_addressable, lambda each: self.of(each, depth))

    def _picked(self, ref: Ref) -> Term | None:
        (table, index), own = ref.node.operands, ref.node.layout
        rows = follow(
            ref.layout, own, index.layout.with_axis(0, index.layout.axes[0], ()).expanded(own.shape)
        )
        inner = follow(ref.layout, own, table.layout.with_axis(0, ()).expanded(own.shape))
        if not rows or not inner or any(stride for axis in rows.axes[::2] for _, stride in axis):
            return None
        if not _is_addressable(table.at(inner)) or not is_aligned(table) or len(rows.axes[1]) > 1:
            return None
        return self._leaf(
            _Leaf(table.at(inner), index.at(Layout(rows.offset, rows.axes[1:2])), table.layout.axes[0])
        )


def _is_trivial(node: Node) -> bool:
    is_formula = node.kind == "formula" and len(node.operands) == 1
    return is_formula and all(term[0] in _CHEAP for term in terms_of(node.detail))


def _has_its_rows(ref: Ref) -> bool:
    """Whether the view's rows are those of the node, whole."""
    columns, (items, tokens, _) = ref.node.grid.shape[-1], ref.layout.shape
    return columns_of(ref.layout, ref.node.grid) == Layout.of((items, tokens, columns), (0, 0, 1))


def _stored(ref: Ref) -> Ref:
    """Without the repeats of its items, and of each value for a span of columns."""
    items, tokens, columns = ref.layout.axes
    items = items if any(stride for _, stride in items) else ()
    columns = columns[:-1] if columns and columns[-1][1] == 0 else columns
    return ref.at(Layout(ref.layout.offset, (items, tokens, columns)))


def _is_addressable(ref: Ref) -> bool:
    stored = _stored(ref)
    (items, _, columns), span = stored.layout.axes, ref.layout.shape[2] // stored.layout.shape[2]
    if len(items) > 1 or len(columns) > 1 or (columns and columns[0][1] != 1):
        return False
    return is_aligned(ref) if span == 1 else span % RUN == 0


def _is_streamed(ref: Ref) -> bool:
    """Whether it can be a pass's first operand."""
    return ref.layout.is_strided and not ref.layout.repeats_along(2) and _is_addressable(ref)


def _table_of(spans: list[Span[_Leaf]], graph: Graph) -> Table | None:
    """One operand for all the tokens, from its leaf in each span."""
    first, tokens = spans[0][2].ref, spans[-1][1]
    if not all(_is_addressable(leaf.ref) for _, _, leaf in spans):
        return Table(View.of(first, gathered=True)) if len(spans) == 1 else None
    others = first.node, first.layout.axes[::2]
    if any((leaf.ref.node, leaf.ref.layout.axes[::2]) != others for _, _, leaf in spans):
        return _stacked(spans, graph)
    stored = _stored(first)

    strides = {stride for _, _, leaf in spans for _, stride in (*leaf.ref.layout.axes[1], *leaf.indexed)}
    if len(strides) < 2 and not any(leaf.picks for _, _, leaf in spans):
        stride = max(strides, default=0)
        whole = first.layout.with_axis(1, ((tokens, stride),))
        if all(whole.narrowed(1, start, stop) == leaf.ref.layout for start, stop, leaf in spans):
            return Table(
                View.of(stored.at(stored.layout.with_axis(1, ((tokens, stride),) if stride else ())))
            )

    lowest = min(leaf.ref.layout.offset for _, _, leaf in spans)
    unit = math.gcd(*strides, *(leaf.ref.layout.offset - lowest for _, _, leaf in spans)) or 1
    runs, rows = [], 1
    for start, stop, (ref, index, indexed) in spans:
        row = (ref.layout.offset - lowest) // unit
        steps = tuple((size, stride // unit) for size, stride in (indexed if index else ref.layout.axes[1]))
        runs.append(EntryRun(start, stop, row, steps, index and View.of(index)))
        rows = max(rows, row + sum((size - 1) * step for size, step in steps) + 1)
    table = stored.layout._replace(offset=lowest).with_axis(1, ((rows, unit),))
    return Table(View.of(first.at(table)), Entries(tuple(runs)))


def _stacked(spans: list[Span[_Leaf]], graph: Graph) -> Table | None:
    """Where each span has one row, but from a tensor of its own, those are copied into one table."""
    refs, dtype = [leaf.ref for _, _, leaf in spans], spans[0][2].ref.node.dtype
    if any(leaf.picks for _, _, leaf in spans) or any(ref.node.dtype is not dtype for ref in refs):
        return None
    if any(stride for ref in refs for _, stride in ref.layout.axes[1]):
        return None
    rows = tuple(ref.at(ref.layout.with_axis(1, ())) for ref in refs)
    table = graph.joint(rows, dtype, max(ref.node.place for ref in refs) + 0.125)
    runs = (
        EntryRun(start, stop, row, ((stop - start, 0),), None) for row, (start, stop, _) in enumerate(spans)
    )
    return Table(View.of(table.whole), Entries(tuple(runs)))


def _numbered(formula: Term, tables: list[Table | None], ref: Ref, lens: Lens) -> Source | None:
    """With an operand that has every value first, and the numbers counted from 0."""
    found = [table for table in tables if table]
    numbers = [term[1] for term in terms_of(formula) if term[0] == "number"]
    first = next((each for each in found if not each.entries and each.view.shape == ref.layout.shape), None)
    if not first or len(found) < len(tables) or len(found) > _MOST_OPERANDS or len(numbers) > MOST_NUMBERS:
        return None
    if sum(each.view.shape == ref.layout.shape for each in found) > _MOST_WHOLE:
        return None
    order = sorted(range(len(found)), key=lambda place: found[place] is not first)
    formula = with_leaves(formula, "operand", {old: ("operand", new) for new, old in enumerate(order)})
    formula = with_leaves(formula, "number", {old: ("number", new) for new, old in enumerate(numbers)})
    cast = None if first.view.ref.node.dtype is lens.dtype else lens.dtype
    return Source(first.view, formula, tuple(found[place] for place in order[1:]), tuple(numbers), None, cast)


def residual_of(source: Source, y: int) -> tuple[View, Table | None] | None:
    """x and the gate, if the source is `x + gate * y` for its operand number `y`."""
    tables, own, formula = (Table(source.x), *source.others), ("operand", y), source.formula
    if formula[0] != "add" or source.lead:
        return None
    for product, x in (formula[1:], formula[:0:-1]):
        factors = list(product[1:]) if product[0] == "mul" else [product]
        if own not in factors or x[0] != "operand" or len(tables) != len(factors) + 1:
            continue
        factors.remove(own)
        if any(each[0] != "operand" or each in (own, x) for each in factors) or x == own:
            continue
        base, gate = tables[x[1]], tables[factors[0][1]] if factors else None
        if (
            not base.entries
            and base.view.shape == source.x.shape
            and (not gate or gate.view.shape[2] == base.view.shape[2])
        ):
            return base.view, gate
    return None
