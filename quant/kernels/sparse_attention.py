"""Launchers of sparse attention (cuda/attention_sparse.cuh): the pooling, the choice of tiles, the kernel."""

from __future__ import annotations

import functools
import struct
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..sparsity import BLOCK, EXTRA_BLOCKS, Sparsity, blocks_of
from ..swizzle import round_up
from .attention import AttentionKernels, KernelCodes, Tiling, tiling_for
from .card import Card
from .compiler import Source
from .launcher import Kernel, current_stream, load_all
from .readers import element_type

if TYPE_CHECKING:
    from ..attention.codes import Problem

_POOL = struct.Struct("10Q6If4x")
_SELECT = struct.Struct("8Q7IfI4x")
_THREADS = 128

#: By the name of the dense kernel whose arithmetic each has.
TILINGS = {
    "mma": Tiling("sparse mma", "attention_sparse_sm80", BLOCK, BLOCK, 64, 1),
    "wgmma": Tiling("sparse wgmma", "attention_sm90", BLOCK, BLOCK, 128, 3),
}


def sources(head: int, dtype: torch.dtype, dense: Tiling) -> tuple[Source, ...]:
    """Those that the dense kernel's passes leave to do."""
    of_probes = TILINGS["mma"]._replace(threads=_THREADS).macros(head, dtype)
    return (
        Source.of("attention_pool", _POOL, HEAD=head, IN=element_type(dtype), THREADS=_THREADS),
        Source.of("attention_select", _SELECT, EXTRA_BLOCKS=EXTRA_BLOCKS, **of_probes),
        TILINGS[dense.name].source(head, dtype),
    )


def start(kernels: AttentionKernels, problem: Problem) -> KernelCodes:
    """A dense call loads none of the sparse kernels."""
    if problem.sparsity is None:
        return KernelCodes(kernels, problem)
    return SparseCodes(kernels, problem, problem.sparsity)


@functools.cache
def load(head: int, dtype: torch.dtype, card: Card) -> list[Kernel]:
    """Raises `Unsupported`."""
    return load_all(sources(head, dtype, tiling_for(head, dtype, card)), card)


class SparseCodes(KernelCodes):
    def __init__(self, kernels: AttentionKernels, problem: Problem, asked: Sparsity) -> None:
        loaded = load(problem.sampled_queries.shape[3], problem.sampled_queries.dtype, kernels.card)
        self._pool, self._select, self._sparse = (each.launch for each in loaded)
        self._asked, self._blocks = asked, blocks_of(problem.tokens)
        self._slots = round_up(self._blocks, BLOCK)
        super().__init__(kernels, problem, self._blocks * BLOCK + self._slots)

    def attend(self) -> Tensor:
        chosen = self._choose()
        return self._launch(self._sparse, TILINGS[self._kernels.name], chosen.data_ptr())

    def _choose(self) -> Tensor:
        """A row of bits for each block of queries. The means are gone before the result needs its room."""
        asked, head, heads, stream = self._asked, self._head, self._heads, current_stream(self._index)
        queries, keys = (self._items * each * self._slots for each in (heads, self._key_heads))
        words, group = 2 * blocks_of(self._padded[1] // BLOCK), heads // self._key_heads
        chosen = self._memory.new_empty(self._items * heads * self._blocks * words, dtype=torch.int32)
        _scratch, (probes, *of_means) = self._allocate(
            queries * head, 4 * queries, 4 * queries * head, 4 * keys * head
        )
        (query_codes, key_codes), (query_scales, key_notes) = self._codes, self._notes

        inputs = query_codes, query_scales, key_codes, self._values.data_ptr(), key_notes, self._survey
        sizes = self._tokens, *self._padded, self._key_heads, group, self._items * heads
        params = _POOL.pack(*inputs, probes, *of_means, *sizes, self._to_logits)
        self._pool((queries + keys) * head // (8 * _THREADS), _THREADS, 0, stream, params)

        kept, dense = 0 if asked.kept is None else asked.kept.data_ptr(), asked.dense_blocks
        shape = self._blocks, self._padded[1], heads, group
        always = asked.exact_blocks, dense.start, len(dense)
        for part in self._launches(queries // BLOCK, TILINGS["mma"]):
            places = probes, key_codes, *of_means, key_notes, chosen.data_ptr(), kept
            params = _SELECT.pack(*places, *shape, *always, asked.tau, part.start)
            self._select(len(part), _THREADS, 0, stream, params)
        return chosen
