"""The kernels that a card will ask for in mid-step, beside those of its passes."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ..fusion import Form
from ..kernels import attention, project, sparse_attention
from ..kernels.card import AMPERE, Card
from ..kernels.compiler import Source
from ..kernels.errors import Unsupported
from ..kernels.passes import RopeKind

_USUAL_HEAD = 128


def sources_of_loras(forms: Iterable[Form], dtype: torch.dtype, card: Card) -> list[Source]:
    if card.generation < AMPERE or dtype.itemsize != 2:
        return []
    of_codes = (source for form in forms for source in project.sources_for_codes(dtype, form))
    return list(dict.fromkeys((*of_codes, project.source(dtype))))


def sources_of_usual_attention(dtype: torch.dtype, card: Card, is_sparse: bool) -> list[Source]:
    """A guess from before a model is built. Most have heads of this size, and the kernel is a slow one."""
    try:
        tiling = attention.tiling_for(_USUAL_HEAD, dtype, card)
    except Unsupported:
        return []
    sparse = sparse_attention.sources(_USUAL_HEAD, dtype, tiling) if is_sparse else ()
    return [*attention.sources(_USUAL_HEAD, dtype, tiling), *sparse]


def sources_of_int8_attention(q: RopeKind, k: RopeKind, card: Card) -> list[Source]:
    """A run's first step turns q and k, and then quantizes them. Later steps do both in one pass."""
    sources = list(attention.sources(q.head, q.dtype, attention.tiling_for(q.head, q.dtype, card)))
    plain = tuple(RopeKind(each.dtype, each.columns, each.head, 0) for each in (q, k))
    for queries, keys in (plain, (q, k)):
        sources.append(attention.RowsKind(queries, False, q.columns // k.columns).source())
        sources.append(attention.RowsKind(keys, True, 1).source())
    return sources
