"""The results of operations on frames, on the meta device. They keep the channels last where torch would not.

Each raises `NotImplementedError` for a call that cannot be put off.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ....quant.kernels.frames import MOST_CHANNELS
from ..operations import FLOATS
from .geometry import Geometry


def as_its_residual(name: str, result: Tensor, args: list[Any]) -> Tensor:
    """A sum keeps the channels last if either side has them so, where torch goes by the first."""
    other = args[1] if name == "add" and len(args) > 1 and result.ndim in (4, 5) else None
    if isinstance(other, Tensor) and other.shape == result.shape and _has_channels_last(other):
        return _channels_last(result, result.shape[1], result.shape[2:])
    return result


def _has_channels_last(x: Tensor) -> bool:
    return x.shape[1] > 1 and x.stride(1) == 1 < x.stride(-1)


def _channels_last(x: Tensor, channels: int, sizes: Sequence[int]) -> Tensor:
    return x.new_empty((len(x), *sizes, channels)).movedim(-1, 1)


def _in_the_order_of(x: Tensor, sizes: Sequence[int]) -> Tensor:
    is_last = _has_channels_last(x)
    return _channels_last(x, x.shape[1], sizes) if is_last else x.new_empty((*x.shape[:2], *sizes))


def convolved(x: Tensor, geometry: Geometry) -> Tensor:
    if not geometry.suits(x.shape) or x.dtype not in FLOATS or x.shape[1] > MOST_CHANNELS:
        raise NotImplementedError
    return _channels_last(x, geometry.outputs, geometry.sizes_for(x.shape[2:]))


def padded(x: Tensor, result: Tensor) -> Tensor:
    is_last = x.ndim in (4, 5) and _has_channels_last(x)
    return _channels_last(result, result.shape[1], result.shape[2:]) if is_last else result


def repeated(
    x: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **others: Any
) -> Tensor:
    """`interpolate` by whole factors. With any other, the shape may depend on a float that is given."""
    wanted, old = size or scale_factor, x.shape[2:]
    wanted = wanted if isinstance(wanted, tuple | list) else [wanted] * len(old)
    sizes = wanted if size else [each * factor for each, factor in zip(old, wanted, strict=True)]
    is_whole = all(new >= each and new % each == 0 for new, each in zip(sizes, old, strict=True))
    is_plain = not (size and scale_factor) and all(not each for each in others.values())
    if not (is_whole and is_plain and mode in ("nearest", "nearest-exact") and x.ndim in (4, 5)):
        raise NotImplementedError
    return _in_the_order_of(x, list(map(int, sizes)))


def normed_in_groups(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: Any = None) -> Tensor:
    fits = all(each is None or (each.shape, each.dtype) == (x.shape[1:2], x.dtype) for each in (weight, bias))
    if not fits or x.shape[1] % groups or x[0].numel() <= groups or x.dtype not in FLOATS:
        raise NotImplementedError
    return _in_the_order_of(x, x.shape[2:])
