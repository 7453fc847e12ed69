"""Copies what is not locked: threads read it into pinned slots ahead of its use, from cache or disk."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .backends import Backend
from .backends.file_calls import SECTOR
from .errors import DriverError
from .meter import DiskMeter
from .policy.pages import round_up
from .policy.ram import Tier
from .ram import LockBudget
from .sources import Extent
from .workers import READING, run_off_workers

_SLOT = 4 << 20
_SLOTS = 16
# What is read from the disk, or on every step, gets more slots, so that reads go on while a layer computes.
_WIDENING = 4
_SOURCES = (Tier.DISK, Tier.CACHED)
# One thread reads the cache at a fraction of the link's rate, and a disk is fastest with a queue. The disk
# has threads of its own, or it would rest whenever they were all at a cached layer.
_threads = {tier: ThreadPoolExecutor(min(8, 2 * (os.cpu_count() or 1)), READING) for tier in _SOURCES}


class _Slot:
    def __init__(self, address: int, emptied: int) -> None:
        self.address = address
        #: An event that follows the last copy out of the slot.
        self.emptied = emptied
        #: Counts the reads into the slot. A read that was given up sees that the count has moved, and stops.
        self.turn = 0
        self.in_use = threading.Lock()


class _Piece(NamedTuple):
    slot: _Slot
    start: int
    size: int
    #: Where the bytes lie in the slot, and whether they came from the disk.
    read: Future[tuple[int, bool]]


@dataclass
class _Request:
    extent: Extent
    position: int
    #: One of `_SOURCES`.
    source: Tier
    #: The bytes that have been given a slot.
    begun: int = 0
    pieces: deque[_Piece] = field(default_factory=deque)


def _request(extent: Extent, position: int) -> _Request:
    return _Request(extent, position, min(extent.tier, Tier.CACHED))


class DiskReader:
    """Used by one thread at a time, which queues the copies and never reads."""

    def __init__(self, backend: Backend, budget: LockBudget, disk: DiskMeter) -> None:
        self._backend = backend
        self._budget = budget
        self._disk = disk
        self._pinned: list[int] = []
        self._unpinned: list[np.ndarray] = []
        self._events: list[int] = []
        self._slots: list[_Slot] = []
        self._free: deque[_Slot] = deque()
        self._requests: dict[Extent, _Request] = {}
        self._closing = threading.RLock()

    @property
    def has_room(self) -> bool:
        """Whether another request is worth making. Each needs a slot, so more than that would only wait."""
        return len(self._requests) < _SLOTS * _WIDENING

    def request(self, extent: Extent, position: int, wide: bool) -> None:
        """Notes that `extent` will be copied at this position in the order. `read_on` starts the reads."""
        self._open(_SLOTS * (_WIDENING if wide else 1))
        self._requests.setdefault(extent, _request(extent, position))

    def read_on(self) -> None:
        """Fills the free slots, but for a few that are kept for an extent that nobody foresaw.

        Beside the disk, the cache gets a quarter of them. A run of cached layers would otherwise take all.
        """
        spared, count = max(1, _SLOTS // 4), len(self._slots)
        shares = dict.fromkeys((request.source for request in self._requests.values()), count)
        if len(shares) > 1:
            shares = {Tier.CACHED: count // 4, Tier.DISK: count - count // 4 - spared}
        for request in self._requests.values():
            if len(self._free) <= spared:
                return
            left = shares[request.source] - len(request.pieces)
            self._begin(request, max(spared, len(self._free) - left))
            shares[request.source] -= len(request.pieces)

    def copy(self, target: int, extent: Extent) -> int:
        """Returns when the last piece is queued on the copy stream, with the bytes that the disk supplied."""
        self._open(_SLOTS)
        backend, from_disk = self._backend, 0
        request = self._requests.pop(extent, None) or _request(extent, 0)
        try:
            self._begin(request, 0)
            while request.pieces or request.begun < extent.size:
                slot, start, size, read = request.pieces[0]
                source, uncached = read.result()
                backend.copy_to_device(target + start, source, size, backend.copy_stream)
                backend.record(slot.emptied, backend.copy_stream)
                from_disk += size * uncached
                self._free.append(request.pieces.popleft().slot)
                self._begin(request, 0)
                self.read_on()
        except BaseException:
            self.forget()
            raise
        return from_disk

    def skip_to(self, position: int) -> None:
        """Gives up the requests for earlier positions."""
        for request in [request for request in self._requests.values() if request.position < position]:
            for piece in self._requests.pop(request.extent).pieces:
                piece.slot.turn += 1
                self._free.append(piece.slot)

    def forget(self) -> None:
        """Gives up every request. It waits for no read, and calls no driver."""
        self._requests.clear()
        if len(self._free) < len(self._slots):
            for slot in self._slots:
                slot.turn += 1
            self._free = deque(self._slots)

    def close(self) -> None:
        run_off_workers(self._close)

    def _close(self) -> None:
        with self._closing:
            self.forget()
            for slot in self._slots:
                with slot.in_use:  # This waits for a read that had begun.
                    pass
            if self._pinned or self._unpinned:
                self._backend.fence([self._backend.copy_stream])
            self._slots, self._free, self._unpinned = [], deque(), []
            for held, undo in (
                (self._pinned, self._backend.free_host),
                (self._events, self._backend.destroy_event),
            ):
                while held:
                    undo(held[-1])
                    held.pop()

    def _begin(self, request: _Request, spared: int) -> None:
        extent = request.extent
        while request.begun < extent.size and len(self._free) > spared:
            slot, start, size = self._free.popleft(), request.begun, min(_SLOT, extent.size - request.begun)
            slot.turn += 1
            read = _threads[request.source].submit(self._read, slot, slot.turn, extent, start, size)
            request.pieces.append(_Piece(slot, start, size, read))
            request.begun += size

    def _read(self, slot: _Slot, turn: int, extent: Extent, start: int, size: int) -> tuple[int, bool]:
        with slot.in_use:
            if slot.turn != turn:
                return 0, False
            self._backend.synchronize(slot.emptied)
            target = slot.address + extent.lead(start)
            if extent.tier is Tier.DISK and not extent.is_cached(start, size):
                with self._disk.reading(size):
                    extent.read_past_cache(target, start, size)
                return target, True
            extent.read(target, start, size)
            return target, False

    def _open(self, count: int) -> None:
        stride = _SLOT + SECTOR  # a piece may begin anywhere in its first sector
        while len(self._slots) < count:
            while len(self._events) < len(self._slots) + _SLOTS:
                self._events.append(self._backend.create_event(sleeps=True))
            first = round_up(self._allocate(_SLOTS * stride + SECTOR), SECTOR)
            events = self._events[len(self._slots) :][:_SLOTS]  # a closing that failed may have left more
            slots = [_Slot(first + index * stride, event) for index, event in enumerate(events)]
            self._slots += slots
            self._free += slots

    def _allocate(self, size: int) -> int:
        """Pinned where that is allowed and possible. Otherwise the driver stages each copy."""
        if self._budget.limit():
            with contextlib.suppress(DriverError):
                self._pinned.append(self._backend.allocate_host(size))
                return self._pinned[-1]
        self._unpinned.append(np.empty(size, dtype=np.uint8))
        return int(self._unpinned[-1].ctypes.data)
