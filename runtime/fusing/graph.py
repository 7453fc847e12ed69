"""Turns a trace into nodes, each of which is the contents of one buffer at one time.

A view is no node: it is a layout into one. A write makes a new node, so a node never changes.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...quant.formula import FIRST, LEAVES, Term
from . import operations
from .layouts import Box, Layout, are_apart, box_of
from .trace import ATTENTION, LINEAR, Entry, Given, Value


class Ref(NamedTuple):
    node: Node
    layout: Layout

    def at(self, layout: Layout) -> Ref:
        return Ref(self.node, layout)


class Region(NamedTuple):
    """A part of a buffer, and what was put there."""

    layout: Layout
    box: Box
    source: Ref


@dataclass(eq=False)
class Call:
    """Torch's own way to some nodes. Its tensors are `Ref`s."""

    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    reads: list[Ref]
    results: list[Node] = field(default_factory=list)


@dataclass(eq=False)
class Node:
    """Each kind has its own `detail` and `operands`:

    given       its `Given`
    formula     a term over the operands, which are broadcast to `grid`. A copy is the term FIRST.
    mean        of the operand's last axis
    turn        whether its pairs are split, and its eps; x, the table, and the norm's weight if it has one
    rows        the table and an index of its rows
    linear      the layer's `Given`; x
    attention   its `Given`; q, k, v and the mask if it has one
    patched     `regions` over the operand, or over nothing if they fill it
    other       nothing is known but its `call`

    frames/nodes.py has those for pictures and clips.
    """

    kind: str
    #: When it was complete, among the others.
    place: float
    layout: Layout
    dtype: torch.dtype
    operands: list[Ref] = field(default_factory=list)
    detail: Any = None
    call: Call | None = None
    #: The same memory, in the shape in which it is made element by element, where that is another.
    finer: Layout | None = None
    regions: list[Region] = field(default_factory=list)
    #: The tensor from outside whose contents it is or becomes.
    outside: Node | None = None

    def __post_init__(self) -> None:
        self.shape, self.strides = self.layout.shape, self.layout.strides

    @property
    def grid(self) -> Layout:
        return self.finer or self.layout

    @property
    def whole(self) -> Ref:
        return Ref(self, self.layout)

    @property
    def is_copy(self) -> bool:
        return self.kind == "formula" and self.detail == FIRST

    def reads(self) -> Iterator[Ref]:
        yield from self.operands or (self.call.reads if self.call else ())
        yield from (region.source for region in self.regions)


class Graph:
    def __init__(self, trace: Sequence[Entry], held: Sequence[Value], explain: Callable[..., None]) -> None:
        """`explain(graph, name, node, args, kwargs)` may give a kind to a node that has got none here."""
        self.nodes: list[Node] = []
        self._explain_others = explain
        #: By their roots: each buffer's latest contents.
        self._contents: dict[Value, Node] = {}
        #: The patched nodes that nothing has read yet, which further writes may join.
        self._open: set[Node] = set()
        #: The concatenations that the planner has added, by what they join.
        self.joints: dict[tuple[Ref, ...], Node] = {}
        for entry in trace:
            if entry.works:
                self._add(entry)
        #: What the block still holds.
        self.held = [Ref(self._latest(value.root), value.layout) for value in held]
        self.held_values = held
        #: The last contents of each tensor from outside that was written.
        self.written = [node for node in self._contents.values() if node.outside not in (None, node)]
        #: The nodes whose values outlast the plan.
        self.kept = {*(ref.node for ref in self.held), *self.written}

    def node(self, kind: str, layout: Layout, dtype: torch.dtype, *rest: Any, **named: Any) -> Node:
        self.nodes.append(Node(kind, len(self.nodes), layout, dtype, *rest, **named))
        return self.nodes[-1]

    def joint(self, sources: tuple[Ref, ...], dtype: torch.dtype, place: float) -> Node:
        """The sources side by side along axis 1."""
        if sources not in self.joints:
            (items, _, *rest), start = sources[0].layout.shape, 0
            whole = Layout.dense((items, sum(each.layout.shape[1] for each in sources), *rest))
            node = self.joints[sources] = self.node("patched", whole, dtype)
            for source in sources:
                layout = whole.narrowed(1, start, start := start + source.layout.shape[1])
                box = layout and box_of(layout, whole)
                assert layout and box is not None
                node.regions.append(Region(layout, box, source))
        node = self.joints[sources]
        node.place = min(node.place, place)
        return node

    def _latest(self, root: Value) -> Node:
        if root not in self._contents:
            given = self._contents[root] = self.node("given", root.layout, root.dtype, detail=root.given)
            given.outside = given
        return self._contents[root]

    def _read(self, value: Value, is_rewritten: bool = False) -> Ref:
        node = self._latest(value.root)
        while node.kind == "patched":
            box = box_of(value.layout, node.layout)
            if node.operands and all(are_apart(box, region.box) for region in node.regions):
                node = node.operands[0].node
                continue
            if is_rewritten and node in self._open:
                own = next((region for region in node.regions if region.layout == value.layout), None)
                if own is not None:
                    return own.source
            self._open.discard(node)
            break
        return Ref(node, value.layout)

    def _write(self, target: Value, source: Ref) -> None:
        """`source` has the target's shape and type."""
        root, before = target.root, self._latest(target.root)
        box = box_of(target.layout, root.layout)
        assert box is not None
        region = Region(target.layout, box, source)
        if before in self._open:
            others = [each for each in before.regions if each.box != box]
            if all(are_apart(box, each.box) for each in others):
                before.regions, before.place = [*others, region], len(self.nodes) - 0.5
                return
        node = self.node("patched", root.layout, root.dtype, [Ref(before, root.layout)], regions=[region])
        node.outside, self._contents[root] = before.outside, node
        self._open.add(node)

    def _add(self, entry: Entry) -> None:
        if not entry.targets:
            for value, node in zip(entry.results, self._nodes_of(entry, entry.results), strict=True):
                self._contents[value] = node
            return
        if not entry.targets[0].layout.count:
            return
        if entry.name in ("__setitem__", "copy_"):
            (target,), source = entry.targets, entry.args[2 if entry.name == "__setitem__" else 1]
            # `x[a:b] *= y` ends by assigning that part to itself.
            if (source.root, source.layout) == (target.root, target.layout):
                return
            read = self._read(source)
            nodes = [
                self.node("formula", _home_of(target), target.dtype, [_spread(read, target.shape)], FIRST)
            ]
        else:
            nodes = self._nodes_of(entry, entry.targets)
        for target, node in zip(entry.targets, nodes, strict=True):
            if _is_whole(target):
                node.outside, self._contents[target.root] = self._latest(target.root).outside, node
            else:
                self._write(target, node.whole)

    def _nodes_of(self, entry: Entry, values: Sequence[Value]) -> list[Node]:
        refs: dict[Value, Ref] = {}

        def read(leaf: Any) -> Any:
            if type(leaf) is Value and leaf not in refs:
                refs[leaf] = self._read(leaf, leaf in entry.targets)
            return refs[leaf] if type(leaf) is Value else leaf

        function = operations.out_of_place(entry.name) if entry.targets else entry.function
        call = Call(function, *entry.arguments(read), list(refs.values()))
        for value in values:
            layout = _home_of(value) if entry.targets else value.layout
            call.results.append(self.node("other", layout, value.dtype, call=call))
        if all(value.layout.count for value in values):
            name = entry.name.removesuffix("_") if entry.targets else entry.name
            # Arguments that have no meaning here leave the node to torch.
            with contextlib.suppress(TypeError, ValueError, KeyError):
                _explain(name, call.results, *entry.arguments(lambda leaf: leaf), refs)
                self._explain_others(self, name, call.results[0], call.args, call.kwargs)
        return call.results


def _is_whole(target: Value) -> bool:
    return target.layout.count == target.root.layout.count and target.root.layout.is_dense


def _home_of(target: Value) -> Layout:
    return target.layout if _is_whole(target) else Layout.dense(target.shape)


def _spread(ref: Ref, shape: Sequence[int]) -> Ref:
    return ref.at(ref.layout.expanded(shape))


def _explain(
    name: str, nodes: list[Node], args: list[Any], kwargs: dict[str, Any], refs: dict[Value, Ref]
) -> None:
    """Gives the nodes of one call their kind."""

    def become(node: Node, kind: str, operands: list[Ref], detail: Any = None) -> None:
        node.kind, node.operands, node.detail = kind, operands, detail

    node, shape = nodes[0], nodes[0].layout.shape
    if name in (LINEAR, ATTENTION):
        kind = "linear" if name == LINEAR else "attention"
        become(node, kind, [refs[each] for each in args[:-1] if each is not None], args[-1])
    elif node.dtype not in operations.FLOATS:
        return
    elif name == "__getitem__":
        table, index = args
        if (
            type(index) is Value
            and not index.dtype.is_floating_point
            and (len(table.shape), len(index.shape)) == (2, 1)
        ):
            become(node, "rows", [refs[table], refs[index]])
    elif any(value.dtype not in operations.FLOATS for value in refs):
        return
    elif name in operations.FORMULAS:
        tensors: list[Value] = []
        term = term_of(operations.FORMULAS[name](*args, **kwargs), tensors)
        become(node, "formula", [_spread(refs[each], shape) for each in tensors], term)
    elif name in operations.TURNS:
        for each, (x, table, weight, eps) in zip(nodes, operations.TURNS[name](*args, **kwargs), strict=True):
            operands = [refs[x], refs[table], *([refs[weight]] if weight else ())]
            become(each, "turn", operands, ("split_half" in name, weight and term_of(eps, [])))
    elif name == "mean":
        if _is_of_last_axis(*args, **kwargs):
            become(node, "mean", [refs[args[0]]])
    elif name in operations.JOINS:
        node.regions, node.kind = list(_joined(node.layout, refs, *args, **kwargs)), "patched"
    elif len(nodes) == 1 and (source := _copied(name, node, refs, args, kwargs)):
        become(node, "formula", [source], FIRST)


def term_of(term: Any, tensors: list[Value]) -> Term:
    """With the formula's leaves in place of the arguments. A number is known by its `Given`."""
    if type(term) is Value:
        if term not in tensors:
            tensors.append(term)
        return "operand", tensors.index(term)
    if type(term) is Given:
        return "number", term.place
    if type(term) is not tuple:
        return "constant", float(term)
    return term if term[0] in LEAVES else (term[0], *(term_of(each, tensors) for each in term[1:]))


def _is_of_last_axis(x: Value, dim: Any, keepdim: bool = False) -> bool:
    return keepdim and (list(dim) if isinstance(dim, tuple | list) else [dim]) in ([-1], [len(x.shape) - 1])


def _joined(
    whole: Layout, refs: dict[Value, Ref], tensors: Sequence[Value], dim: int = 0
) -> Iterator[Region]:
    start = 0
    for part in (each for each in tensors if each.layout.count):
        layout = whole.narrowed(dim, start, start + part.shape[dim])
        box = layout and box_of(layout, whole)
        if layout is None or box is None:
            raise ValueError
        yield Region(layout, box, refs[part])
        start += part.shape[dim]


def _copied(
    name: str, node: Node, refs: dict[Value, Ref], args: list[Any], kwargs: dict[str, Any]
) -> Ref | None:
    """The source of a copy, in the shape of the node's `grid`."""
    if name not in (*operations.COPIES, "repeat", "repeat_interleave"):
        return None
    source, shape = refs[args[0]], node.layout.shape
    layout = source.layout
    if name in operations.COPIES and layout.shape == shape:
        return source
    if not node.layout.is_contiguous:
        return None
    if name == "repeat":
        layout = layout.expanded((*[1] * (len(shape) - len(layout.axes)), *layout.shape))
    if name not in operations.COPIES:
        if len(layout.axes) != len(shape) or len(refs) > 1:
            return None
        for axis in reversed(range(len(shape))):
            pair = layout.axes[axis], ((shape[axis] // layout.shape[axis], 0),)
            layout = layout.with_axis(axis, *pair[:: -1 if name == "repeat" else 1])
    assert layout.count == math.prod(shape)
    node.finer = Layout.dense(layout.shape)
    return source.at(layout)
