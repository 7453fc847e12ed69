"""Holds what the layers of one step have measured, on the device, until the step has ended."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from ....runtime.attention_check import Error, errors_of
from ....runtime.attention_sample import WATCH, count_of_rows
from .verdicts import Conditioning, Site, Slot


class Watch:
    """A place for each call that has passed so far.

    The places follow from the verdicts alone. So they are known for a replayed step, which runs no Python.
    """

    def __init__(self, batch: Sequence[Conditioning] = ()) -> None:
        #: By the shape of their norms.
        self._slots: dict[tuple[int, int, int], list[Slot]] = {}
        for place, conditioning in enumerate(batch):
            for key, verdict in conditioning.verdicts.items():
                if not verdict.problem and not verdict.next_rows:
                    shape = 2, count_of_rows(key.site.edges(WATCH)), key.site.form.heads
                    self._slots.setdefault(shape, []).append((place, key))
        self._sizes = [len(slots) * math.prod(shape) for shape, slots in self._slots.items()]
        self.floats = sum(self._sizes)
        self._stacks: list[Tensor] = []
        self.places: dict[Slot, Tensor] = {}

    def lay_out(self, memory: Tensor) -> None:
        """A layer that the step skips leaves its zeros, which read as no error."""
        parts = memory[: self.floats].zero_().split(self._sizes)
        self._stacks = [part.view(-1, *shape) for part, shape in zip(parts, self._slots, strict=True)]
        for slots, stack in zip(self._slots.values(), self._stacks, strict=True):
            self.places.update(zip(slots, stack, strict=True))

    def read(self) -> Iterator[tuple[Site, Error]]:
        """It waits for the step to end."""
        for slots, stack in zip(self._slots.values(), self._stacks, strict=True):
            yield from zip((key.site for _, key in slots), errors_of(stack), strict=True)
