"""Measures each result in int8, in one try at a step: for a verdict at once, or for the watch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from ....quant.attention import Int8Attention, Operands
from ....runtime.attention_check import WATCH_SLACK, Error, compare, errors_of, norms_of
from ....runtime.attention_sample import FIRST_CHECK, WATCH, Strata, sizes_of
from .verdicts import Attempt, Slot, Verdict
from .watch import Watch

_CPU = torch.device("cpu")


class Pieces(Protocol):
    """One item's self-attention, which is too long for whole q, k and v."""

    def in_int8(self, plan: Int8Attention, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and `exact` of the rows from the same pass."""

    def exact(self, rows: Tensor) -> Tensor:
        """[rows, heads, head]"""


def problem_with(error: Error, forced: bool, has_passed: bool) -> str | None:
    if not error.is_finite:
        return "its result in int8 was not finite"
    if not forced and not error.is_small(WATCH_SLACK if has_passed else 1):
        return "its error in int8 was too large"
    return None


class Checks:
    """A call's sample and limits depend only on whether it has passed before in this run.

    So it gets the same verdict whether its step waits in each layer, is watched, or is done again for the
    sake of another item in its batch.
    """

    def __init__(
        self,
        attempt: Attempt,
        watch: Watch,
        forced: bool,
        lasting: Callable[[], AbstractContextManager[object]],
    ) -> None:
        """What is allocated under `lasting` may outlive a block."""
        self.attempt, self._watch, self._forced, self._lasting = attempt, watch, forced, lasting
        self._strata: dict[tuple[int, ...], Strata] = {}
        self._unwritten = len(watch.places)

    def close(self) -> None:
        self._watch = Watch()
        self._strata.clear()

    def are_watched(self, slots: Sequence[Slot]) -> bool:
        return all(slot in self._watch.places for slot in slots)

    def judge(self, slots: Sequence[Slot], operands: Operands, result: Tensor) -> list[Verdict]:
        """An item that is watched keeps its verdict for now. For any other, this waits for the GPU."""
        verdicts = []
        for item, slot in enumerate(slots):
            verdict, place = self.attempt.verdict(slot), self._watch.places.get(slot)
            strata = self._on_device(slot[1].site.edges(WATCH if verdict else FIRST_CHECK), result.device)
            norms = compare(operands.of_items(slice(item, item + 1)), result[item], strata, place)
            self._unwritten -= place is not None
            if place is not None and not self._unwritten:
                self._watch.send()
            verdicts.append(verdict if verdict and place is not None else self._record(slot, norms))
        return verdicts

    def judge_pieces(self, slot: Slot, plan: Int8Attention, pieces: Pieces) -> tuple[Verdict, Tensor]:
        """It always waits: beside so long a layer a wait costs next to nothing, and a repeated step much.

        The keys are gone before the result is there, so the rows are those that the last step's result
        chose. Where they miss a row unlike them, k and v are projected once more for a fresh sample.
        """
        site, verdict = slot[1].site, self.attempt.verdict(slot)
        strata = Strata(site.edges(WATCH if verdict else FIRST_CHECK), _CPU)
        if verdict and verdict.next_rows:
            rows = torch.tensor(verdict.next_rows, device=_CPU)
        else:
            rows = strata.choose(torch.linspace(1, 2, site.form.queries, dtype=torch.float32, device=_CPU))
        result, exact = pieces.in_int8(plan, rows)
        sizes = sizes_of(result[0]).cpu()
        if not strata.stand_for_all(rows, sizes):
            rows = strata.choose(sizes)
            exact = pieces.exact(rows)
        next_rows = tuple(Strata(site.edges(WATCH), _CPU).choose(sizes).tolist())
        return self._record(slot, norms_of(result[0, rows], exact), next_rows), result

    def _on_device(self, edges: tuple[int, ...], device: torch.device) -> Strata:
        """Made anew in each try, so that a graph holds all that it reads."""
        if edges not in self._strata:
            with self._lasting():
                self._strata[edges] = Strata(edges, device)
        return self._strata[edges]

    def _record(self, slot: Slot, norms: Tensor, next_rows: tuple[int, ...] = ()) -> Verdict:
        (error,) = errors_of(norms[None].cpu())
        problem = problem_with(error, self._forced, has_passed=bool(self.attempt.verdict(slot)))
        return self.attempt.record(slot, Verdict(problem, error, next_rows))
