"""Remembers, for the length of one sampling run, which calls of attention have passed their check.

A verdict belongs to one item of one conditioning. So it is the same whether or not the host joins
conditionings in a batch, and nothing of it outlives the run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....quant.attention import CallForm
from ....runtime.attention_check import Error
from ....runtime.attention_sample import Density, edges_of


class Site(NamedTuple):
    """One kind of call that a layer makes."""

    layer: str
    form: CallForm
    #: The queries at which the kind of token changes.
    borders: tuple[int, ...]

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


@dataclass
class Conditioning:
    verdicts: dict[Key, Verdict] = field(default_factory=dict)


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


def summary(batch: Sequence[Conditioning]) -> tuple[str, bool]:
    """All the verdicts as text, and whether a step that calls the same layers again can be watched."""
    settled = all(
        each.verdicts and not any(v.next_rows and not v.problem for v in each.verdicts.values())
        for each in batch
    )
    return repr([[(key, not v.problem) for key, v in each.verdicts.items()] for each in batch]), settled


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

    def commit(self) -> None:
        for (place, key), verdict in self._found.items():
            self._batch[place].verdicts[key] = verdict
