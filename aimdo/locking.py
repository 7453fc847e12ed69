"""Pins the RAM that blocks are copied from, in the background and within a budget."""

from __future__ import annotations

import logging
import mmap
import threading
from collections.abc import Callable, Sequence

import numpy as np

from .backends import Backend, address_space
from .errors import AimdoError
from .policy.pages import round_up
from .ram import LockBudget
from .sources import Extent, OpenFile

log = logging.getLogger("paged_quant")

# An extent has two neighbours in its file, so one of three views is free of both.
_VIEWS_PER_FILE = 3
_TINY = 2 * mmap.PAGESIZE
_READ_AT_ONCE = 1 << 20
_THREAD_NAME = "paged-quant-lock"


class _FileView:
    """A mapping of a file that exists to be locked.

    The driver refuses a range that shares a page with a locked one, and a copy that runs across two.
    Neighbouring tensors do share pages, so they are locked in different views of the same page cache.
    """

    def __init__(self, file: OpenFile) -> None:
        self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.address = int(np.frombuffer(self._mapping, dtype=np.uint8).ctypes.data)
        self.edge_pages: set[int] = set()


def _read_through(extent: Extent) -> None:
    """Leaves the extent in the operating system's cache."""
    scratch = np.empty(_READ_AT_ONCE, dtype=np.uint8)
    for start in range(0, extent.size, _READ_AT_ONCE):
        extent.read(scratch.ctypes.data, start, min(_READ_AT_ONCE, extent.size - start))


class Locker:
    """Prefers to lock bytes where they lie, which needs no second copy of them in RAM."""

    def __init__(self, backend: Backend, budget: LockBudget) -> None:
        self._backend = backend
        self._budget = budget
        self._in_place = backend.locks_files
        self._views: dict[OpenFile, list[_FileView]] = {}
        self._undo: dict[Extent, Callable[[], None]] = {}
        self._charged = 0
        self._thread: threading.Thread | None = None
        self._stopping = False
        self.locked_bytes = 0

    def keep(self, streamed: Sequence[Extent], others: Sequence[Extent]) -> bool:
        """Locks as much as the budget allows, `streamed` first, in the background.

        The rest is unlocked now; the result says whether there was any.
        """
        self._stop()
        room = self._charged + self._budget.room()
        wanted = []
        # What is copied only once is worth locking in place, but not worth a pinned copy.
        for extent in [*streamed, *(others if self._in_place else ())]:
            if extent.size <= room:
                wanted.append(extent)
                room -= extent.size
        unwanted = self._undo.keys() - set(wanted)
        self._unlock(unwanted)
        self._set_charge(sum(extent.size for extent in wanted))
        if pending := [extent for extent in wanted if extent not in self._undo]:
            self._thread = threading.Thread(
                target=self._lock_all, args=(pending, set(streamed)), name=_THREAD_NAME, daemon=True
            )
            self._thread.start()
        return bool(unwanted)

    def wait(self) -> None:
        """Returns once everything asked for is locked or given up."""
        if self._thread is not None:
            self._thread.join()
        self._thread = None

    def release(self) -> None:
        if self._thread is threading.current_thread():
            # The collector closed the pager from here, with a lock half made. It has to be undone afterwards.
            threading.Thread(target=self.release, name=_THREAD_NAME, daemon=True).start()
            return
        self._stop()
        self._unlock(set(self._undo))
        self._set_charge(0)
        self._views.clear()

    def _stop(self) -> None:
        self._stopping = True
        self.wait()
        self._stopping = False

    def _set_charge(self, size: int) -> None:
        self._budget.charge(size - self._charged)
        self._charged = size

    def _unlock(self, extents: set[Extent]) -> None:
        if extents:
            self._backend.fence({self._backend.copy_stream, self._backend.current_stream()})
        for extent in extents:
            extent.locked_address = 0
            self._undo[extent]()
            del self._undo[extent]
            self.locked_bytes -= extent.size

    def _lock_all(self, extents: list[Extent], streamed: set[Extent]) -> None:
        for extent in extents:
            if self._stopping:
                return
            address = self._lock_in_place(extent)
            if not address and (extent in streamed or extent.size < _TINY):
                try:
                    address = self._lock_a_copy(extent)
                except (AimdoError, OSError) as error:
                    log.warning("PagedQuant cannot pin more RAM (%s), so streaming will be slower.", error)
                    return
            if address:
                self.locked_bytes += extent.size
                extent.locked_address = address

    def _lock_in_place(self, extent: Extent) -> int:
        if extent.size < _TINY:  # it may share a page with any number of others
            return 0
        try:
            if extent.file is None:
                self._backend.lock(extent.address, extent.size, read_only=False)
                self._undo[extent] = lambda: self._backend.unlock(extent.address)
                return extent.address
            return self._lock_in_file(extent, extent.file) if self._in_place else 0
        except (AimdoError, OSError, ValueError) as error:
            if extent.file is not None:
                log.info("PagedQuant cannot lock the file's own pages (%s); it pins copies instead.", error)
                self._in_place = False
            return 0

    def _lock_in_file(self, extent: Extent, file: OpenFile) -> int:
        start = extent.file_offset // mmap.PAGESIZE * mmap.PAGESIZE
        end = round_up(extent.file_offset + extent.size, mmap.PAGESIZE)
        edges = {start, end - mmap.PAGESIZE}
        views = self._views.setdefault(file, [])
        view = next((view for view in views if view.edge_pages.isdisjoint(edges)), None)
        if view is None:
            if len(views) == _VIEWS_PER_FILE:
                return 0
            view = _FileView(file)
            views.append(view)
        # The driver holds up every CUDA call of the process while it locks, so it must not wait for the disk.
        if not address_space.populate(view.address + start, end - start):
            _read_through(extent)
        self._backend.lock(view.address + start, end - start, read_only=True)
        view.edge_pages |= edges

        def undo() -> None:
            self._backend.unlock(view.address + start)
            view.edge_pages -= edges

        self._undo[extent] = undo
        return view.address + extent.file_offset

    def _lock_a_copy(self, extent: Extent) -> int:
        address = self._backend.allocate_host(max(extent.size, 1))
        try:
            extent.read(address, 0, extent.size)
        except BaseException:
            self._backend.free_host(address)
            raise
        self._undo[extent] = lambda: self._backend.free_host(address)
        return address
