"""Remembers, for the length of one sampling run, which calls of attention have passed their check.

A verdict belongs to one item of one conditioning. So it is the same whether or not the host joins
conditionings in a batch, and nothing of it outlives the run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....runtime.attention_check import Error

#: A run of this many steps is checked again at the middle of its schedule.
LONG_RUN = 6


class Verdict(NamedTuple):
    #: Why the call stays exact for the rest of the run, if it does.
    problem: str | None
    error: Error | None
    in_second_half: bool = False


@dataclass
class Conditioning:
    steps: int = 0
    #: The step at which to look whether the middle of the schedule has come.
    next_look: int | None = None
    in_second_half: bool = False
    verdicts: dict[Hashable, Verdict] = field(default_factory=dict)

    def begin_step(self, options: Mapping[str, Any]) -> None:
        """Reading the sigma waits for the GPU. A sampler that calls the model once a step needs one look."""
        schedule, sigma = options.get("sample_sigmas"), options.get("sigmas")
        if schedule is not None and sigma is not None and len(schedule) > LONG_RUN:
            middle = (len(schedule) - 1) // 2
            if not self.steps:
                self.next_look = middle
            elif self.steps == self.next_look and any(not v.problem for v in self.verdicts.values()):
                above = 1.0001 * max(sigma.flatten().tolist())
                steps_left = middle - sum(each > above for each in schedule.tolist())
                self.next_look, self.in_second_half = self.steps + steps_left, steps_left <= 0
        self.steps += 1

    def holds(self, verdict: Verdict) -> bool:
        return bool(verdict.problem) or verdict.in_second_half == self.in_second_half


class Run:
    def __init__(self) -> None:
        self._conditionings: dict[Hashable, Conditioning] = {}

    def begin_step(self, shape: Sequence[int], options: Mapping[str, Any]) -> list[Conditioning]:
        """The conditionings in this batch, in its order."""
        names: list[Any] = list(
            zip(options.get("cond_or_uncond", ()), options.get("uuids", ()), strict=False)
        )
        if not names or shape[0] % len(names):  # another pack has made the batch
            names = [tuple(names)]
        size = shape[0] // len(names), *shape[1:]
        keys = [(name, names[:place].count(name), size) for place, name in enumerate(names)]
        batch = [self._conditionings.setdefault(key, Conditioning()) for key in keys]
        for conditioning in batch:
            conditioning.begin_step(options)
        return batch


def summary(batch: Sequence[Conditioning]) -> tuple[str, bool]:
    """All the verdicts as text, and whether a step that calls the same layers again needs no check."""
    settled = all(each.verdicts and all(map(each.holds, each.verdicts.values())) for each in batch)
    return repr([[(key, not v.problem) for key, v in each.verdicts.items()] for each in batch]), settled


#: A conditioning's place in the batch, and the key of a verdict in it.
Slot = tuple[int, Hashable]


class Attempt:
    """One try at a step. What it finds counts only once it has finished, so a repeat checks again."""

    def __init__(self, batch: Sequence[Conditioning], items: int) -> None:
        self._batch, self._items = batch, items
        self._served: Counter[Hashable] = Counter()
        self._found: dict[Slot, Verdict] = {}

    def slots(self, site: Hashable, items: int) -> list[Slot]:
        """For each item of a site's next call. A model may fold frames into its batch, or loop over it."""
        width = self._items if items % self._items else items
        each, first = width // len(self._batch), self._served[site]
        turns = (divmod(number, width) for number in range(first, first + items))
        return [(place // each, (site, turn, place % each)) for turn, place in turns]

    def advance(self, site: Hashable, items: int) -> None:
        self._served[site] += items

    def verdict(self, slot: Slot) -> Verdict | None:
        """None where a check is due."""
        conditioning = self._batch[slot[0]]
        verdict = self._found.get(slot) or conditioning.verdicts.get(slot[1])
        return verdict if verdict and conditioning.holds(verdict) else None

    def record(self, slot: Slot, problem: str | None, error: Error | None) -> Verdict:
        self._found[slot] = Verdict(problem, error, self._batch[slot[0]].in_second_half)
        return self._found[slot]

    @property
    def has_checked(self) -> bool:
        return bool(self._found)

    def commit(self) -> None:
        for (place, key), verdict in self._found.items():
            self._batch[place].verdicts[key] = verdict
