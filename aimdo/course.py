"""Where a step has been, and which way its copies go on: along the usual route, or on a detour."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .policy.schedule import Schedule
from .prefetch import Prefetcher


class _Detour(NamedTuple):
    blocks: Sequence[int]
    goes_round: bool
    #: The length of the step's trace when it began.
    start: int


class Course:
    def __init__(self, schedule: Schedule, prefetcher: Prefetcher) -> None:
        self._schedule, self._prefetcher = schedule, prefetcher
        #: The blocks that this step has acquired, since its start or the last graph that was replayed.
        self.trace: list[int] = []
        self._lesson: list[int] | None = None
        self._detour: _Detour | None = None
        self._in_prelude = False

    def begin_step(self) -> None:
        self.trace, self._lesson = [], None

    def repeat_step(self) -> None:
        self.begin_step()
        self._detour = self._detour if self._in_prelude else None
        self.steer()

    def end_step(self, learn: bool) -> bool:
        """Says whether the usual route has changed."""
        was_prelude, self._in_prelude = self._in_prelude, False
        self.end_detour()
        self._prefetcher.end_step()
        if learn and was_prelude:
            self._schedule.learn_prelude(self.trace)
            return False
        return learn and self._schedule.learn(self.trace if self._lesson is None else self._lesson)

    def end_lesson(self) -> None:
        """A part of the step becomes a graph, so what it acquires from here on would mislead."""
        if self._lesson is None:
            self._lesson = list(self.trace)

    def detour(self, blocks: Iterable[int], goes_round: bool = False, prefetch: bool = True) -> None:
        """In a step: copies these blocks ahead, in this order, and not those of a usual step.

        It lasts until the next detour or the step's end. If the pages change, it goes on from where it is.
        """
        self._detour = _Detour(list(blocks), goes_round, len(self.trace))
        self.steer()
        if prefetch:
            self._prefetcher.start_step()

    def end_detour(self) -> None:
        """The step goes on along the usual route."""
        if self._detour:
            self._detour = None
            self.steer()

    def expect_prelude(self) -> None:
        """After the pager's `begin`: the step is a prelude, which runs a few blocks ahead of the usual steps.

        Preludes have an order of their own, which is all that `end_step` then learns.
        """
        self._in_prelude, prelude = True, self._schedule.prelude
        # Before the first, it is not known where among the declared blocks one begins, or jumps back to.
        self.detour(prelude.blocks, goes_round=not prelude.learned, prefetch=prelude.learned)

    def steer(self) -> None:
        """Has the prefetcher start over: on the usual route, or on what is left of the detour."""
        route = self._schedule.route
        if detour := self._detour:
            passed = () if detour.goes_round else set(self.trace[detour.start :])
            left = (each for each in detour.blocks if each not in passed)
            route = self._schedule.detour(left, detour.goes_round)
        self._prefetcher.restart(route)
