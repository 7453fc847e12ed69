"""Remembers, for the length of one sampling run, which calls of attention have passed their check.

A verdict belongs to one item of one conditioning. So it is the same whether or not the host joins
conditionings in a batch, and nothing of it outlives the run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....quant.attention import CallForm, Sparsity, pairs_of_blocks
from ....runtime.attention_check import Error
from ....runtime.attention_sample import Density, edges_of


class Site(NamedTuple):
    """One kind of call that a layer makes."""

    layer: str
    form: CallForm
    #: The queries at which the kind of token changes.
    borders: tuple[int, ...]
    #: A layer's sparse call is another site than its dense one, and so has verdicts of its own.
    sparsity: Sparsity | None = None
    #: It is made in sparse steps alone, in place of another.
    is_scheduled: bool = False

    @property
    def topic(self) -> tuple[str, Hashable]:
        """What its notes in the report go under."""
        return self.layer, (self.form, self.sparsity)

    def density(self, kept: float) -> float | None:
        return kept / pairs_of_blocks(self.form) if self.sparsity else None

    def edges(self, density: Density) -> tuple[int, ...]:
        return edges_of(self.form.queries, self.borders, density)


class Key(NamedTuple):
    site: Site
    #: Which of the site's calls in a step, and which of the conditioning's items in it.
    turn: int
    item: int


class Verdict(NamedTuple):
    #: Why the call stays exact for the rest of the run, if it does.
    problem: str | None
    error: Error | None = None
    #: For a call that is made in pieces, the sample of its next step.
    next_rows: tuple[int, ...] = ()
    #: For a sparse call, the share of the pairs of blocks that it computed.
    density: float | None = None


@dataclass
class Conditioning:
    verdicts: dict[Key, Verdict] = field(default_factory=dict)
    #: The kinds of step that it has finished: True for sparse.
    stepped: set[bool] = field(default_factory=set)

    def expected(self, is_sparse_step: bool) -> dict[Key, Verdict]:
        """Those of the calls that a step of this kind has made."""
        twofold = {(site.layer, site.form) for site, _, _ in self.verdicts if site.is_scheduled}
        return {
            key: verdict
            for key, verdict in self.verdicts.items()
            if key.site.is_scheduled == is_sparse_step or (key.site.layer, key.site.form) not in twofold
        }


class Run:
    def __init__(self) -> None:
        self._conditionings: dict[Hashable, Conditioning] = {}

    def batch(self, shape: Sequence[int], options: Mapping[str, Any]) -> list[Conditioning]:
        """The conditionings of this step, in their order."""
        names: list[Any] = list(
            zip(options.get("cond_or_uncond", ()), options.get("uuids", ()), strict=False)
        )
        if not names or shape[0] % len(names):  # another pack has made the batch
            names = [tuple(names)]
        size = shape[0] // len(names), *shape[1:]
        keys = [(name, names[:place].count(name), size) for place, name in enumerate(names)]
        return [self._conditionings.setdefault(key, Conditioning()) for key in keys]


def summary(batch: Sequence[Conditioning], is_sparse_step: bool) -> tuple[str, bool]:
    """The step's verdicts as text, and whether a step that calls the same layers again can be watched."""
    expected = [each.expected(is_sparse_step) for each in batch]
    settled = all(is_sparse_step in each.stepped for each in batch) and all(
        own and not any(v.next_rows and not v.problem for v in own.values()) for own in expected
    )
    outcomes = [[(key, not v.problem) for key, v in own.items()] for own in expected]
    return f"{is_sparse_step} {outcomes}", settled


#: A conditioning's place in the batch, and the key of a verdict in it.
Slot = tuple[int, Key]


class Attempt:
    """One try at a step. What it finds counts only once it has finished, so a repeat checks again."""

    def __init__(self, batch: Sequence[Conditioning], items: int) -> None:
        self._batch, self._items = batch, items
        self._served: Counter[Site] = Counter()
        self._found: dict[Slot, Verdict] = {}

    def slots(self, site: Site, items: int) -> list[Slot]:
        """For each item of a site's next call. A model may fold frames into its batch, or loop over it."""
        width = self._items if items % self._items else items
        each, first = width // len(self._batch), self._served[site]
        turns = (divmod(number, width) for number in range(first, first + items))
        return [(place // each, Key(site, turn, place % each)) for turn, place in turns]

    def advance(self, site: Site, items: int) -> None:
        self._served[site] += items

    def verdict(self, slot: Slot) -> Verdict | None:
        """None before its first check."""
        return self._found.get(slot) or self._batch[slot[0]].verdicts.get(slot[1])

    def record(self, slot: Slot, verdict: Verdict) -> Verdict:
        self._found[slot] = verdict
        return verdict

    @property
    def has_waited(self) -> bool:
        return bool(self._found)

    def commit(self, is_sparse_step: bool) -> None:
        for conditioning in self._batch:
            conditioning.stepped.add(is_sparse_step)
        for (place, key), verdict in self._found.items():
            self._batch[place].verdicts[key] = verdict
