"""Times steps and stalls on the device's own clock, and reads the results only once they are in."""

from __future__ import annotations

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from .backends import Backend

HISTORY = 64


@dataclass
class StepRecord:
    index: int
    time: float = 0.0
    seconds: float = 0.0
    stall_seconds: float = 0.0
    ram_bytes: int = 0
    disk_bytes: int = 0


@dataclass
class _Running:
    record: StepRecord
    #: Pairs of events: the step's start and end, then each span in which compute may have waited.
    events: list[int] = field(default_factory=list)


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

    def count(self, size: int, into_page: bool, locked: bool) -> None:
        if into_page:
            self.bytes_loaded += size
        else:
            self.bytes_streamed += size
        if self._current is not None:
            if locked:
                self._current.record.ram_bytes += size
            else:
                self._current.record.disk_bytes += size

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
        """For a graph capture, in which nothing runs and no event can be read."""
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
            spans = [backend.seconds_between(a, b) for a, b in zip(events[::2], events[1::2], strict=True)]
            record.seconds = spans[0]
            record.stall_seconds = sum(span for span in spans[1:] if span > 0)
            self.stall_seconds += record.stall_seconds
            self.history.append(record)
            self._unread.popleft()
            self.recycle(*events)

    def close(self) -> None:
        """Destroys every event, handed out or not. The counters stay."""
        self.collect(wait=True)
        self._spare.clear()
        while self._events:
            self._backend.destroy_event(self._events[-1])
            self._events.pop()
