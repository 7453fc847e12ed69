"""What a sparse call of attention is asked. Its method is Sol's (arXiv 2607.24027)."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

#: Queries and keys are chosen in blocks of so many tokens.
BLOCK = 64
TAU = 1.3
#: Of the blocks that Sol leaves out, so many are exact all the same: those that hold the strongest keys.
EXTRA_BLOCKS = 4


class Sparsity(NamedTuple):
    #: A block of keys is exact for a block of queries if their mean score stands this many deviations out.
    tau: float = TAU
    #: So many of the first keys are exact for every query.
    exact_keys: int = 0
    #: The queries that read every key.
    dense_queries: range = range(0)
    #: int64 [items]. The call adds to it the pairs of blocks that it has computed exactly, in all heads.
    kept: Tensor | None = None

    @property
    def exact_blocks(self) -> int:
        return blocks_of(self.exact_keys)

    @property
    def dense_blocks(self) -> range:
        queries = self.dense_queries
        return range(queries.start // BLOCK, blocks_of(queries.stop)) if queries else range(0)

    def of_items(self, items: slice) -> Sparsity:
        return self if self.kept is None else self._replace(kept=self.kept[items])


def blocks_of(tokens: int) -> int:
    return -(-tokens // BLOCK)
