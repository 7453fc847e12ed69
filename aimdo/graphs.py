"""Makes a pager's copies part of a CUDA graph, and lends the ring to that graph while it is replayed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from .course import Course
from .meter import Meter
from .policy.schedule import Schedule
from .prefetch import Prefetcher
from .ram import RamClient
from .sources import Block


@dataclass(frozen=True, eq=False)
class Graphs:
    """A graph covers a whole step, or a part of one that uses some blocks."""

    _blocks: Sequence[Block]
    _schedule: Schedule
    _course: Course
    _prefetcher: Prefetcher
    _meter: Meter
    _ram: RamClient

    def can_capture(self, part: Sequence[int] | None = None) -> bool:
        """Whether a step, or this part of one, would queue only copies from locked RAM into the ring."""
        prefetcher, order, called = self._prefetcher, self._schedule.order, self._schedule.called
        return (part is not None or order.learned) and all(
            prefetcher.ready[block]
            or (not prefetcher.homes[block] and block in called and prefetcher.is_locked(block))
            for block in (order.blocks if part is None else part)
        )

    @contextlib.contextmanager
    def captured(self) -> Iterator[None]:
        """Inside a CUDA graph capture, itself inside `replayed`: makes the copies part of the graph."""
        with self._ram.recording(), self._meter.paused(), self._prefetcher.captured():
            yield

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """Lends the ring to a captured graph, which queues its own copies."""
        self._prefetcher.drain()
        try:
            yield
        finally:
            self._course.trace = []  # a graph teaches nothing about the order
        self._count_streamed(self._schedule.order.blocks)

    @contextlib.contextmanager
    def captured_part(
        self, part: Sequence[int], capture: contextlib.AbstractContextManager[None]
    ) -> Iterator[None]:
        """Enters the `capture` of a part of a step, which uses these blocks, and adds their copies to it."""
        self._course.end_lesson()
        if all(self._prefetcher.ready[block] for block in part):
            with capture:
                yield
            return
        self._course.detour(part, prefetch=False)
        with capture, self.captured():
            yield

    def replay_part(self, part: Sequence[int], replay: Callable[[], None], following: Sequence[int]) -> None:
        """Lends the ring to the graph of a part that streams. Then copies ahead for those `following`."""
        self._course.trace = []
        self._course.detour(following, prefetch=False)
        replay()
        self._count_streamed(part)
        self._prefetcher.start_step()

    def _count_streamed(self, blocks: Iterable[int]) -> None:
        streamed = (self._blocks[block] for block in blocks if not self._prefetcher.homes[block])
        size = sum(extent.size for block in streamed for _, extent in block.parts)
        self._meter.count(size, into_page=False, locked=True)
