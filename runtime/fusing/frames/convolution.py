"""A convolution. Its input is never whole: a pass writes one strip of it at a time, with the border.

Strips overlap by the taps, so the result is the whole frame's. They depend on the shapes alone, since the
library's order of summing may depend on them.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ....quant.frames import Window
from ....quant.kernels import convolution as int8_kernels
from ....quant.kernels import frames as kernels
from ....quant.kernels.compiler import Source
from ....quant.kernels.nest import RUN
from ....quant.ops import frames
from ....quant.swizzle import round_up
from ..graph import Node, Ref
from ..lens import Lens, Usage
from ..operands import Run, View
from .geometry import Geometry
from .nodes import framed
from .sources import Fill, fill, fills_of, sources_of, views_of

#: The most that a strip takes, or its results, unless those are only one line.
STRIP_BYTES = 160 << 20
# Strips in time overlap too. With this many frames of results, that costs the pass half as much again.
_FEWEST_FRAMES = 4


class _Strip(NamedTuple):
    shape: tuple[int, ...]
    fills: list[Fill]
    #: Its items, frames and lines in the result.
    results: tuple[slice, ...]


class Convolution:
    def __init__(self, node: Node, usage: Usage) -> None:
        (x,), (geometry, self.layer) = node.operands, node.detail
        x, geometry = _with_earlier_padding(x, geometry)
        if len(geometry.taps) == 2:
            taps, stride, padding = (1, *geometry.taps), (1, *geometry.stride), ((0, 0), *geometry.padding)
            geometry = geometry._replace(taps=taps, stride=stride, padding=padding)
        x = x.at(framed(x.layout))
        self.makes, self._geometry, self._shape = [node], geometry, x.layout.shape
        self._spans = sources_of(x, Lens(usage, node.dtype, None))
        self._strips = list(self._cut(node))

    def views(self) -> Iterator[View]:
        return views_of(self._spans)

    @property
    def working_bytes(self) -> int:
        """The strip, its codes or its results, and the weight with its channels last."""
        (node,), (outputs, channels, taps, *_) = self.makes, self._geometry
        return 2 * STRIP_BYTES + outputs * channels * math.prod(taps) * node.dtype.itemsize

    def kernels(self, layer: Any) -> Iterator[Source]:
        (node,), strip = (
            self.makes,
            torch.empty(self._strips[0].shape, dtype=self.makes[0].dtype, device="meta"),
        )
        yield from (kernels.kind_of(source.on_meta(), strip).source() for *_, source in self._spans)
        if self._is_in_int8(layer):
            yield int8_kernels.codes_source(node.dtype, self._shape[4])
            yield int8_kernels.convolve_source(node.dtype, node.shape[4])

    def run(self, run: Run) -> None:
        run.context.on_convolution()
        (node,), layer = self.makes, run.given[self.layer.place]
        out = run.tensors[node] = run.frames(node)
        layer.with_weight(functools.partial(self._convolve, run, out, self._is_in_int8(layer)), node.dtype)

    def _is_in_int8(self, layer: Any) -> bool:
        (outputs, channels, taps, stride, *_), model = self._geometry, layer.model
        is_wanted = model.matmul == "fast"
        return is_wanted and frames.takes_int8(
            (outputs, channels, *taps), stride, self.makes[0].dtype, model.device
        )

    def _convolve(self, run: Run, out: Tensor, in_int8: bool, weight: Tensor) -> Tensor:
        outputs, channels, taps, stride, *_ = self._geometry
        weight = (weight if weight.ndim == 5 else weight[:, :, None])[:, :, -taps[0] :].movedim(1, 4)
        if channels % RUN or outputs < out.shape[4]:
            weight = functional.pad(weight, (0, -channels % RUN, *[0] * 7, out.shape[4] - outputs))
        weight = weight.contiguous()
        convolve = frames.bind_int8(weight) if in_int8 else frames.bind_floats(weight, stride)
        sources = [source(run) for *_, source in self._spans]
        space = out.new_empty(math.prod(self._strips[0].shape))
        for shape, fills, results in self._strips:
            strip = space[: math.prod(shape)].view(shape)
            fill(strip, fills, sources)
            convolve(strip, out[results])
        return out

    def _cut(self, node: Node) -> Iterator[_Strip]:
        """The largest comes first."""
        _, _, taps, stride, padding, border, _ = self._geometry
        items, count, lines = node.shape[:3]
        line_shape = self._shape[3] + sum(padding[2]), round_up(self._shape[4], RUN)
        most_lines = STRIP_BYTES // (
            max(math.prod(line_shape), math.prod(node.shape[3:])) * node.dtype.itemsize
        )

        def read_for(results: int, axis: int) -> int:
            return (results - 1) * stride[axis] + taps[axis]

        def results_of(read: int, axis: int) -> int:
            return max((read - taps[axis]) // stride[axis] + 1, 1)

        most_frames = most_lines // read_for(lines, 1)
        in_time = _evenly(
            count, max(results_of(most_frames, 0), _FEWEST_FRAMES if taps[0] > stride[0] else 1)
        )
        down = _evenly(lines, results_of(most_lines // read_for(in_time[0].stop, 0), 1))
        for results in itertools.product(
            _evenly(items, max(most_frames // read_for(count, 0), 1)), in_time, down
        ):
            own_items, depth, height = (each.stop - each.start for each in results)
            first, line = (results[axis + 1].start * stride[axis] - padding[axis][0] for axis in (0, 1))
            window = Window(results[0].start, 0, line, -padding[2][0], border)
            shape = own_items, read_for(depth, 0), read_for(height, 1), *line_shape
            yield _Strip(shape, fills_of(self._spans, range(first, first + shape[1]), window), results)


def _evenly(count: int, most: int) -> list[slice]:
    step = -(-count // -(-count // most))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _with_earlier_padding(x: Ref, geometry: Geometry) -> tuple[Ref, Geometry]:
    """Takes over padding that the block did by itself."""
    while x.node.kind == "padded" and x == x.node.whole:
        padding, border = x.node.detail
        adds_up = border == geometry.border and border in ("zeros", "replicate")
        if any(map(sum, geometry.padding)) and not adds_up:
            break
        pairs = zip(padding, geometry.padding, strict=True)
        both = tuple((theirs[0] + own[0], theirs[1] + own[1]) for theirs, own in pairs)
        (x,), geometry = x.node.operands, geometry._replace(padding=both, border=border)
    return x, geometry
