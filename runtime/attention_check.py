"""Holds the result of an 8-bit attention against exact attention, on a sample of its rows."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

#: With fewer queries or keys than this, quantizing them costs what the 8-bit kernel gains.
FEWEST_TOKENS = 1024
#: The most error that passes, in a layer and in its worst head. docs/attention.md has the measurements.
LAYER_LIMIT, HEAD_LIMIT = 0.03, 0.06

_ROWS = 128
_KEYS_AT_ONCE = 1024
_LARGE_PRIME = 2654435761
# A head that rests on a sink gives next to nothing. Its error counts against this share of the usual head.
_QUIET_HEAD = 0.25
# cuDNN would first build a kernel for the sample's shape.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Operands(NamedTuple):
    q: Tensor  # [items, queries, heads, head]
    k: Tensor  # [items, keys, kv heads, head]
    v: Tensor
    #: As torch takes it: [items, heads, queries, keys], where any but the last may be 1.
    mask: Tensor | None = None
    scale: float | None = None

    def of_items(self, items: slice) -> Operands:
        mask = self.mask if self.mask is None or len(self.mask) == 1 else self.mask[items]
        return Operands(self.q[items], self.k[items], self.v[items], mask, self.scale)

    def of_heads(self, start: int, stop: int) -> Operands:
        """By the heads of k and v."""
        group = self.q.shape[2] // self.k.shape[2]
        own, shared = slice(start * group, stop * group), slice(start, stop)
        mask = self.mask if self.mask is None or self.mask.shape[1] == 1 else self.mask[:, own]
        return Operands(self.q[:, :, own], self.k[:, :, shared], self.v[:, :, shared], mask, self.scale)


class Error(NamedTuple):
    """Relative, in the L2 norm. Infinite where a value is not finite."""

    layer: float
    head: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.layer + self.head)

    @property
    def is_small(self) -> bool:
        return self.layer <= LAYER_LIMIT and self.head <= HEAD_LIMIT


def sampled_rows(queries: int, device: torch.device) -> Tensor:
    """One from each of equal runs of rows. Even steps could fall in with a picture's width."""
    rows = torch.arange(min(queries, _ROWS), device=device)
    if queries > _ROWS:
        rows = (rows * queries + rows * rows * _LARGE_PRIME % queries) // _ROWS
    return queries - 1 - rows  # so the last tile, which may be a partial one, is always in


def measure(operands: Operands, result: Tensor) -> list[Error]:
    """For each item of `result`, [items, queries, heads * head]. It waits for the GPU, once.

    Items go one by one, since a library may choose its kernel by the size of the batch.
    """
    rows = sampled_rows(result.shape[1], result.device)
    sums = []
    for item, own in enumerate(result):
        sums.append(_norms(own, rows, _exact_rows(operands.of_items(slice(item, item + 1)), rows)))
    return [error_of(*pair) for pair in torch.stack(sums).tolist()]


class CheckInPieces:
    """`measure` for one item without a mask, whose k and v come in runs of tokens and are never whole."""

    def __init__(self, rows: Tensor, queries: Tensor) -> None:
        """`queries` is [rows, heads, head], at the `sampled_rows`."""
        self._rows = rows
        self._queries = queries.transpose(0, 1).float() * queries.shape[2] ** -0.5
        # The exact result over the keys so far, and the logarithm of their weight.
        self._exact = torch.zeros_like(self._queries)
        self._weight = self._queries.new_full((*self._queries.shape[:2], 1), -math.inf)

    def add(self, keys: Tensor, values: Tensor) -> None:
        """Each is [tokens, heads, head]."""
        for k, v in zip(keys.split(_KEYS_AT_ONCE), values.split(_KEYS_AT_ONCE), strict=True):
            logits = self._queries @ k.permute(1, 2, 0).float()
            weight = torch.logaddexp(self._weight, logits.logsumexp(2, keepdim=True))
            self._exact *= (self._weight - weight).exp()
            self._exact += logits.sub_(weight).exp_() @ v.transpose(0, 1).float()
            self._weight = weight

    def measure(self, result: Tensor) -> Error:
        """`result` is [queries, heads * head]. It waits for the GPU."""
        return error_of(*_norms(result, self._rows, self._exact.transpose(0, 1)).tolist())


def _norms(result: Tensor, rows: Tensor, exact: Tensor) -> Tensor:
    """Of each head's difference, and of its exact result."""
    exact = exact.float()
    # The sum is there for a value that is not finite in any other row.
    difference = result[rows].view_as(exact) - exact + 0 * result.sum(dtype=torch.float32)
    return torch.linalg.vector_norm(torch.stack((difference, exact)), dim=(1, 3))


def error_of(differences: list[float], sizes: list[float]) -> Error:
    """From the norms of each head's difference and of its exact result."""
    difference, size = math.hypot(*differences), math.hypot(*sizes)
    if not math.isfinite(difference + size) or (difference and not size):
        return Error(math.inf, math.inf)
    if not difference:
        return Error(0.0, 0.0)
    floor = _QUIET_HEAD * size / math.sqrt(len(sizes))
    return Error(difference / size, max(a / max(b, floor) for a, b in zip(differences, sizes, strict=True)))


def _exact_rows(operands: Operands, rows: Tensor) -> Tensor:
    """[rows, heads, head] of one item. Heads that share k and v go as more rows, so neither is copied."""
    q, k, v, mask, scale = operands
    heads, shared = q.shape[2], k.shape[2]

    def folded(by_head: Tensor) -> Tensor:
        return by_head.reshape(1, shared, -1, by_head.shape[-1])

    if mask is not None:
        mask = mask if mask.shape[2] == 1 else mask[:, :, rows]
        mask = mask if mask.dtype is torch.bool else mask.to(q.dtype)
        if heads != shared and mask.shape[1:3] != (1, 1):
            mask = folded(mask.expand(1, heads, len(rows), -1))
    with sdpa_kernel(_WITHOUT_CUDNN):
        exact = torch.nn.functional.scaled_dot_product_attention(
            folded(q[:, rows].transpose(1, 2)), k.transpose(1, 2), v.transpose(1, 2), mask, scale=scale
        )
    return exact.reshape(heads, len(rows), -1).transpose(0, 1)
