"""Times steps and stalls on the device's own clock, and reads the results only once they are in."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from .backends import Backend
from .errors import MissingCall

log = logging.getLogger("paged_quant")

HISTORY = 64


@dataclass
class StepRecord:
    index: int
    time: float = 0.0
    seconds: float = 0.0
    stall_seconds: float = 0.0
    ram_bytes: int = 0
    disk_bytes: int = 0
    #: The part of `disk_bytes` that was read past the system's cache.
    uncached_bytes: int = 0


@dataclass
class _Running:
    record: StepRecord
    #: Pairs of events: the step's start and end, then each span in which compute may have waited.
    events: list[int] = field(default_factory=list)


class DiskMeter:
    """The disk's rate, over the time in which it had at least one read to serve. Any thread may call."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._reads = 0
        self._since = 0.0
        self._bytes = 0
        self._seconds = 0.0

    @property
    def bytes_per_second(self) -> float | None:
        return self._bytes / self._seconds if self._bytes and self._seconds else None

    @contextlib.contextmanager
    def reading(self, size: int) -> Iterator[None]:
        self._note(1, 0)
        try:
            yield
        finally:
            self._note(-1, size)

    def _note(self, reads: int, size: int) -> None:
        with self._guard:
            now = time.perf_counter()
            if self._reads:
                self._seconds += now - self._since
            self._reads, self._since, self._bytes = self._reads + reads, now, self._bytes + size


class Meter:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._events: list[int] = []
        self._spare: list[int] = []
        self._unread: deque[_Running] = deque()
        self._current: _Running | None = None
        self._steps = 0
        self.history: deque[StepRecord] = deque(maxlen=HISTORY)
        self.bytes_loaded = 0
        self.bytes_streamed = 0
        self.stall_seconds = 0.0
        self.disk = DiskMeter()
        self._has_clock = True

    def stamp(self, stream: int) -> int:
        """An event recorded now. Hand it back through `stall` or `recycle`."""
        if not self._spare:
            self._events.append(self._backend.create_event(timed=True))
            self._spare.append(self._events[-1])
        self._backend.record(self._spare[-1], stream)
        return self._spare.pop()

    def recycle(self, *events: int) -> None:
        self._spare += events

    @property
    def timing(self) -> bool:
        return self._current is not None

    def stall(self, since: int, until: int) -> None:
        """Compute stood still between the two events, if `until` came later."""
        if self._current is None:
            self.recycle(since, until)
        else:
            self._current.events += (since, until)

    def count(self, size: int, into_page: bool, locked: bool, uncached: int = 0) -> None:
        if into_page:
            self.bytes_loaded += size
        else:
            self.bytes_streamed += size
        if self._current is not None:
            if locked:
                self._current.record.ram_bytes += size
            else:
                self._current.record.disk_bytes += size
                self._current.record.uncached_bytes += uncached

    def begin_step(self) -> None:
        self.collect()
        self._current = _Running(StepRecord(self._steps), [self.stamp(self._backend.current_stream())])
        self._steps += 1

    def end_step(self) -> None:
        running, self._current = self._current, None
        if running is not None:
            running.record.time = time.time()
            running.events.insert(1, self.stamp(self._backend.current_stream()))
            self._unread.append(running)
            self.collect()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For copies that are no step's, and for a graph capture, in which no event can be read."""
        running, streamed, self._current = self._current, self.bytes_streamed, None
        try:
            yield
        finally:
            self._current, self.bytes_streamed = running, streamed

    def collect(self, wait: bool = False) -> None:
        """Moves finished steps into the history."""
        backend = self._backend
        while self._unread:
            record, events = self._unread[0].record, self._unread[0].events
            if wait:
                backend.synchronize(events[1])
            elif not backend.is_done(events[1]):
                return
            spans = self._spans(events)
            record.seconds = spans[0]
            record.stall_seconds = sum(span for span in spans[1:] if span > 0)
            self.stall_seconds += record.stall_seconds
            self.history.append(record)
            self._unread.popleft()
            self.recycle(*events)

    def _spans(self, events: list[int]) -> list[float]:
        if self._has_clock:
            try:
                return list(map(self._backend.seconds_between, events[::2], events[1::2]))
            except MissingCall as error:
                log.warning("PagedQuant cannot time steps (%s). Update the NVIDIA driver.", str(error))
                self._has_clock = False
        return [0.0]

    def close(self) -> None:
        """Destroys every event, handed out or not. The counters stay."""
        self.collect(wait=True)
        self._spare.clear()
        while self._events:
            self._backend.destroy_event(self._events[-1])
            self._events.pop()
