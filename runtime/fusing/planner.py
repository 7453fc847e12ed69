"""Covers a trace's graph with steps. A plan depends on the trace alone: on no value, format or card."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...aimdo.policy.loops import find_loops
from . import heads, memory, rows
from .attention import Attention, Side
from .frames import nodes as frames
from .frames.convolution import Convolution
from .frames.steps import Bias, FramePass, Padding, Statistics
from .graph import Graph, Node, Ref
from .heads import Stream
from .layouts import Layout
from .lens import Lens, Usage
from .operands import Context, Run, Source, View, is_aligned
from .operations import FLOATS
from .products import PlainLayer, Product
from .steps import Assemble, Part, Pass, Step, TorchCall
from .trace import Entry, Value

# Up to so many tokens in an item are a timestep's rows, for which a pass of ours would gain nothing.
_FEW_TOKENS = 4
# A block of threads takes one row, so it would mostly idle on a row as short as a head.
_FEWEST_COLUMNS = 256
# Their results are all there at once, which the block may have avoided. These are q, k, v and a gate.
_MOST_SIBLINGS = 4


class Plan:
    def __init__(self, graph: Graph, steps: list[Step]) -> None:
        self.steps = steps
        self._given = [(node, node.detail.place) for node in graph.nodes if node.kind == "given"]
        self._held = memory.homes_of_held(graph)
        self._freed = memory.last_uses(steps, {node for node, _ in self._held})
        self._spared = memory.spared_by_frames(steps, self._freed)
        order = [node.detail.place for step in steps for node in _linears_of(step)]
        self._loops, self._has_run = find_loops(order), False

    def run(self, given: list[Any], context: Context) -> list[Tensor]:
        """Gives a new tensor object for each that the block holds. It takes the tensors out of `given`."""
        run = Run({node: given[place] for node, place in self._given}, given, context, self._spared)
        # One that the block has let go, such as an old cache of frames, is then freed after its last use.
        for _, place in self._given:
            given[place] = None
        if not self._has_run:
            self._has_run = True
            context.on_plan(self.steps, given)
        for loop in self._loops:
            context.expect_loop([given[place] for place in sorted(loop)])
        tensors = run.tensors
        for step, freed in zip(self.steps, self._freed, strict=True):
            if context.is_a_rehearsal:
                tensors |= {node: run.empty(node) for node in step.makes if node not in freed}
            else:
                step.run(run)
            for node in freed:
                tensors.pop(node, None)
        return [
            tensors[node].as_strided(
                value.shape, value.strides, tensors[node].storage_offset() + value.offset
            )
            for node, value in self._held
        ]


def _linears_of(step: Step) -> list[Node]:
    feeder = step.feeder if isinstance(step, Product | Attention) else None
    own = step.linears if isinstance(step, Product) else step.makes if isinstance(step, PlainLayer) else []
    return [*(feeder.linears if feeder else ()), *own]


def plan(trace: Sequence[Entry], held: Sequence[Value]) -> Plan:
    graph = Graph(trace, held, frames.explain)
    return Plan(graph, memory.arranged(graph, _Cover(graph).steps()))


class _Cover:
    """Works back from what the block keeps. Each step takes in what nodes it can, and asks for the rest."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._usage = graph, Usage(graph)
        self._siblings: dict[Node, list[Node]] = {}
        self._has_frames = any(node.kind in ("convolution", "statistics") for node in graph.nodes)
        groups: dict[Ref, list[Node]] = {}
        for node in (each for each in graph.nodes if each.kind == "linear" and each in self._usage.needed):
            group = groups.get(node.operands[0], [])
            group = self._siblings[node] = groups[node.operands[0]] = (
                group if len(group) < _MOST_SIBLINGS else []
            )
            group.append(node)

    def steps(self) -> list[Step]:
        """In the block's own order, which keeps to its use of memory and to its file's order of layers."""
        makers: dict[Node, Step] = {}
        waiting = sorted(self._usage.kept, key=lambda node: node.place)
        while waiting:
            node = waiting.pop()
            if node.kind != "given" and node not in makers:
                step = self._step_for(node)
                makers |= dict.fromkeys(step.makes, step)
                waiting += (view.ref.node for view in step.views())
        return list(
            {id(makers[node]): makers[node] for node in sorted(makers, key=lambda n: n.place)}.values()
        )

    def _step_for(self, node: Node) -> Step:
        if node.kind == "linear":
            siblings = self._siblings[node]
            source = self._input_of(node)
            return Product(source, siblings, siblings) if source else PlainLayer(node)
        if node.kind == "attention":
            return self._attention(node)
        if node.kind in ("convolution", "statistics"):
            return (Convolution if node.kind == "convolution" else Statistics)(node, self._usage)
        if node.kind == "bias":
            return Bias(node)
        if node.kind == "padded" and (padding := Padding.of(node, self._usage)):
            return padding
        if node in self._graph.joints.values():
            return Assemble(node, [_part(node, region.layout, region.source) for region in node.regions])
        is_cut_within_rows = any(region.layout.shape[-1:] != node.shape[-1:] for region in node.regions)
        may_turn = node.kind in ("formula", "turn") or is_cut_within_rows
        if may_turn and (parts := self._turned(node, node.layout, node.whole)):
            return Assemble(node, parts)
        if node.kind in ("formula", "patched") and (step := self._frame_pass(node) or self._pass(node)):
            return step
        if node.kind == "patched":
            return self._patched(node)
        if node.is_copy:
            return Assemble(node, [_part(node, node.grid, node.operands[0])])
        assert node.call is not None
        return TorchCall(node.call)

    def _input_of(self, linear: Node) -> Source | None:
        x = linear.operands[0]
        layout = rows.framed(x.layout)
        if layout.shape[1] <= _FEW_TOKENS or linear.shape[-1] == 1:
            return None
        return rows.source_of(x.at(layout), Lens(self._usage, linear.dtype, None))

    def _frame_pass(self, node: Node) -> Step | None:
        return FramePass.of(node, self._usage) if self._has_frames else None

    def _pass(self, node: Node) -> Step | None:
        layout, lens = rows.framed(node.layout), Lens(self._usage, node.dtype, node)
        _, tokens, columns = layout.shape
        if (
            node.dtype not in FLOATS
            or tokens <= _FEW_TOKENS
            or (columns < _FEWEST_COLUMNS and len(node.shape) > 3)
        ):
            return None
        if not (source := rows.source_of(Ref(node, layout), lens)):
            return None
        if product := self._with_residual(node, source, lens.opened):
            return product
        # Torch has a kernel for any one operation, and it need not be compiled.
        is_fused = len(lens.opened) > 1 and any(
            not each.is_copy and each.kind != "patched" for each in lens.opened
        )
        return Pass(node, source) if is_fused else None

    def _with_residual(self, node: Node, source: Source, opened: set[Node]) -> Product | None:
        for place, table in enumerate(source.tables()):
            linear, layout = table.view.ref
            if linear.kind != "linear" or table.entries or layout != rows.framed(linear.layout):
                continue
            if table.view.shape != source.x.shape:  # one item's result serves all
                continue
            residual = rows.residual_of(source, place)
            is_alone = len(self._siblings[linear]) == 1 and self._serves_only(linear, node, opened)
            if residual and is_alone and node.dtype is linear.dtype is residual[0].ref.node.dtype:
                own = self._input_of(linear)
                return own and Product(own, [linear], [node], residual)
        return None

    def _serves_only(self, node: Node, root: Node, opened: set[Node]) -> bool:
        if node is root:
            return True
        readers = self._usage.readers[node]
        return node not in self._usage.kept and all(
            each in opened and self._serves_only(each, root, opened) for each in readers
        )

    def _patched(self, node: Node) -> Assemble:
        parts = [
            part
            for layout, _, source in node.regions
            for part in self._turned(node, layout, source) or [_part(node, layout, source)]
        ]
        has_gaps = sum(region.layout.count for region in node.regions) < node.layout.count
        return Assemble(node, parts, View.of(node.operands[0]) if has_gaps else None)

    def _turned(self, node: Node, place: Layout, source: Ref) -> list[Part] | None:
        """Queries or keys that are wanted as a tensor, as by another pack's attention."""
        if (
            len(place.axes) != 4
            or place.axes[3] != ((place.shape[3], 1),)
            or not is_aligned(Ref(node, place))
        ):
            return None
        for order in ((0, 1, 2, 3), (0, 2, 1, 3)):
            lens = Lens(self._usage, node.dtype, node if node is source.node else None)
            streams = heads.streams_of(source.at(source.layout.permuted(*order)), lens)
            if all(stream.turns and heads.are_loadable(stream.values) for stream in streams):
                places = (
                    place.permuted(*order).narrowed(1, t.tokens.start, t.tokens.stop) for _, t in streams
                )
                return [
                    Part(View.of(Ref(node, own)), View.of(values), turning)
                    for own, (values, turning) in zip(places, streams, strict=True)
                    if own
                ]
        return None

    def _attention(self, node: Node) -> Attention:
        def lens() -> Lens:
            return Lens(self._usage, node.dtype, None)

        q, k, v, *mask = node.operands
        (keys, repeats), (values, of_values) = (heads.without_repeats(each, lens()) for each in (k, v))
        if repeats != of_values:
            keys, values, repeats = k, v, 1
        sides = []
        for ref in (q, keys, values):
            streams = heads.streams_of(ref, lens())
            if ref is values and any(stream.turns for stream in streams):
                streams = [Stream(ref, streams[0].turning._replace(norm=None, rope=None))]
            joint, turns = self._joint(node, streams), any(stream.turns for stream in streams)
            is_usable = (
                heads.are_loadable(joint) if turns else joint.layout.axes[3] == ((joint.layout.shape[3], 1),)
            )
            sides.append(Side(View.of(joint, gathered=not is_usable), [stream.turning for stream in streams]))
        return Attention(node, *sides[:2], sides[2].values, View.of(mask[0]) if mask else None, repeats)  # type: ignore[call-arg, arg-type]

    def _joint(self, reader: Node, streams: list[Stream]) -> Ref:
        """Where each stream is the same columns of a layer's result, the layers can write into one tensor."""
        first = streams[0].values
        if len(streams) == 1:
            return first
        are_alike = all(
            ref.node.kind == "linear"
            and View.of(ref).is_in_rows
            and (ref.node.shape[-1], ref.layout.offset) == (first.node.shape[-1], first.layout.offset)
            for ref, _ in streams
        )
        sources = tuple(
            ref.at(Layout.dense((*ref.layout.shape[:2], ref.node.shape[-1]))) if are_alike else ref
            for ref, _ in streams
        )
        node = self._graph.joint(sources, reader.dtype, reader.place - 0.25)
        columns = Layout(first.layout.offset, (*node.layout.axes[:2], *first.layout.axes[2:]))
        return Ref(node, columns if are_alike else node.layout)


def _part(node: Node, place: Layout, source: Ref) -> Part:
    return Part(View.of(Ref(node, place)), View.of(source))
