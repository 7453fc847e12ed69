"""What a trace knows of a convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


def padding_of(amounts: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """From torch's list, which begins with the last axis."""
    return tuple(zip(amounts[::2], amounts[1::2], strict=True))[::-1]


class Geometry(NamedTuple):
    """`taps`, `stride` and `padding` have an entry for each of the input's axes after its channels."""

    outputs: int
    channels: int
    #: With fewer frames than the weight has, its last ones are meant.
    taps: tuple[int, ...]
    stride: tuple[int, ...]
    #: Before and after.
    padding: tuple[tuple[int, int], ...]
    #: One of `quant.frames.BORDERS`.
    border: str
    has_bias: bool

    def sizes_for(self, sizes: tuple[int, ...]) -> list[int]:
        axes = zip(sizes, self.padding, self.taps, self.stride, strict=True)
        return [(size + sum(padding) - taps) // stride + 1 for size, padding, taps, stride in axes]

    def suits(self, shape: tuple[int, ...]) -> bool:
        """Whether torch would take an input of this shape, and it has any values."""
        if len(shape) != 2 + len(self.taps) or shape[1] != self.channels or not all(shape):
            return False
        fits = all(max(padding) < size for padding, size in zip(self.padding, shape[2:], strict=True))
        return min(self.sizes_for(shape[2:])) > 0 and (fits or self.border in ("zeros", "replicate"))
