"""What a model knows of its preludes: calls that run a few of its layers once, ahead of its steps."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

_MOST_NAMES = 256


class StepSize(NamedTuple):
    """As `PagedModel.step` takes it."""

    shape: Hashable
    estimate: int


class Preludes:
    """A prelude gets the pages of the step that is to follow, so that this step need not move them."""

    def __init__(self) -> None:
        #: Inside a prelude that has used no layer yet: begins its step.
        self.begin: Callable[[], None] | None = None
        self._sequels: dict[Hashable, StepSize] = {}
        self._since_a_step: list[Hashable] = []

    @property
    def awaits_a_step(self) -> bool:
        """Whether a prelude has run since the latest step of this turn, or since the turn began."""
        return bool(self._since_a_step)

    def note_prelude(self, name: Hashable) -> StepSize | None:
        """Gives the step that followed the last prelude of this name."""
        self._since_a_step = [name]
        return self._sequels.get(name)

    def note_step(self, size: StepSize) -> None:
        if self._since_a_step:
            if len(self._sequels) >= _MOST_NAMES:
                self._sequels.clear()
            self._sequels[self._since_a_step.pop()] = size

    def begin_turn(self) -> None:
        self._since_a_step.clear()
