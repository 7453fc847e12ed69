"""Copies from RAM that is not locked, or from disk: threads read into a few slots.

A file is read and not touched through its mapping, so a failing disk is an error and not a crash.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

from .backends import Backend
from .errors import DriverError
from .ram import LockBudget
from .sources import Extent

_SLOT = 4 << 20
_SLOTS = 16
# One thread reads the page cache at a fraction of the link's rate; more than eight add little.
_readers = ThreadPoolExecutor(min(8, os.cpu_count() or 1), "paged-quant-read")


class Bounce:
    def __init__(self, backend: Backend, budget: LockBudget) -> None:
        self._backend = backend
        self._budget = budget
        self._buffer = 0
        self._unpinned: np.ndarray | None = None
        self._emptied: list[int] = []
        self._next = 0

    def copy(self, target: int, extent: Extent) -> None:
        """Returns when the last piece is queued on the copy stream."""
        if not self._buffer:
            self._open()
        reading: deque[tuple[Future[None], int, int, int]] = deque()
        try:
            for start in range(0, extent.size, _SLOT):
                if len(reading) == _SLOTS // 2:  # the other half is on its way to the device
                    self._send(*reading.popleft())
                slot, self._next = self._next, (self._next + 1) % _SLOTS
                size = min(_SLOT, extent.size - start)
                self._backend.synchronize(self._emptied[slot])
                read = _readers.submit(extent.read, self._buffer + slot * _SLOT, start, size)
                reading.append((read, slot, target + start, size))
            while reading:
                self._send(*reading.popleft())
        finally:
            wait([read for read, *_ in reading])

    def close(self) -> None:
        if self._buffer:
            self._backend.fence([self._backend.copy_stream])
            if self._unpinned is None:
                self._backend.free_host(self._buffer)
            self._buffer, self._unpinned = 0, None
        while self._emptied:
            self._backend.destroy_event(self._emptied[-1])
            self._emptied.pop()

    def _send(self, read: Future[None], slot: int, target: int, size: int) -> None:
        read.result()
        self._backend.copy_to_device(target, self._buffer + slot * _SLOT, size, self._backend.copy_stream)
        self._backend.record(self._emptied[slot], self._backend.copy_stream)

    def _open(self) -> None:
        """The slots are pinned where that is allowed and possible. Otherwise the driver stages each one."""
        while len(self._emptied) < _SLOTS:
            self._emptied.append(self._backend.create_event())
        if self._budget.limit():
            with contextlib.suppress(DriverError):
                self._buffer = self._backend.allocate_host(_SLOT * _SLOTS)
        if not self._buffer:
            self._unpinned = np.empty(_SLOT * _SLOTS, dtype=np.uint8)
            self._buffer = self._unpinned.ctypes.data
