"""Int8 attention in plain torch: what a CPU runs, and the kernels' reference."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from ..fusion import Heads
from ..ops.pass_twins import norm_and_rope
from ..sparsity import BLOCK
from .codes import Problem
from .rounding import SMALLEST, logits_of, quantized, rotated
from .sparse_twin import sparse_head

_SCORES_AT_ONCE = 1 << 23


class TwinCodes:
    """Codes are kept as floats. Their sums stay below 2^24, so f32 adds them exactly."""

    def __init__(self, problem: Problem, tile_keys: int) -> None:
        q, k = problem.sampled_queries, problem.sampled_keys
        (items, _, heads, head), key_heads = q.shape, k.shape[2]
        self._problem, self._tile_keys, self._dtype = problem, tile_keys, q.dtype
        self._group = heads // key_heads
        by_key_head = q.unflatten(2, (key_heads, -1)).transpose(2, 3).flatten(1, 2)
        self._query_centre, query_share = _spread(by_key_head)
        self._key_centre, key_share = _spread(k)
        # The error of q . k grows with both lengths, and this makes their product as small as it can be.
        self._factor = ((key_share / query_share).log2() / 4).round().exp2()
        self._queries = q.new_empty((items, problem.tokens, heads, head + 1), dtype=torch.float32)
        self._keys = q.new_empty((items, problem.keys, key_heads, head + 2), dtype=torch.float32)

    def add_queries(self, part: Heads, first_token: int) -> None:
        centre, factor = (
            each.repeat_interleave(self._group, 2) for each in (self._query_centre, self._factor)
        )
        codes, scales = quantized(rotated((_turned(part) - centre) * factor))
        rows = slice(first_token, first_token + codes.shape[1])
        self._queries[:, rows] = torch.cat((codes, scales * self._problem.to_logits), dim=3)

    def add_keys(self, part: Heads, first_token: int) -> None:
        # A softmax ignores the keys' centre. The queries' centre adds the same to a key in every row.
        keys = _turned(part) - self._key_centre
        bias = (keys * self._query_centre).sum(3, keepdim=True) * self._problem.to_logits
        rows = slice(first_token, first_token + keys.shape[1])
        if self._problem.bias is not None:
            bias += self._problem.bias[:, rows, None, None] * math.log2(math.e)
        codes, scales = quantized(rotated(keys / self._factor))
        self._keys[:, rows] = torch.cat((codes, bias, scales), dim=3)

    def add_values(self, values: Tensor) -> None:
        values = values.float()
        lowest, highest = values.aminmax(dim=1, keepdim=True)
        self._step = torch.maximum(highest / 254 - lowest / 254, lowest.abs() / 4096).clamp(min=SMALLEST)
        self._zero = (lowest / self._step).round()
        self._values = (values / self._step).round() - self._zero

    def attend(self) -> Tensor:
        items, tokens, heads, columns = self._queries.shape
        out = self._queries.new_empty((items, tokens, heads, columns - 1))
        for item in range(items):
            for head in range(heads):
                own = item, slice(None), head // self._group
                out[item, :, head] = (self._of_head(item, head) + self._zero[own]) * self._step[own]
        limit = torch.finfo(self._dtype).max
        return out.clamp(-limit, limit).to(self._dtype).flatten(2)

    def _of_head(self, item: int, head: int) -> Tensor:
        own, asked = (item, slice(None), head // self._group), self._problem.sparsity
        queries, keys, values, sparse = self._queries[item, :, head], self._keys[own], self._values[own], None
        if asked:
            centre = (self._query_centre * self._factor)[own] * self._problem.to_logits
            keys, values, chosen = sparse = sparse_head(queries, keys, values, centre, asked)
            if asked.kept is not None:
                asked.kept[item] += chosen.sum()
        step, parts = max(_SCORES_AT_ONCE // len(keys), 1), []
        for first in range(0, len(queries), step):
            rows = slice(first, min(first + step, len(queries)))
            logits = logits_of(queries[rows], keys)
            if sparse:
                logits.masked_fill_(sparse.hidden(rows), -math.inf)
            parts.append(self._mean_codes(logits, values, BLOCK if sparse else self._tile_keys))
        return torch.cat(parts)

    @staticmethod
    def _mean_codes(logits: Tensor, values: Tensor, tile_keys: int) -> Tensor:
        padded = functional.pad(logits, (0, -len(values) % tile_keys), value=-math.inf)
        tiles = padded.unflatten(1, (-1, tile_keys))
        peaks = tiles.amax(2, keepdim=True)
        bytes_ = ((tiles - peaks).exp2() * 255).round().nan_to_num()  # a tile may be masked throughout
        weighted = (bytes_ * (peaks - peaks.amax(1, keepdim=True)).exp2()).flatten(1)[:, : len(values)]
        # The codes are summed from their middle, or a long sum would lose its last bits.
        return weighted @ (values - 128) / weighted.sum(1, keepdim=True) + 128


def _turned(part: Heads) -> Tensor:
    values, norm, rope = part
    if norm is not None:
        values.copy_(norm_and_rope(values.flatten(2), norm, values.shape[3], rope).view(values.shape))
    return values.float()


def _spread(sample: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's centre, and its variance over the head's. The floor is for what the sample missed."""
    variance, centre = torch.var_mean(sample.float(), dim=1, correction=0, keepdim=True)
    share = variance / variance.mean(3, keepdim=True).clamp(min=SMALLEST) + 1 / 64
    return centre.to(sample.dtype).float(), share
