"""The kernels that a card will ask for in mid-step, from the passes that were noted on a CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from ..fusion import Form
from ..kernels import attention, project
from ..kernels.card import AMPERE, Card
from ..kernels.compiler import Source
from ..kernels.errors import Unsupported
from ..kernels.passes import PrepareKind, RopeKind
from .passes import Noted

#: The kinds of rope of q and of k, or of one that is turned alone.
Turn = tuple[RopeKind, ...]
_USUAL_HEAD = 128


def sources_of(noted: Iterable[Noted], card: Card, int8_attention: bool) -> list[Source]:
    """In the order of their first use. What has no kernel is left out."""
    makers: list[Callable[[], Iterable[Source]]] = []
    later: list[Callable[[], Iterable[Source]]] = []
    for note in dict.fromkeys(noted):
        if isinstance(note, PrepareKind):
            makers.append(partial(_own, [note]))
            continue
        # The sample's table says nothing of the type that the model makes its own in.
        other = tuple(kind._replace(table_dtype=kind.dtype) if kind.pairs else kind for kind in note)
        makers.append(partial(_own, note))
        later.append(partial(_own, other))
        if int8_attention:
            makers.append(partial(_through_the_host, note, card))
            later += [partial(_direct, note, card), partial(_direct, other, card)]
    sources: list[Source] = []
    for make in (*makers, *later):
        with contextlib.suppress(Unsupported):
            sources += make()
    return list(dict.fromkeys(sources))


def sources_of_loras(forms: Iterable[Form], dtype: torch.dtype, card: Card) -> list[Source]:
    if card.generation < AMPERE or dtype.itemsize != 2:
        return []
    of_codes = (source for form in forms for source in project.sources_for_codes(dtype, form))
    return list(dict.fromkeys((*of_codes, project.source(dtype))))


def sources_of_usual_attention(dtype: torch.dtype, card: Card) -> list[Source]:
    """A guess from before a model is built. Most have heads of this size, and the kernel is a slow one."""
    try:
        return list(attention.sources(_USUAL_HEAD, dtype, attention.tiling_for(_USUAL_HEAD, dtype, card)))
    except Unsupported:
        return []


def _own(kinds: Iterable[PrepareKind | RopeKind]) -> Iterator[Source]:
    return (kind.source() for kind in kinds)


def _through_the_host(turn: Turn, card: Card) -> Iterator[Source]:
    """A run's first step turns q and k, and then quantizes them."""
    head, dtype = turn[0].head, turn[0].dtype
    yield from attention.sources(head, dtype, attention.tiling_for(head, dtype, card))
    yield from _direct(tuple(RopeKind(dtype, kind.columns, head, 0) for kind in turn), card)


def _direct(turn: Turn, card: Card) -> Iterator[Source]:
    """Later steps do both in one pass."""
    q, k = turn[0], turn[-1]
    attention.tiling_for(q.head, q.dtype, card)  # It refuses what int8 attention would.
    yield attention.RowsKind(q, False, q.columns // k.columns).source()
    yield attention.RowsKind(k, True, 1).source()
