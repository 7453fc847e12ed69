"""Evens out a weight's columns before it is rotated and rounded to int8.

A rotation spreads each value's rounding over all columns. A massive input channel would then multiply noise
that fp8 keeps as small as the channel's own weights. So each column is divided by its size, and its input
multiplied by the same. The error that int8 adds is then a fixed share of fp8's, whatever the input.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from .packed import PackedWeight, Tensors
from .swizzle import round_up

Vectors = TypeVar("Vectors", Tensor, np.ndarray)

#: The key of a layer's `Balance.vectors` among the tensors that a plan is bound to.
BALANCE = "balance"
#: The rows of those vectors. The last two are in the order that `Balanced` reads, in cuda/readers.cuh.
INPUTS, NOISE, WOVEN_INPUTS, WOVEN_WEIGHTS = range(4)

_WOVEN_COLUMNS = 1024
# For a column of zeros. Its input then counts for nothing.
_SMALLEST = 2.0**-20
_MOST_LOW_RANK_GAIN = 2
# A normal distribution's mean square, over the square of its mean magnitude.
_NORMAL_SPREAD = math.pi / 2


def survey(values: Tensor) -> Tensor:
    """The twin of survey_columns.cu: each column's sum of magnitudes and its sum of squares."""
    return torch.stack([torch.linalg.vector_norm(values, order, dim=0) ** order for order in (1, 2)])


@dataclass(frozen=True, eq=False)
class Balance:
    """What a `survey` comes to, in units of the median column.

    The GPU idles while one is worked out, and numpy takes a fraction of torch's time for such short vectors.
    """

    #: By mean magnitude. A root mean square would follow the one huge weight that trained columns have.
    sizes: np.ndarray
    mean_squares: np.ndarray

    @classmethod
    @np.errstate(all="ignore")
    def of(cls, sums: Tensor, rows: int) -> Balance:
        means = _array(sums) / np.float32(rows)
        magnitudes, squares = np.where(np.isfinite(means), means, 0)
        used = magnitudes[magnitudes > 0]
        unit = _median(used) if len(used) else 1.0
        return cls(np.maximum(magnitudes / unit, _SMALLEST), squares / unit / unit / _NORMAL_SPREAD)

    @classmethod
    def flat(cls, columns: int) -> Balance:
        return cls(*np.ones((2, columns), np.float32))

    @classmethod
    @np.errstate(all="ignore")
    def joint(cls, siblings: Sequence[Balance]) -> Balance:
        """For several weights to take. No input is then multiplied by more than any of them would ask."""
        sizes = np.min([each.sizes for each in siblings], axis=0)
        return cls(sizes, sizes * sizes)

    @functools.cached_property
    def suits_low_rank(self) -> bool:
        """Asked at each binding of a layer, so in every turn of a model that does not stay loaded."""
        return self.suits_low_rank_with(None)

    @np.errstate(all="ignore")
    def suits_low_rank_with(self, smoothing: Tensor | None) -> bool:
        """Whether a LoRA may read the codes. Undoing a small factor magnifies their noise."""
        sizes = np.abs(self.sizes * _factors(smoothing))
        return bool(np.square(_median(sizes) / sizes).mean() <= _MOST_LOW_RANK_GAIN**2)

    @np.errstate(all="ignore")
    def energy(self, other: Balance) -> float:
        """The mean square of the weight over the `other`'s sizes. Near one for normal values and its own."""
        return float((self.mean_squares / np.square(other.sizes)).mean())

    @np.errstate(all="ignore")
    def worst_gain(self, other: Balance) -> float:
        """The most that any input can make of int8's usual error, if the weight takes the `other`'s sizes."""
        return math.sqrt(self.energy(other)) * float((other.sizes / self.sizes).max())

    @np.errstate(all="ignore")
    def vectors(self, weight: PackedWeight, taken: Balance) -> Tensor:
        """What the kernels and the check read, for a weight with this balance that takes on `taken`."""
        smoothing = _factors(weight.tensors.get("pre_quant_scale"))
        # Where a block's largest value sets its step, a large column errs no more than the others, or less.
        has_float_codes = "float8" in weight.label or weight.format == "mxfp8"
        noise = self.sizes if has_float_codes else np.minimum(self.sizes, 1)
        inputs, columns = taken.sizes * smoothing, len(self.sizes)
        vectors = np.zeros(shape_of_vectors(columns), np.float32)
        vectors[:, :columns] = inputs, np.square(noise * smoothing), inputs, 1 / taken.sizes
        vectors[WOVEN_INPUTS:] = _weave(vectors[WOVEN_INPUTS:], 32, 8)
        return torch.from_numpy(vectors)


def shape_of_vectors(columns: int) -> tuple[int, int]:
    return WOVEN_WEIGHTS + 1, round_up(columns, _WOVEN_COLUMNS)


def with_balance(weight: PackedWeight, tensors: Tensors) -> Tensors:
    """A caller who has made no survey gets the columns as they are."""
    if BALANCE in tensors:
        return tensors
    flat = Balance.flat(weight.shape[1])
    return {**tensors, BALANCE: flat.vectors(weight, flat).to(tensors["weight"].device)}


def input_factors(tensors: Tensors, columns: int) -> Tensor | None:
    """What a layer multiplies its input's columns by before it rounds them."""
    return tensors[BALANCE][INPUTS, :columns] if BALANCE in tensors else tensors.get("pre_quant_scale")


def weight_factors(tensors: Tensors, columns: int) -> Tensor:
    return _weave(tensors[BALANCE][WOVEN_WEIGHTS:], 8, 32)[0, :columns]


def _weave(vectors: Vectors, outer: int, inner: int) -> Vectors:
    """Transposes each square of 32 lanes by eight fours of values. Swapping the counts undoes it."""
    return vectors.reshape(len(vectors), -1, outer, inner, 4).swapaxes(2, 3).reshape(vectors.shape)


def _array(values: Tensor) -> np.ndarray:
    return values.to("cpu", torch.float32).numpy(force=True)


def _factors(smoothing: Tensor | None) -> np.ndarray | float:
    return 1.0 if smoothing is None else _array(smoothing)


def _median(values: np.ndarray) -> float:
    """The lower of the middle two."""
    middle = (len(values) - 1) // 2
    return float(np.partition(values, middle)[middle])
