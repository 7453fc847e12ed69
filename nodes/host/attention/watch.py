"""Holds what the layers of one step have measured, on the device, until the step has ended."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ....runtime.attention_check import Error, errors_in, table_of
from ....runtime.attention_sample import WATCH, count_of_rows
from .verdicts import Conditioning, Site, Slot


class Watch:
    """A place for each call that has passed so far.

    The places follow from the verdicts alone. So they are known for a replayed step, which runs no Python.
    """

    def __init__(self, batch: Sequence[Conditioning] = (), is_sparse_step: bool = False) -> None:
        #: By the shape of their norms.
        self._slots: dict[tuple[int, int, int], list[Slot]] = {}
        for place, conditioning in enumerate(batch):
            for key, verdict in conditioning.expected(is_sparse_step).items():
                if not verdict.problem and not verdict.next_rows:
                    shape = 2, count_of_rows(key.site.edges(WATCH)), key.site.form.heads
                    self._slots.setdefault(shape, []).append((place, key))
        self._sizes = [len(slots) * math.prod(shape) for shape, slots in self._slots.items()]
        self._sparse = [slot for slots in self._slots.values() for slot in slots if slot[1].site.sparsity]
        self.floats = sum(self._sizes) + len(self._sparse)
        self._stacks: list[Tensor] = []
        self.places: dict[Slot, Tensor] = {}
        #: For each sparse call, where the number of its exact pairs of blocks goes.
        self.counts: dict[Slot, Tensor] = {}
        self._all_counts = torch.empty(0)
        self._tables: list[Tensor] | None = None
        self._arrival: torch.cuda.Event | None = None

    def lay_out(self, memory: Tensor) -> None:
        """A layer that the step skips leaves its zeros, which read as no error."""
        *parts, self._all_counts = memory[: self.floats].zero_().split([*self._sizes, len(self._sparse)])
        self.counts = {slot: self._all_counts[number] for number, slot in enumerate(self._sparse)}
        self._stacks = [part.view(-1, *shape) for part, shape in zip(parts, self._slots, strict=True)]
        for slots, stack in zip(self._slots.values(), self._stacks, strict=True):
            self.places.update(zip(slots, stack, strict=True))
        self._tables = None

    def send(self) -> None:
        """Once every place is written, the errors can leave.

        The wait for them then ends a feed-forward before the step does, which lets Python begin the next.
        """
        if self._stacks[0].is_cuda and not torch.cuda.is_current_stream_capturing():
            self._tables = [table.to("cpu", non_blocking=True) for table in self._summed()]
            self._arrival = torch.cuda.current_stream(self._stacks[0].device).record_event()

    def _summed(self) -> list[Tensor]:
        return [*map(table_of, self._stacks), self._all_counts]

    def read(self) -> Iterator[tuple[Site, Error, float | None]]:
        """Each call's error and density. It waits for the step's last attention."""
        if self._tables and self._arrival:
            self._arrival.synchronize()
        *tables, counts = self._tables or self._summed()
        kept = dict(zip(self._sparse, counts.tolist(), strict=True))
        for slots, table in zip(self._slots.values(), tables, strict=True):
            for slot, error in zip(slots, errors_in(table), strict=True):
                yield slot[1].site, error, slot[1].site.density(kept.get(slot, 0))
