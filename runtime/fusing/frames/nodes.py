"""Explains the operations on frames to a graph, in nodes of these kinds:

convolution    its `Geometry` and its layer's `Given`; x. It has no bias yet, and lies as `framed` gives it.
bias           its layer's `Given`
channel mean   a term over the operand, whose mean over axis 1 it is
statistics     a group norm's groups and eps, and whether it has a weight and a bias; x and those
padded         the padding of each axis after the channels, and the border; x
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ....quant.formula import FIRST, Term
from ....quant.kernels.frames import MOST_CHANNELS
from ....quant.swizzle import round_up
from ..graph import Call, Graph, Node, Ref, term_of
from ..layouts import Layout
from ..operations import FLOATS
from ..trace import CONVOLUTION, Given
from .geometry import Geometry, padding_of

# Libraries are quickest with whole tiles of outputs, and each frame of the result then starts aligned.
_OUTPUTS = 16
_SECOND, _THIRD = ("operand", 1), ("operand", 2)


def framed(layout: Layout) -> Layout:
    """With the axes of `quant.frames`. A batch of pictures is the frames of one item."""
    if len(layout.axes) == 5:
        return layout.permuted(0, 2, 3, 4, 1)
    return layout._replace(axes=((), *layout.permuted(0, 2, 3, 1).axes))


def are_frames(layout: Layout) -> bool:
    return len(layout.axes) in (4, 5) and 0 < layout.shape[1] <= MOST_CHANNELS


def explain(graph: Graph, name: str, node: Node, args: list[Any], kwargs: dict[str, Any]) -> None:
    """The tensors among the arguments are `Ref`s. Raises `TypeError` or `ValueError` if they mean nothing."""
    # No pass of ours writes a convolution's outputs, so there may be any number of them.
    fits = name == CONVOLUTION or are_frames(node.layout)
    if name in _MEANINGS and fits and node.dtype in FLOATS and node.kind == "other":
        _MEANINGS[name](graph, node, *args, **kwargs)


def _before(
    graph: Graph, node: Node, kind: str, shape: Sequence[int], dtype: torch.dtype, *rest: Any
) -> Node:
    """A part of the node's own operation."""
    part = graph.node(kind, Layout.dense(shape), dtype, *rest)
    part.place = node.place - 0.125
    return part


def _become(node: Node, formula: Term, *operands: Ref) -> None:
    node.kind, node.detail = "formula", formula
    node.operands = [each.at(each.layout.expanded(node.shape)) for each in operands]


def _for_channels(node: Node, axes: int, offset: int = 0) -> Ref:
    """The last two axes of a dense node are items and channels."""
    *_, items, channels = node.layout.axes
    return Ref(node, Layout(offset, (items, channels, *[()] * (axes - 2))))


def _convolution(graph: Graph, node: Node, x: Ref, geometry: Geometry, layer: Given) -> None:
    *sizes, outputs = framed(node.layout).shape
    shape = *sizes, round_up(outputs, _OUTPUTS)
    raw = _before(graph, node, "convolution", shape, node.dtype, [x], (geometry, layer))
    own = raw.layout.narrowed(4, 0, outputs)
    assert own is not None
    own = own.permuted(0, 4, 1, 2, 3) if len(node.shape) == 5 else own.permuted(1, 4, 2, 3)
    # Whatever reads the result adds the bias, so that takes no pass of its own.
    if geometry.has_bias:
        bias = _before(graph, node, "bias", (1, outputs), node.dtype, [], layer)
        _become(node, ("add", FIRST, _SECOND), Ref(raw, own), _for_channels(bias, len(node.shape)))
        node.call = Call(torch.add, list(node.operands), {}, node.operands, [node])
    else:
        _become(node, FIRST, Ref(raw, own))


def _group_norm(
    graph: Graph, node: Node, x: Ref, groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> None:
    affine = [each for each in (weight, bias) if each is not None]
    (items, channels), axes = node.shape[:2], len(node.shape)
    detail = groups, term_of(eps, []), weight is not None, bias is not None
    own = _before(graph, node, "statistics", (2, items, channels), torch.float32, [x, *affine], detail)
    factors, offsets = _for_channels(own, axes), _for_channels(own, axes, items * channels)
    _become(node, ("add", ("mul", FIRST, _SECOND), _THIRD), x, factors, offsets)


def _is_of_channels(dim: Any, axes: int) -> bool:
    return (list(dim) if isinstance(dim, tuple | list) else [dim]) in ([1], [1 - axes])


def _mean(_graph: Graph, node: Node, x: Ref, dim: Any, keepdim: bool = False) -> None:
    if keepdim and _is_of_channels(dim, len(node.shape)):
        node.kind, node.operands, node.detail = "channel mean", [x], FIRST


def _mean_square(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32).square_() / x.shape[1]


def _normalize(
    graph: Graph, node: Node, x: Ref, p: Any = 2, dim: Any = 1, eps: Any = 1e-12, out: None = None
) -> None:
    if p != 2 or not _is_of_channels(dim, len(node.shape)):
        return
    items, channels, *sizes = node.shape
    mean = _before(graph, node, "channel mean", (items, 1, *sizes), torch.float32, [x], ("mul", FIRST, FIRST))
    mean.call = Call(_mean_square, [x], {}, [x], [mean])
    length = "max", ("sqrt", ("mul", _SECOND, ("constant", float(channels)))), term_of(eps, [])
    _become(node, ("div", FIRST, length), x, mean.whole)


def _interpolate(_graph: Graph, node: Node, x: Ref, *_: Any, **__: Any) -> None:
    """A trace has only those that repeat each value."""
    grid, source = node.layout, x.layout
    for axis in reversed(range(2, len(node.shape))):
        size, stride = source.shape[axis], node.strides[axis]
        times = node.shape[axis] // size
        grid = grid.with_axis(axis, ((size, times * stride),), ((times, stride),))
        source = source.with_axis(axis, source.axes[axis], ((times, 0),))
    node.kind, node.operands, node.detail, node.finer = "formula", [x.at(source)], FIRST, grid


def _zeros(graph: Graph, node: Node, *_: Any, **__: Any) -> None:
    """One pixel of them serves all."""
    pixel = _before(graph, node, "other", (1, node.shape[1]), node.dtype)
    assert node.call is not None
    pixel.call = Call(torch.zeros, [pixel.shape], node.call.kwargs, [], [pixel])
    _become(node, FIRST, _for_channels(pixel, len(node.shape)))


def _pad(_graph: Graph, node: Node, x: Ref, pad: Any, mode: str = "constant", value: Any = None) -> None:
    axes = len(node.shape) - 2
    amounts = [*pad, *[0] * (2 * axes - len(pad))]
    if len(amounts) == 2 * axes and min(amounts) >= 0 and not value:
        border = mode.replace("constant", "zeros")
        node.kind, node.operands, node.detail = "padded", [x], (padding_of(amounts), border)


_MEANINGS: dict[str, Callable[..., None]] = {
    CONVOLUTION: _convolution,
    "group_norm": _group_norm,
    "mean": _mean,
    "normalize": _normalize,
    "interpolate": _interpolate,
    "pad": _pad,
    "zeros": _zeros,
}
