"""Measures each result in int8, dense or sparse, in one try at a step: at once, or for the watch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from ....quant.attention import Int8Attention, Operands, Sparsity
from ....runtime.attention_check import WATCH_SLACK, Error, compare, errors_of, norms_of
from ....runtime.attention_sample import FIRST_CHECK, WATCH, Strata, sizes_of
from .verdicts import Attempt, Site, Slot, Verdict
from .watch import Watch

_CPU = torch.device("cpu")


class Pieces(Protocol):
    """One item's self-attention, which is too long for whole q, k and v."""

    def in_int8(self, plan: Int8Attention, sparsity: Sparsity | None, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The result, and `exact` of the rows from the same pass."""

    def exact(self, rows: Tensor) -> Tensor:
        """[rows, heads, head]"""


def problem_with(site: Site, error: Error, forced: bool, has_passed: bool) -> str | None:
    """A sparse call errs on purpose."""
    if not error.is_finite:
        return "its sparse result was not finite" if site.sparsity else "its result in int8 was not finite"
    if not forced and not site.sparsity and not error.is_small(WATCH_SLACK if has_passed else 1):
        return "its error in int8 was too large"
    return None


def counting(site: Site, items: int, device: torch.device) -> Sparsity | None:
    """The site's sparsity, with a counter for one call."""
    if site.sparsity is None:
        return None
    return site.sparsity._replace(kept=torch.zeros(items, dtype=torch.int64, device=device))


def _edges(site: Site, verdict: Verdict | None) -> tuple[int, ...]:
    """No limit hangs on a sparse call's error, so the small sample does from the start."""
    return site.edges(WATCH if verdict or site.sparsity else FIRST_CHECK)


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
            strata = self._on_device(_edges(slot[1].site, verdict), result.device)
            own = operands.of_items(slice(item, item + 1))
            norms, kept = (
                compare(own, result[item], strata, place),
                own.sparsity.kept if own.sparsity else None,
            )
            if place is not None and kept is not None:
                self._watch.counts[slot].copy_(kept[0])
            self._unwritten -= place is not None
            if place is not None and not self._unwritten:
                self._watch.send()
            verdicts.append(verdict if verdict and place is not None else self._record(slot, norms, kept))
        return verdicts

    def judge_pieces(
        self, slot: Slot, plan: Int8Attention, sparsity: Sparsity | None, pieces: Pieces
    ) -> tuple[Verdict, Tensor]:
        """It always waits: beside so long a layer a wait costs next to nothing, and a repeated step much.

        The keys are gone before the result is there, so the rows are those that the last step's result
        chose. Where they miss a row unlike them, k and v are projected once more for a fresh sample. A
        sparse call is spared that, unless a row is not finite: no other row could send it back.
        """
        site, verdict = slot[1].site, self.attempt.verdict(slot)
        strata = Strata(_edges(site, verdict), _CPU)
        if verdict and verdict.next_rows:
            rows = torch.tensor(verdict.next_rows, device=_CPU)
        else:
            rows = strata.choose(torch.linspace(1, 2, site.form.queries, dtype=torch.float32, device=_CPU))
        result, exact = pieces.in_int8(plan, sparsity, rows)
        # The card stands idle from the wait on, so what does not need the result comes before it.
        next_strata = Strata(site.edges(WATCH), _CPU)
        sizes = sizes_of(result[0]).cpu()
        if not (sizes.isfinite().all() if sparsity else strata.stand_for_all(rows, sizes)):
            rows = strata.choose(sizes)
            exact = pieces.exact(rows)
        next_rows = tuple(next_strata.choose(sizes).tolist())
        norms, kept = norms_of(result[0, rows], exact), sparsity.kept if sparsity else None
        return self._record(slot, norms, kept, next_rows), result

    def _on_device(self, edges: tuple[int, ...], device: torch.device) -> Strata:
        """Made anew in each try, so that a graph holds all that it reads."""
        if edges not in self._strata:
            with self._lasting():
                self._strata[edges] = Strata(edges, device)
        return self._strata[edges]

    def _record(
        self, slot: Slot, norms: Tensor, kept: Tensor | None, next_rows: tuple[int, ...] = ()
    ) -> Verdict:
        site, (error,) = slot[1].site, errors_of(norms[None].cpu())
        problem = problem_with(site, error, self._forced, has_passed=bool(self.attempt.verdict(slot)))
        density = None if kept is None or problem else site.density(int(kept))
        return self.attempt.record(slot, Verdict(problem, error, next_rows, density))
