"""Chooses the rows of an attention's result that are held against exact attention.

The rows are cut into strata. From each come the quietest row, the loudest, and one by lot. Eight bits fail
first in a quiet row, which rests on a sink, and in a loud one, whose softmax is sharp.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Read as integers, sizes keep their order. Times the last factor, the integers wrap around and lose it. So
# the lot is new in every step, and yet a graph can replay it and no counter decides it.
_ORDERS = (-1, 1, -1640531535)
_FEWEST_SPLITS = 8
# A row this many times quieter or louder than any that was sampled near it is taken to be of another sort.
_UNLIKE = 3


class Density(NamedTuple):
    strata: int
    #: Text and references lie at the ends and may be few. So strata begin short there, and grow by this.
    growth: int


#: The watch's 63 rows fill one tile of an exact kernel, and the first check's four.
WATCH, FIRST_CHECK = Density(21, 4), Density(85, 2)


@functools.lru_cache(maxsize=256)
def edges_of(queries: int, borders: tuple[int, ...], density: Density) -> tuple[int, ...]:
    """From 0 to `queries`. No stratum crosses one of the `borders`, where the kind of token changes."""
    edges, near = {0, queries, *(border for border in borders if 0 < border < queries)}, density.growth
    while near < queries // 8:
        edges |= {near, queries - near}
        near *= density.growth
    parts = dict.fromkeys(itertools.pairwise(sorted(edges)), 1)
    for _ in range(min(max(density.strata - len(parts), _FEWEST_SPLITS), queries - len(parts))):
        parts[max(parts, key=lambda span: (span[1] - span[0]) / parts[span])] += 1
    starts = (a + (b - a) * part // count for (a, b), count in parts.items() for part in range(count))
    return (*starts, queries)


def count_of_rows(edges: Sequence[int]) -> int:
    return len(_ORDERS) * (len(edges) - 1)


def sizes_of(result: Tensor) -> Tensor:
    """Of each row of [queries, heads * head]."""
    sizes: Tensor = torch.linalg.vector_norm(result, dim=1, dtype=torch.float32)
    return sizes


class Strata:
    """Neither making nor using it waits for the GPU, or copies to it."""

    def __init__(self, edges: Sequence[int], device: torch.device) -> None:
        bounds = _filled(edges, torch.int64, device)[:, None]
        longest = max(stop - start for start, stop in itertools.pairwise(edges))
        # [strata, longest]. A shorter stratum repeats its last row.
        self._rows = torch.minimum(bounds[:-1] + torch.arange(longest, device=device), bounds[1:] - 1)
        self._orders = _filled(_ORDERS, torch.int32, device)[:, None]

    def choose(self, sizes: Tensor) -> Tensor:
        """If a row is not finite, such a row is chosen: as an integer, its size lies beyond all others."""
        scores = sizes.view(torch.int32)[self._rows][:, None] * self._orders
        return self._rows.gather(1, scores.argmax(2)).flatten()

    def stand_for_all(self, rows: Tensor, sizes: Tensor) -> bool:
        """Whether `rows`, which were chosen by other sizes, still span those of each stratum."""
        every, sampled = sizes[self._rows], sizes[rows].view(len(self._rows), -1)
        spanned = (every.amin(1) * _UNLIKE >= sampled.amin(1)) & (every.amax(1) <= sampled.amax(1) * _UNLIKE)
        return bool(spanned.all())


def _filled(values: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.tensor` would copy from RAM, which waits and which no graph can record."""
    tensor = torch.empty(len(values), dtype=dtype, device=device)
    for element, value in zip(tensor, values, strict=True):
        element.fill_(value)
    return tensor
