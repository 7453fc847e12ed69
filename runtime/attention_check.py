"""Holds the result of an 8-bit attention against exact attention, on a sample of its rows."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..quant.attention import Operands
from .attention_sample import Strata, sizes_of

#: With fewer queries or keys than this, quantizing them costs what the 8-bit kernel gains.
FEWEST_TOKENS = 1024
#: The most error that passes a first check. docs/attention.md has the measurements.
LAYER_LIMIT, HEAD_LIMIT, ROW_LIMIT = 0.03, 0.06, 0.1
#: The watch allows this much more, so that a layer near a limit does not cost a step whenever it wavers.
WATCH_SLACK = 1.5

# A head that rests on a sink gives next to nothing. Its error counts against this share of the usual head.
_QUIET_HEAD = 0.25
# A row that should be zero and is not has this error, and so is not taken for one that is not finite.
_LARGEST_ERROR = 100
# cuDNN would first build a kernel for the sample's shape.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Error(NamedTuple):
    """In the L2 norm, with each row against its own size. Infinite where a value is not finite."""

    layer: float
    #: Of the worst head, and of the worst row.
    head: float
    row: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(sum(self))

    def is_small(self, slack: float = 1) -> bool:
        limits = LAYER_LIMIT, HEAD_LIMIT, ROW_LIMIT
        return all(error <= slack * limit for error, limit in zip(self, limits, strict=True))


def compare(operands: Operands, result: Tensor, strata: Strata, out: Tensor | None = None) -> Tensor:
    """The `norms_of` one item's `result`, [queries, heads * head], on a sample. Nothing waits for the GPU.

    Items go one by one, since a library may choose its kernel by the size of the batch.
    """
    rows = strata.choose(sizes_of(result))
    return norms_of(result[rows], _exact_rows(operands, rows), out)


def norms_of(result: Tensor, exact: Tensor, out: Tensor | None = None) -> Tensor:
    """f32 [2, rows, heads]: of the difference, and of `exact`, which is [rows, heads, head]."""
    out = exact.new_empty((2, *exact.shape[:2]), dtype=torch.float32) if out is None else out
    for values, place in zip((result.view_as(exact) - exact, exact), out, strict=True):
        torch.linalg.vector_norm(values, dim=2, dtype=torch.float32, out=place)
    return out


def errors_of(norms: Tensor) -> list[Error]:
    """From a stack of `norms_of`. It waits for the GPU, once."""
    return errors_in(table_of(norms))


def errors_in(table: Tensor) -> list[Error]:
    errors = (Error(*map(math.sqrt, each)) for each in table.tolist())
    return [error if error.is_finite else Error(math.inf, math.inf, math.inf) for error in errors]


def table_of(norms: Tensor) -> Tensor:
    """The square of each `Error`, from a stack of `norms_of`.

    The sums are in f64, so that neither the device nor the height of the stack can sway a verdict.
    """
    squares = norms.double().square()
    differences, sizes = squares.sum(3, keepdim=True).unbind(1)
    sizes = torch.maximum(sizes, differences / _LARGEST_ERROR**2).clamp(min=torch.finfo(torch.float64).tiny)
    # Each head's part in the error of a row of size one, and in the row itself.
    head_errors, shares = (squares / sizes[:, None]).mean(2).unbind(1)
    heads = head_errors / shares.clamp(min=_QUIET_HEAD**2 / norms.shape[3])
    return torch.stack((head_errors.sum(1), heads.amax(1), (differences / sizes).amax((1, 2))), dim=1)


class ExactInPieces:
    """Exact attention for some queries of one item, without a mask, whose k and v are never whole."""

    def __init__(self, queries: Tensor) -> None:
        """`queries` is [rows, heads, head]."""
        self._queries = queries.transpose(0, 1)[None]
        # The result over the keys so far, and the logarithm of their weight.
        self._exact = torch.zeros_like(self._queries, dtype=torch.float32)
        self._weight = self._exact.new_full((*self._exact.shape[:3], 1), -math.inf)

    def add(self, keys: Tensor, values: Tensor) -> None:
        """Each is [tokens, heads, head]."""
        q, k, v = self._queries, keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
        # Torch's public function keeps the weight to itself. Of its CUDA kernels, Windows has only this one.
        if q.is_cuda:
            part, weight, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, True)
        else:
            part, weight = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
        weight = weight[:, :, : q.shape[2], None]  # it may be padded
        total = torch.logaddexp(self._weight, weight)
        self._exact = self._exact * (self._weight - total).exp() + part * (weight - total).exp()
        self._weight = total

    @property
    def rows(self) -> Tensor:
        """[rows, heads, head]"""
        return self._exact[0].transpose(0, 1)


def _exact_rows(operands: Operands, rows: Tensor) -> Tensor:
    """[rows, heads, head] of one item. Heads that share k and v go as more rows, so neither is copied."""
    q, k, v, mask, scale, _ = operands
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
