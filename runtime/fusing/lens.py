"""Looks through a node at what it is made of, where computing it again costs no more than reading it."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import torch

from ...quant.formula import ROUNDINGS, Term, size_of, with_leaves
from .graph import Graph, Node, Ref
from .layouts import are_apart, box_of, cuts, follow, is_inside
from .operations import FLOATS

Found = TypeVar("Found")
#: What was found for the tokens from a start to a stop.
Span = tuple[int, int, Found]
# A residual waits for no more convolutions than this.
_SHORT_WAIT = 3
# With more, NVRTC would take long.
_MOST_TERMS = 400


class TooLarge(Exception):
    """A formula is, for one kernel."""


class Straddles(Exception):
    """A view lies partly in a region of a patched node."""

    def __init__(self, ref: Ref) -> None:
        self.ref = ref

    def cuts(self, axis: int) -> list[int]:
        node, layout = self.ref
        return sorted(set(cuts(layout, node.layout, (region.box for region in node.regions), axis)))


class Usage:
    """Who reads each node that the block's results depend on."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.kept = graph, graph.kept
        self.readers: defaultdict[Node, set[Node]] = defaultdict(set)
        self.needed, waiting = set(self.kept), list(self.kept)
        while waiting:
            node = waiting.pop()
            for source, _ in node.reads():
                self.readers[source].add(node)
                if source not in self.needed:
                    self.needed.add(source)
                    waiting.append(source)
        self._convolutions = sorted(node.place for node in self.needed if node.kind == "convolution")
        #: For each node that may be computed again: the others of its own size that this would read.
        self._inputs: dict[Node, frozenset[Node]] = {}
        for node in sorted(self.needed, key=lambda node: node.place):
            if node.kind in ("formula", "patched", "mean", "channel mean", "rows"):
                inputs = self._inputs_of(node)
                is_read_once = self.uses(node) + (node in self.kept) < 2
                if (len(inputs) < 2 or is_read_once) and not self._would_hold(node, inputs):
                    self._inputs[node] = inputs

    def uses(self, node: Node) -> int:
        """Layers that share an input are one use."""
        uses: set[Hashable] = {
            each.operands[0] if each.kind == "linear" else each for each in self.readers[node]
        }
        return len(uses)

    def is_cheap(self, node: Node) -> bool:
        return node in self._inputs

    def _inputs_of(self, node: Node) -> frozenset[Node]:
        large = (ref.node for ref in node.reads() if not ref.layout.overlaps_itself)
        each = [self._inputs.get(source, frozenset((source,))) for source in large]
        if node.kind == "patched":
            return max(each, key=lambda own: (len(own), _bytes_of(own)), default=frozenset())
        return frozenset().union(*each)

    def _would_hold(self, node: Node, inputs: frozenset[Node]) -> bool:
        """Whether more than its own size would wait in its place, as a chunk would for its last frames."""
        last = max((reader.place for reader in self.readers[node]), default=node.place)
        wait = bisect(self._convolutions, last) - bisect(self._convolutions, node.place)
        return wait > _SHORT_WAIT and _bytes_of(inputs) > _bytes_of([node])


def _bytes_of(nodes: Iterable[Node]) -> int:
    return sum(node.layout.count * node.dtype.itemsize for node in nodes)


class Lens:
    """For one match, whose result has `dtype`. The root is what is being computed, so it is always opened."""

    def __init__(self, usage: Usage, dtype: torch.dtype, root: Node | None) -> None:
        self.usage, self.dtype, self.root = usage, dtype, root
        #: The nodes that were looked through.
        self.opened: set[Node] = set()
        self._opaque: set[Node] = set()

    def may_open(self, node: Node) -> bool:
        is_float = node.dtype in FLOATS and (
            node.kind == "rows" or all(r.node.dtype in FLOATS for r in node.reads())
        )
        return is_float and node not in self._opaque and (node is self.root or self.usage.is_cheap(node))

    def rounds(self, node: Node) -> bool:
        """Whether a copy loses more than the result's own rounding will."""
        is_cast = node.dtype is not node.operands[0].node.dtype
        return is_cast and torch.finfo(node.dtype).eps > torch.finfo(self.dtype).eps

    def through_patches(self, ref: Ref) -> Ref:
        """Raises `Straddles`."""
        while (node := ref.node).kind == "patched" and self.may_open(node):
            box = box_of(ref.layout, node.layout)
            if region := next((each for each in node.regions if is_inside(box, each.box)), None):
                if (layout := follow(ref.layout, region.layout, region.source.layout)) is None:
                    break
                ref = region.source.at(layout)
            elif node.operands and all(are_apart(box, each.box) for each in node.regions):
                ref = node.operands[0].at(ref.layout)
            else:
                raise Straddles(ref)
            self.opened.add(node)
        return ref

    def through_copy(self, ref: Ref) -> Ref | None:
        node = ref.node
        if not node.is_copy or not self.may_open(node) or self.rounds(node):
            return None
        layout = follow(ref.layout, node.grid, node.operands[0].layout)
        return layout and node.operands[0].at(layout)

    def through_moves(self, ref: Ref) -> Ref:
        """Through all that only moves values. Raises `Straddles`."""
        while inner := self.through_copy(ref := self.through_patches(ref)):
            self.opened.add(ref.node)
            ref = inner
        return ref

    def formula_of(
        self, ref: Ref, is_addressable: Callable[[Ref], bool], term_of: Callable[[Ref], Term]
    ) -> Term | None:
        """For a formula's node, in the terms of its operands. None if a kernel could not address one."""
        node, refs = ref.node, []
        for operand in node.operands:
            inner = follow(ref.layout, node.grid, operand.layout)
            if inner is None or not is_addressable(operand.at(inner)):
                return None
            refs.append(operand.at(inner))
        term = with_leaves(node.detail, "operand", [term_of(each) for each in refs])
        if size_of(term) > _MOST_TERMS:
            raise TooLarge
        return (ROUNDINGS[node.dtype], term) if node.is_copy and self.rounds(node) else term

    def by_spans(self, ref: Ref, match: Callable[[Ref], Found]) -> list[Span[Found]]:
        """Cuts axis 1, the tokens, wherever a view straddles. Raises `Straddles` where that is no help."""
        tokens = ref.layout.shape[1]
        try:
            return [(0, tokens, match(ref))]
        except Straddles as straddle:
            borders = [0, *straddle.cuts(1), tokens]
            if len(borders) == 2 or len(ref.layout.axes[1]) != 1:
                raise
        spans = []
        for first, end in zip(borders, borders[1:], strict=False):  # noqa: RUF007
            part = ref.layout.narrowed(1, first, end)
            assert part is not None
            spans += [
                (first + start, first + stop, found)
                for start, stop, found in self.by_spans(ref.at(part), match)
            ]
        return spans

    def attempt(self, match: Callable[[], Found]) -> Found:
        """A patched node that cannot be looked through is computed, and read as it is."""
        while True:
            self.opened = set()
            try:
                return match()
            except Straddles as straddle:
                self._opaque.add(straddle.ref.node)
