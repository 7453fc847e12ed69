"""The steps on frames that convolve nothing."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ....quant.formula import has_mean
from ....quant.frames import Window
from ....quant.kernels import frames as kernels
from ....quant.kernels.compiler import Source
from ....quant.ops import frames
from ..graph import Node, Ref
from ..layouts import Layout
from ..lens import Lens, Span, Usage
from ..operands import Run, View
from .nodes import are_frames, framed
from .sources import FrameSource, fill, fills_of, on_meta, sources_of, views_of


@dataclass(eq=False)
class FramePass:
    node: Node
    spans: list[Span[FrameSource]]
    #: The node's axes, as the pass takes them.
    layout: Layout
    #: An operand that nothing needs afterwards, which the result takes the place of.
    into: View | None = None

    def __post_init__(self) -> None:
        self.makes, self._out = [self.node], View.of(Ref(self.node, self.layout))

    @classmethod
    def of(cls, node: Node, usage: Usage) -> FramePass | None:
        if not are_frames(node.layout) or node.shape[1] == 1 or node.shape[-2:] == (1, 1):
            return None
        own = framed(node.layout)
        spans = sources_of(Ref(node, own), Lens(usage, node.dtype, node))
        wholes = (ref.layout for *_, source in spans for ref in source.refs if not ref.layout.overlaps_itself)
        is_by_lines = (
            not any(map(_has_channels_last, (own, *wholes))) and node.shape[-1] <= kernels.MOST_CHANNELS
        )
        if is_by_lines and not any(has_mean(source.formula) for *_, source in spans):
            # Neighbouring threads should read neighbours, so the kernel takes a line's pixels for channels.
            own = node.layout._replace(axes=((), *node.layout.axes)[-5:])
            spans = sources_of(Ref(node, own), Lens(usage, node.dtype, node), with_means=False)
        return cls(node, spans, own) if spans else None

    def views(self) -> Iterator[View]:
        return views_of(self.spans)

    def kernels(self) -> Iterator[Source]:
        return (
            kernels.kind_of(source.on_meta(), on_meta(self._out.ref)).source() for *_, source in self.spans
        )

    def reusable(self) -> list[View]:
        """The operands that are laid out as the result, and that it reads in no other way."""
        own, places = self.layout, dict[Node, bool]()
        for start, stop, source in self.spans:
            for node, layout in source.refs:
                is_in_step = layout == own.narrowed(1, start, stop) and node.layout.count == own.count
                places[node] = places.get(node, True) and is_in_step
        return [View.of(Ref(node, self.node.layout)) for node, fits in places.items() if fits]

    def run(self, run: Run) -> None:
        run.tensors[self.node] = self.into(run) if self.into else run.frames(self.node)
        out = self._out(run)
        for start, stop, source in self.spans:
            frames.write(source(run), out[:, start:stop])


class Padding(FramePass):
    """Where no convolution takes it over. Torch would turn the channels first for any border but zeros."""

    @classmethod
    def of(cls, node: Node, usage: Usage) -> Padding | None:
        if node.strides[1] != 1 or node.shape[1] == 1:
            return None
        (x,) = node.operands
        return cls(
            node, sources_of(x.at(framed(x.layout)), Lens(usage, node.dtype, None)), framed(node.layout)
        )

    def reusable(self) -> list[View]:
        return []

    def run(self, run: Run) -> None:
        padding, border = self.node.detail
        frame, line, pixel = (-before for before, _ in ((0, 0), *padding)[-3:])
        wanted, window = range(frame, frame + self.layout.shape[1]), Window(0, 0, line, pixel, border)
        run.tensors[self.node] = run.frames(self.node)
        fill(self._out(run), fills_of(self.spans, wanted, window), [source(run) for *_, source in self.spans])


def _has_channels_last(layout: Layout) -> bool:
    """Or some of them, as when the channels of a coarser pixel are dealt out to finer ones."""
    pixels, channels = (max((stride for _, stride in axis), default=math.inf) for axis in layout.axes[3:])
    return channels < pixels


class Statistics:
    """Of a group norm, over whole frames, however they are convolved afterwards."""

    def __init__(self, node: Node, usage: Usage) -> None:
        (x, *affine), (self._groups, self._eps, has_weight, has_bias) = node.operands, node.detail
        lens = Lens(usage, x.node.dtype, None)
        ((_, _, self._source),) = sources_of(x.at(framed(x.layout)), lens, in_spans=False, with_means=False)
        views = (View.of(each, gathered=not each.layout.is_contiguous) for each in affine)
        self.makes, self._affine = [node], [next(views) if has else None for has in (has_weight, has_bias)]

    def views(self) -> Iterator[View]:
        yield from self._source.views
        yield from filter(None, self._affine)

    def kernels(self) -> Iterator[Source]:
        yield kernels.kind_of(self._source.on_meta(), None).source()
        yield kernels.factors_source(
            next((each.ref.node for each in self._affine if each), self.makes[0]).dtype
        )

    def run(self, run: Run) -> None:
        (node,), (weight, bias) = self.makes, (each(run) if each else None for each in self._affine)
        run.tensors[node] = frames.group_factors(
            self._source(run), node.shape[1], self._groups, weight, bias, run.number(self._eps)
        )


class Bias:
    def __init__(self, node: Node) -> None:
        self.makes = [node]

    def views(self) -> Iterator[View]:
        return iter(())

    def run(self, run: Run) -> None:
        (node,) = self.makes
        run.keep(node, run.given[node.detail.place].bias_and_low_rank(node.dtype)[0])
