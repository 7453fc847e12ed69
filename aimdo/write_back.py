"""Brings bytes that were made on the device to RAM, beside the compute.

Most of a plain download's time goes to the system handing out fresh pages, one by one. So threads do it side
by side, each through a pinned slot, and on a stream of their own.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import heapq
import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from .backends import Backend, address_space
from .errors import AimdoError, DriverError
from .ram import LockBudget, unpooled
from .sources import Extent
from .workers import WRITING, as_a_worker, run_off_workers

# Each piece takes the interpreter's lock from the thread that launches kernels, about ten times.
_SLOT = 16 << 20
#: The most that waits in device memory outside the pages, but for the extent that was started last.
MOST_LOOSE_BYTES = 128 << 20
_threads = ThreadPoolExecutor(max(2, min(6, (os.cpu_count() or 1) // 2)), WRITING)


class _Slot(NamedTuple):
    address: int
    filled: int


@dataclass(eq=False)
class _Piece:
    extent: Extent
    start: int
    size: int
    source: int
    #: Keeps the source's memory alive.
    owner: object
    in_pages: bool
    at_work: threading.Lock = field(default_factory=threading.Lock)


class WriteBack:
    """One thread starts the copies, and any may wait for them.

    Whoever waits copies the pieces that no thread has begun, and those that failed. So a failure is raised to
    somebody who needs the bytes, while their source is still there.
    """

    def __init__(self, backend: Backend, budget: LockBudget) -> None:
        self._backend = backend
        self._budget = budget
        self._guard = threading.RLock()  # the collector may close a pager at any moment
        #: In the order in which they were started. The values mean nothing.
        self._unwritten: dict[_Piece, None] = {}
        self._turns: list[tuple[tuple[bool, int, int], _Piece]] = []
        self._clock = itertools.count()
        self._free: list[_Slot] = []
        self._undo: list[Callable[[], None]] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._unwritten)

    def start(self, extent: Extent, source: int, owner: object, in_pages: bool) -> None:
        """Fills the extent from the device. The backend's return stream must follow the work on `source`."""
        pieces = [
            _Piece(extent, start, min(_SLOT, extent.size - start), source + start, owner, in_pages)
            for start in range(0, extent.size, _SLOT)
        ]
        if pieces:
            extent.finish_writing = functools.partial(self._finish, lambda piece: piece.extent is extent)
        self._budget.note_promised(extent.size)
        with self._guard:
            for piece in pieces:
                self._unwritten[piece] = None
                # Memory outside the pages is wanted back at once, and pages are evicted from the top.
                turn = in_pages, -piece.source if in_pages else 0, next(self._clock)
                heapq.heappush(self._turns, (turn, piece))
        for _ in pieces:
            _threads.submit(self._write_next)

    def finish(self) -> None:
        self._finish(lambda _: True)

    def finish_pages(self, lowest: int) -> None:
        """Before the pages from this address up are unmapped."""
        self._finish(lambda piece: piece.in_pages and piece.source + piece.size > lowest)

    def finish_loose(self, left: int = 0) -> None:
        """Returns when at most `left` bytes wait outside the pages."""
        loose = [piece for piece in list(self._unwritten) if not piece.in_pages]
        excess = sum(piece.size for piece in loose) - left
        for piece in loose:
            if excess > 0:
                self._write(piece)
                excess -= piece.size

    def rest(self) -> None:
        """Frees the slots, unless they are still needed."""
        with self._guard:
            if not self._unwritten:
                self._free.clear()
                while self._undo:
                    self._undo[-1]()
                    self._undo.pop()

    def close(self) -> None:
        """It finishes first, since the RAM may have other owners than the pager."""
        run_off_workers(self._close)

    def _close(self) -> None:
        self.finish()
        self.rest()

    def _finish(self, is_wanted: Callable[[_Piece], bool]) -> None:
        for piece in filter(is_wanted, list(self._unwritten)):
            self._write(piece)

    def _write_next(self) -> None:
        with self._guard:
            _, piece = heapq.heappop(self._turns)
        with contextlib.suppress(AimdoError, MemoryError):
            self._write(piece)

    def _write(self, piece: _Piece) -> None:
        backend, extent = self._backend, piece.extent
        with as_a_worker(), piece.at_work:
            if piece not in self._unwritten:
                return
            slot = self._take_slot()
            try:
                backend.copy_to_host(slot.address, piece.source, piece.size, backend.return_stream)
                backend.record(slot.filled, backend.return_stream)
                backend.synchronize(slot.filled)
                ctypes.memmove(extent.address + piece.start, slot.address, piece.size)
            finally:
                self._free.append(slot)
            self._budget.note_promised(-piece.size)
            with self._guard:
                del self._unwritten[piece]
                if not any(other.extent is extent for other in self._unwritten):
                    extent.finish_writing = None
            # Its turn may still be queued, which must keep no memory.
            piece.owner, piece.extent = None, _NOTHING

    def _take_slot(self) -> _Slot:
        with contextlib.suppress(IndexError):
            return self._free.pop()
        backend = self._backend
        # The driver would take ten times as long to allocate pinned RAM, and hold up the other threads.
        address = unpooled.allocate(_SLOT)
        self._undo.append(functools.partial(address_space.release, address, _SLOT))
        if backend.asynchronous and self._budget.limit():
            ctypes.memset(address, 0, _SLOT)
            with contextlib.suppress(DriverError):  # Then the driver stages each copy.
                backend.lock(address, _SLOT, read_only=False)
                self._undo.append(functools.partial(backend.unlock, address))
        filled = backend.create_event(sleeps=True)
        self._undo.append(functools.partial(backend.destroy_event, filled))
        return _Slot(address, filled)


_NOTHING = Extent(0, 0, None)
