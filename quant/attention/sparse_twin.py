"""What makes int8 attention sparse, in plain torch: one head's pooled blocks, and the choice among them.

Rows are as twin.py keeps them. A query is its codes and its scale, and a key has its bias between the two.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..sparsity import BLOCK, EXTRA_BLOCKS, Sparsity, blocks_of
from .rounding import logits_of, quantized, rotated


class SparseHead(NamedTuple):
    #: Padded to whole blocks, and followed by one pooled key and value for each block.
    keys: Tensor
    values: Tensor
    #: [blocks of queries, blocks of keys]: whether the pair is exact.
    chosen: Tensor

    def hidden(self, queries: slice) -> Tensor:
        """[queries, keys]. A query reads either a block's own keys or its pooled one."""
        chosen = self.chosen.repeat_interleave(BLOCK, 0)[queries]
        return torch.cat((~chosen.repeat_interleave(BLOCK, 1), chosen), dim=1)


def sparse_head(queries: Tensor, keys: Tensor, values: Tensor, centre: Tensor, asked: Sparsity) -> SparseHead:
    """`centre` is what the queries were centred by, on the scale of their codes."""
    mean_queries = _means(queries[:, :-1] * queries[:, -1:])
    mean_keys = _means(keys[:, :-2] * keys[:, -1:])
    codes, scales = quantized(mean_keys)
    pooled = torch.cat((codes, _means(keys[:, -2:-1]) + math.log2(BLOCK), scales), dim=1)
    padding = keys.new_zeros((-len(keys) % BLOCK, keys.shape[1]))
    padding[:, -2] = -math.inf
    keys = torch.cat((keys, padding))

    # Sol's limit takes the channels as the model has them. The last block may be short, and is left out.
    probes, others = rotated(mean_queries) + centre, rotated(mean_keys[: max(len(pooled) - 1, 1)])
    variance, mean = torch.var_mean(others, dim=0, correction=0)
    limits = probes @ mean + asked.tau * (probes.square() @ variance).sqrt()
    logits = logits_of(torch.cat(quantized(mean_queries), dim=1), keys).unflatten(1, (-1, BLOCK))
    chosen = (logits.mean(2) > limits[:, None]) | _always_exact(len(pooled), asked, keys.device)
    # One strong key does little for the mean of its block.
    strongest = logits.amax(2).masked_fill(chosen, -math.inf).topk(min(EXTRA_BLOCKS, len(pooled)))
    return SparseHead(
        torch.cat((keys, pooled)),
        torch.cat((functional.pad(values, (0, 0, 0, len(padding))), _means(values).round())),
        chosen.scatter(1, strongest.indices, True),
    )


def _means(rows: Tensor) -> Tensor:
    starts = torch.arange(0, len(rows), BLOCK, device=rows.device)
    sums = functional.pad(rows, (0, 0, 0, -len(rows) % BLOCK)).view(blocks_of(len(rows)), BLOCK, -1).sum(1)
    return sums / (len(rows) - starts).clamp(max=BLOCK)[:, None]


def _always_exact(blocks: int, asked: Sparsity, device: torch.device) -> Tensor:
    keys = torch.arange(blocks, device=device)
    queries, dense = keys[:, None], asked.dense_blocks
    for_all = (keys < asked.exact_blocks) | (keys == blocks - 1)
    return for_all | ((keys - queries).abs() <= 1) | ((queries >= dense.start) & (queries < dense.stop))
