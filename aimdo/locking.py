"""Brings one pager's extents to the tiers that they were given, in the background."""

from __future__ import annotations

import contextlib
import logging
import mmap
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .backends import Backend, address_space
from .backends.file_calls import SECTOR
from .errors import AimdoError
from .files import OpenFile
from .policy.pages import round_up
from .policy.tiers import Tier
from .ram import LockBudget
from .sources import Extent
from .surplus import Surplus
from .workers import LOCKING, run_off_workers, side_by_side

log = logging.getLogger("paged_quant")

# An extent has two neighbours in its file, so one of three views is free of both.
_VIEWS_PER_FILE = 3
# An extent below this size may share a page with any number of others, so it is copied.
_TINY = 2 * mmap.PAGESIZE
_READ_AT_ONCE = 4 << 20
# Most of a copy's time goes to the system clearing fresh pages, which several threads do side by side.
_COPYING_THREADS = 4
# On a short machine the system reads only what is asked, so one thread leaves the disk idle half the time.
_CACHING_THREADS = 4


class Chores(NamedTuple):
    """What the background thread is to do, each list in its order."""

    lock: Sequence[Extent] = ()
    #: Those of `lock` that are worth a copy where they cannot be locked in place.
    copy: frozenset[Extent] = frozenset()
    cache: Sequence[Extent] = ()
    #: What has to leave the system's cache first, if RAM is short. A copy's bytes then leave it too.
    surplus: Surplus | None = None


class _FileView:
    """A mapping of a file that exists to be locked.

    The driver refuses a range that shares a page with a locked one, and a copy that runs across two.
    Neighbouring tensors do share pages, so they are locked in different views of the same page cache.
    """

    def __init__(self, file: OpenFile) -> None:
        self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.address = int(np.frombuffer(self._mapping, dtype=np.uint8).ctypes.data)
        self.edge_pages: set[int] = set()


class Locker:
    """Prefers to lock bytes where they lie, which needs no second copy of them in RAM."""

    def __init__(self, backend: Backend, budget: LockBudget) -> None:
        self._backend = backend
        self._budget = budget
        self.in_place = backend.locks_files
        self._views: dict[OpenFile, list[_FileView]] = {}
        #: The locked extents, each with the call that unlocks it.
        self._undo: dict[Extent, Callable[[], None]] = {}
        self._in_files: set[Extent] = set()
        #: The extents that were read ahead whole, and have not been moved since.
        self._read_ahead: set[Extent] = set()
        self._chores = Chores()
        self._thread: threading.Thread | None = None
        self._stopping = False
        self._closed = False
        # The garbage collector and the watch on RAM call from threads of their own.
        self._guard = threading.RLock()
        # Two threads that saw the same lack would each drop an extent for it.
        self._dropping = threading.Lock()
        #: What the budget counts for this locker: the bytes that are locked, or about to be.
        self.charged = 0
        #: Every stream that may have copies from locked RAM queued.
        self.streams = {backend.copy_stream}
        #: Counts the times that locked addresses have become invalid.
        self.unlocks = 0

    @property
    def locked_bytes(self) -> int:
        return sum(extent.size for extent in list(self._undo))

    @property
    def locked_without_files(self) -> int:
        """These bytes would be in RAM anyway, so unlocking them frees none."""
        return sum(extent.size for extent in list(self._undo) if extent.file is None)

    @property
    def locked_in_files(self) -> int:
        """The bytes that are locked where they lie in the system's cache."""
        return sum(extent.size for extent in list(self._in_files))

    def keep_only(self, wanted: Iterable[Extent]) -> None:
        """Unlocks every other extent now, and stops the chores if they would lock one."""
        with self._guard:
            kept = set(wanted)
            if kept.issuperset(self._chores.lock) and kept.issuperset(list(self._undo)):
                return
            self._stop()
            self._unlock(self._undo.keys() - kept)
            self._charge()

    def forget(self, extents: Iterable[Extent]) -> None:
        """Keeps neither the RAM nor the files of these extents alive. It stops the chores."""
        with self._guard:
            gone = set(extents)
            self._stop()
            self._unlock(gone & self._undo.keys())
            self._charge()
            self._read_ahead -= gone
            in_use = {extent.file for extent in self._in_files}
            self._views = {file: views for file, views in self._views.items() if file in in_use}

    def start(self, chores: Chores) -> None:
        """Starts these chores in the place of those that are under way."""
        with self._guard:
            if self._closed or self._covers(chores):
                return
            self._stop()
            self._read_ahead = {
                each for each in self._read_ahead if each.was_cached and each.tier is not Tier.DISK
            }
            self._chores = self._undone(chores)
            self._charge()
            if self._chores.surplus or self._chores.lock or self._chores.cache:
                self._thread = threading.Thread(target=self._work, name=LOCKING, daemon=True)
                self._thread.start()

    def wait(self) -> None:
        """Returns once every chore is done or given up."""
        if (thread := self._thread) is not None:
            thread.join()

    def release(self) -> None:
        with self._guard:
            self._stop()
            self._unlock(set(self._undo))
            self._charge()
            self._views.clear()
            self._read_ahead.clear()

    def uncache(self, extent: Extent) -> None:
        """Any thread may call."""
        # The system will not drop a page that is mapped anywhere, so our views let go of it first.
        for view in list(self._views.get(extent.file, ())) if extent.file else ():
            address_space.let_go(view.address + extent.file_offset, extent.size)
        extent.uncache()

    def close(self) -> None:
        self._closed = True
        run_off_workers(self.release)

    def _undone(self, chores: Chores) -> Chores:
        """The part of the chores that is still to do."""
        return chores._replace(
            lock=[extent for extent in chores.lock if extent not in self._undo],
            cache=[extent for extent in chores.cache if extent not in self._read_ahead],
        )

    def _covers(self, chores: Chores) -> bool:
        """Whether the thread is at these very chores. Stopping it would mean waiting for its read."""
        running = self._thread is not None and self._thread.is_alive()
        return running and self._undone(chores) == self._undone(self._chores)

    def _stop(self) -> None:
        self._stopping = True
        self.wait()
        self._thread, self._stopping, self._chores = None, False, Chores()

    def _charge(self) -> None:
        size = sum(extent.size for extent in {*self._undo, *self._chores.lock})
        self._budget.charge(size - self.charged)
        self.charged = size

    def _unlock(self, extents: set[Extent]) -> None:
        if extents:
            self.unlocks += 1
            self._backend.fence(self.streams | {self._backend.current_stream()})
        for extent in extents:
            extent.locked_address = 0
            self._undo[extent]()
            del self._undo[extent]

    def _until_stopped(self, extents: Iterable[Extent]) -> Iterator[Extent]:
        return (extent for extent in extents if not self._stopping)

    def _work(self) -> None:
        chores = self._chores
        self._make_way(None)
        # Locking what is in RAM already takes a while, in which the disk can bring the rest.
        with self._caching(_absent(chores) if chores.surplus and self.in_place else ()):
            refused = [each for each in self._until_stopped(chores.lock) if not self._lock_in_place(each)]
        self._copy_all([extent for extent in refused if extent in chores.copy or extent.size < _TINY])
        # What could not be locked is refunded, so that the application may pin it. This needs no guard, since
        # the other threads join this one before they charge.
        self._chores = chores._replace(lock=[extent for extent in chores.lock if extent in self._undo])
        self._charge()
        with self._caching(self._undone(chores).cache):
            pass
        self._make_way(None)  # RAM may have been shared out again meanwhile, with the same chores.

    def _caching(self, extents: Sequence[Extent]) -> contextlib.AbstractContextManager[None]:
        """Reads extents into the system's cache while the body runs, and then waits for the last.

        Only speed depends on the cache. If the disk is failing, the step that reads from it will say so.
        """
        queue = iter(extents)

        def cache() -> None:
            with contextlib.suppress(AimdoError, OSError):
                for extent in self._until_stopped(queue):
                    self._make_way(extent)
                    self._cache(extent)

        return side_by_side(cache, min(_CACHING_THREADS if self._chores.surplus else 1, len(extents)))

    def _make_way(self, extent: Extent | None) -> None:
        """Drops from the system's cache what no longer fits, with room for an extent that is to be read."""
        if (surplus := self._chores.surplus) is None:
            return
        with self._dropping:
            if extent is not None:
                surplus.expect(extent)
            while not self._stopping and surplus.drop_one():
                pass

    def _cache(self, extent: Extent) -> None:
        scratch = np.empty(_READ_AT_ONCE, dtype=np.uint8)
        for start, size in _pieces(extent):
            if self._stopping:
                return
            if not extent.is_cached(start, size):
                extent.read(scratch.ctypes.data, start, size)
        extent.was_cached = True
        self._read_ahead.add(extent)

    def _lock_in_place(self, extent: Extent) -> bool:
        if extent.size < _TINY:
            return False
        try:
            if extent.file is None:
                self._backend.lock(extent.address, extent.size, read_only=False)
                self._note_locked(extent, extent.address, lambda: self._backend.unlock(extent.address))
            elif self.in_place:
                self._lock_in_file(extent, extent.file)
        except (AimdoError, OSError, ValueError) as error:
            if extent.file is not None:
                log.info("PagedQuant cannot lock the file's own pages (%s); it pins copies instead.", error)
                self.in_place = False
        return extent in self._undo

    def _lock_in_file(self, extent: Extent, file: OpenFile) -> None:
        start = extent.file_offset // mmap.PAGESIZE * mmap.PAGESIZE
        end = round_up(extent.file_offset + extent.size, mmap.PAGESIZE)
        edges = {start, end - mmap.PAGESIZE}
        views = self._views.setdefault(file, [])
        view = next((view for view in views if view.edge_pages.isdisjoint(edges)), None)
        if view is None:
            if len(views) == _VIEWS_PER_FILE:
                return
            view = _FileView(file)
            views.append(view)
        self._make_way(extent)
        if short := self._chores.surplus is not None:
            self._cache(extent)  # Through a mapping, the system would read its neighbours too.
        # The driver holds up every CUDA call of the process while it locks, so it must not wait for the disk.
        if not address_space.populate(view.address + start, end - start) and not short:
            self._cache(extent)
        if self._stopping:
            return
        self._backend.lock(view.address + start, end - start, read_only=True)
        view.edge_pages |= edges

        def undo() -> None:
            self._backend.unlock(view.address + start)
            view.edge_pages -= edges
            self._in_files.remove(extent)
            extent.is_locked_in_file = False

        self._in_files.add(extent)
        extent.was_cached = extent.is_locked_in_file = True
        self._note_locked(extent, view.address + extent.file_offset, undo)

    def _copy_all(self, extents: Sequence[Extent]) -> None:
        errors: list[str] = []
        queue = iter(extents)

        def copy() -> None:
            try:
                for extent in self._until_stopped(queue):
                    if not errors:
                        self._lock_a_copy(extent)
            except (AimdoError, OSError) as error:
                errors.append(str(error))

        with side_by_side(copy, min(_COPYING_THREADS, len(extents))):
            pass
        if errors:
            log.warning("PagedQuant cannot pin more RAM (%s), so streaming will be slower.", errors[0])

    def _lock_a_copy(self, extent: Extent) -> None:
        """Fills ordinary RAM, and locks it afterwards.

        The driver would take ten times as long to allocate pinned RAM, and hold up the steps meanwhile.
        """
        if not self._budget.can_spare(extent.size):
            raise AimdoError("the machine has run short of it")
        self._make_way(extent)
        span = round_up(extent.lead(0) + extent.size + 1, max(SECTOR, mmap.PAGESIZE))
        base = address_space.allocate(span)
        address = base + extent.lead(0)
        short = self._chores.surplus is not None
        spare_cache = short and not extent.was_cached
        with contextlib.ExitStack() as unless_locked:
            unless_locked.callback(address_space.release, base, span)
            for start, size in _pieces(extent):
                if self._stopping:
                    return
                direct = spare_cache and not extent.is_cached(start, size)
                (extent.read_past_cache if direct else extent.read)(address + start, start, size)
            self._backend.lock(base, span, read_only=False)
            unless_locked.pop_all()
        self._budget.note_copied(extent.size)

        def undo() -> None:
            self._backend.unlock(base)
            address_space.release(base, span)
            self._budget.note_copied(-extent.size)

        self._note_locked(extent, address, undo)
        extent.was_cached = False  # Nothing reads the file's pages now, so the system will let them go.
        if short:
            extent.uncache()

    def _note_locked(self, extent: Extent, address: int, undo: Callable[[], None]) -> None:
        self._undo[extent] = undo
        self._read_ahead.discard(extent)
        extent.locked_address = address


def _absent(chores: Chores) -> list[Extent]:
    return [extent for extent in (*chores.lock, *chores.cache) if not extent.seems_in_ram()]


def _pieces(extent: Extent) -> Iterator[tuple[int, int]]:
    return (
        (start, min(_READ_AT_ONCE, extent.size - start)) for start in range(0, extent.size, _READ_AT_ONCE)
    )
