"""Decides where a plan's tensors lie and how long they live, once its steps are known."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection

from . import rows
from .attention import Attention, Side
from .frames.convolution import Convolution
from .frames.steps import FramePass
from .graph import Graph, Node, Ref
from .layouts import are_apart, box_of, take_turns
from .operands import View, is_aligned
from .products import Product
from .steps import Assemble, Pass, Step, WriteBack
from .trace import Value

# A residual block has its input and the results of two convolutions, and is over after so many steps.
_FRAMES_AT_WORK, _STEPS_OF_A_BLOCK = 3, 16


def homes_of_held(graph: Graph) -> list[tuple[Node, Value]]:
    """A view of a tensor from outside stays one, whatever was written to it."""
    return [
        (ref.node.outside or ref.node, value)
        for ref, value in zip(graph.held, graph.held_values, strict=True)
    ]


def last_uses(steps: list[Step], kept: Collection[Node]) -> list[list[Node]]:
    """For each step, the nodes that no later one reads."""
    last = {node: place for place, step in enumerate(steps) for node in (*step.makes, *_nodes_read(step))}
    return [
        [node for node, own in last.items() if own == place and node not in kept]
        for place in range(len(steps))
    ]


def spared_by_frames(steps: list[Step], freed: list[list[Node]]) -> dict[Node, int]:
    """Frames that wait long before they are read, as caches do, leave the card to those that do not."""
    last = {node: place for place, nodes in enumerate(freed) for node in nodes}
    made = {
        step.makes[0]: place for place, step in enumerate(steps) if isinstance(step, Convolution | FramePass)
    }
    working = max((step.working_bytes for step in steps if isinstance(step, Convolution)), default=0)
    at_work = _FRAMES_AT_WORK * max((node.layout.count * node.dtype.itemsize for node in made), default=0)
    return {
        node: working + at_work * (last.get(node, math.inf) - place > _STEPS_OF_A_BLOCK)
        for node, place in made.items()
    }


def _nodes_read(step: Step) -> set[Node]:
    return {view.ref.node for view in step.views()}


def arranged(graph: Graph, steps: list[Step]) -> list[Step]:
    arrangement = _Arrangement(graph, steps)
    for step in list(steps):
        if isinstance(step, Assemble) and not step.base:
            arrangement.write_in_place(step)
    for step in list(steps):
        if isinstance(step, Product):
            arrangement.feed_product(step)
        elif isinstance(step, Attention):
            arrangement.own_operands(step)
            arrangement.feed_attention(step)
    arrangement.reuse_memory()
    return arrangement.steps


class _Arrangement:
    def __init__(self, graph: Graph, steps: list[Step]) -> None:
        self.steps, self._written, self._kept = steps, graph.written, graph.kept
        self._makers = {node: step for step in steps for node in step.makes}
        self._reads: defaultdict[Node, list[tuple[Step, View]]] = defaultdict(list)
        for step in steps:
            for view in step.views():
                self._reads[view.ref.node].append((step, view))

    def _is_only_for(self, step: Step, node: Node) -> bool:
        return node not in self._kept and all(reader is step for reader, _ in self._reads[node])

    def write_in_place(self, step: Assemble) -> None:
        """A layer whose result is only concatenated writes it where it belongs."""
        for part in list(step.parts):
            linear, layout = part.values.ref
            maker, place = self._makers.get(linear), Ref(step.node, rows.framed(part.place.ref.layout))
            if (
                not isinstance(maker, Product)
                or maker.residual
                or part.turning
                or linear.dtype is not step.node.dtype
            ):
                continue
            is_whole = (
                rows.framed(layout) == rows.framed(linear.layout)
                and place.layout.shape == rows.framed(layout).shape
            )
            is_dense = place.layout.is_strided and place.layout.axes[1:] == rows.framed(layout).axes[1:]
            if (
                is_whole
                and is_dense
                and is_aligned(place)
                and len(self._reads[linear]) == 1
                and linear not in self._kept
            ):
                maker.places[linear] = View.of(place)
                step.parts.remove(part)

    def _feeder_of(self, step: Step, views: list[View], shape: tuple[int, ...]) -> Product | None:
        """The product that makes these, if it works for this step alone and on the same rows."""
        maker = self._makers.get(views[0].ref.node)
        if not isinstance(maker, Product) or maker.residual or maker.places or maker.feeder:
            return None
        own = [view for view in step.views() if view.ref.node in maker.makes]
        fits = all(
            view in views and view.is_in_rows and not view.gathered and view.shape[:2] == shape
            for view in own
        )
        is_same = maker.source.x.shape[:2] == shape and all(
            self._is_only_for(step, node) for node in maker.makes
        )
        return maker if fits and is_same else None

    def feed_product(self, step: Product) -> None:
        views = [table.view for table in step.source.tables() if not table.entries]
        feeder = self._feeder_of(step, views, step.source.x.shape[:2])
        residual = [step.residual[0], *(step.residual[1] or ())[:1]] if step.residual else []
        if feeder and len(step.linears) == 1 and not any(view.ref.node in feeder.makes for view in residual):  # type: ignore[union-attr]
            step.feeder = feeder
            self.steps.remove(feeder)

    def own_operands(self, step: Attention) -> None:
        """q and k are turned in place, so they are copied first if anything else wants their values."""

        def owned(side: Side) -> Side:
            view, node = side.values, side.values.ref.node
            if not side.turns or view.gathered:
                return side
            box = box_of(view.ref.layout, node.layout)
            others = [other.ref.layout for _, other in self._reads[node] if other is not view]
            is_shared = node.kind == "given" or node in self._kept or view.ref.layout.overlaps_itself
            if is_shared or not all(
                are_apart(box, box_of(other, node.layout)) or take_turns(view.ref.layout, other)
                for other in others
            ):
                return side._replace(values=view._replace(gathered=True))
            return side

        step.q, step.k = owned(step.q), owned(step.k)
        readers = self._reads[step.node]
        step.is_loose = step.node not in self._kept and all(
            isinstance(reader, Product) and not view.geometry and view is reader.source.x
            for reader, view in readers
        )

    def feed_attention(self, step: Attention) -> None:
        views = [step.q.values, step.k.values, step.v]
        feeder = self._feeder_of(step, views, (1, step.q.values.shape[1]))
        are_normed = all(len(side.turnings) == 1 and side.turnings[0].norm for side in (step.q, step.k))
        is_plain = not step.mask and step.q.values.shape == step.k.values.shape
        if feeder and are_normed and all(view.ref.node in feeder.makes for view in views) and is_plain:
            step.feeder = feeder
            self.steps.remove(feeder)

    def reuse_memory(self) -> None:
        """A result takes the place of an operand that it reads last, and element by element."""
        last = {node: step for step in self.steps for node in _nodes_read(step)}
        #: The nodes that lie in a tensor from outside.
        outside = {node: node for node in last if node.kind == "given"}
        for step in self.steps:
            if not isinstance(step, Pass | Product | Assemble | FramePass):
                continue
            for view in step.reusable() if isinstance(step, FramePass) else _reusable(step):
                old, (new,) = view.ref.node, step.makes
                # Memory from outside may hold nothing but what the block writes there.
                is_free = old not in outside or (new.outside is outside[old] and view.ref.layout.offset == 0)
                if is_free and last[old] is step and old.dtype is new.dtype and self._may_go(old):
                    step.into = view
                    outside |= {new: outside[old]} if old in outside else {}
                    break
        for node in self._written:
            assert node.outside is not None
            if node not in outside:
                layout = node.outside.layout
                self.steps.append(WriteBack(View.of(node.outside.whole), View.of(Ref(node, layout))))

    def _may_go(self, node: Node) -> bool:
        maker = self._makers.get(node)
        return node not in self._kept and not (isinstance(maker, Attention) and maker.is_loose)


def _reusable(step: Pass | Product | Assemble) -> list[View]:
    """The operands that are laid out as the step's result, and that it reads in no other way."""
    if isinstance(step, Assemble):
        base = step.base
        if not base:
            return []
        is_disturbed = any(
            view.ref.node is base.ref.node
            and (view is not part.values or view.ref.layout != part.place.ref.layout)
            for part in step.parts
            for view in (part.values, *(part.turning.views() if part.turning else ()))
        )
        is_whole = base.ref.node.layout.count == step.node.layout.count
        return [base] if is_whole and not is_disturbed else []
    if isinstance(step, Product):
        candidates = [step.residual[0]] if step.residual else []
    else:
        candidates = (
            [] if step.source.lead else [each.view for each in step.source.tables() if not each.entries]
        )
    result = step.makes[0].layout
    tables = [
        *step.source.tables(),
        *(step.feeder.source.tables() if isinstance(step, Product) and step.feeder else ()),
    ]
    return [
        view
        for view in candidates
        if result.is_contiguous
        and view.ref.layout == rows.framed(result)
        and view.ref.node.layout.count == result.count
        and not view.gathered
        and all(other.ref == view.ref for other in step.views() if other.ref.node is view.ref.node)
        and not any(table.entries and table.view.ref.node is view.ref.node for table in tables)
    ]
