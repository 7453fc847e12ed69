"""Helper threads that bring extents into RAM, so that the RAM thread never waits for a disk."""

from __future__ import annotations

import contextlib
import mmap
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..backends import address_space
from ..backends.file_calls import SECTOR
from ..errors import AimdoError
from ..policy.pages import round_up
from ..policy.ram import Tier
from ..sources import Extent
from ..workers import FETCHING
from . import thread
from .budget import LockBudget
from .locks import TINY, FileView, Span

_READ_AT_ONCE = 4 << 20
# Most of a copy's time goes to the system clearing fresh pages, which several threads do side by side. And
# where RAM is short the system reads only what is asked, so one thread leaves the disk idle half the time.
_MOST_THREADS = 4


class _Abandoned(Exception):
    """The job is no longer wanted. A later plan may want the extent again, so nothing of it is posted."""


class Job(NamedTuple):
    extent: Extent
    tier: Tier
    #: Where it is to be locked. Without one, a `LOCKED` extent is copied.
    place: Span | None
    #: Whether it is worth a copy if it cannot be locked in that place.
    may_copy: bool
    #: The jobs that its pager still wants done. Only the RAM thread changes them.
    pending: Mapping[Extent, Job]
    #: Posted to the RAM thread with the job, the RAM to lock if any, and the error if any.
    on_done: Callable[[Job, Span | None, str | None], None]

    @property
    def copies(self) -> bool:
        return self.tier is Tier.LOCKED and self.place is None

    def is_wanted(self) -> bool:
        """Asked between reads. A later plan that orders the same again does not stop the work."""
        latest = self.pending.get(self.extent)
        return latest is not None and (latest.tier, latest.copies) == (self.tier, self.copies)


@dataclass
class Orders:
    """The background's part of a plan; `policy.ram.Plan` describes the fields."""

    is_short: bool = False
    jobs: deque[Job] = field(default_factory=deque)
    drops: deque[tuple[Extent, tuple[FileView, ...]]] = field(default_factory=deque)
    spare: int = 0
    newcomers: frozenset[Extent] = frozenset()
    #: Two helpers that saw the same lack would each drop an extent for it. Nobody else takes this.
    dropping: threading.Lock = field(default_factory=threading.Lock)


class Fetcher:
    """Its public members are for the RAM thread. `on_rest` is called there when the last helper has ended."""

    def __init__(self, budget: LockBudget, on_rest: Callable[[], None]) -> None:
        self._budget = budget
        self._on_rest = on_rest
        self.orders = Orders()
        self.threads = 0

    def start(self) -> None:
        """After the orders were replaced or added to."""
        orders = self.orders
        jobs = orders.jobs.copy()
        is_wide = orders.is_short or any(job.copies and job.extent.size >= TINY for job in jobs)
        work = len(jobs) + bool(orders.spare < 0 and orders.drops)
        while self.threads < min(work, _MOST_THREADS if is_wide else 1):
            # They are plain threads, because a pool would finish all its work before the process could end.
            threading.Thread(target=self._work, name=FETCHING, daemon=True).start()
            self.threads += 1

    def keep_only(self, is_kept: Callable[[Extent], bool]) -> None:
        """Lets go of the other extents, which keep their files open."""
        old = self.orders
        self.orders = Orders(
            old.is_short,
            deque(job for job in old.jobs.copy() if is_kept(job.extent)),
            deque(drop for drop in old.drops.copy() if is_kept(drop[0])),
            old.spare,
            frozenset(filter(is_kept, old.newcomers)),
        )

    def _ended(self) -> None:
        self.threads -= 1
        self.start()  # New orders may have counted on this thread.
        if not self.threads:
            self._on_rest()

    def _work(self) -> None:
        try:
            while self._do_one(self.orders):
                pass
        finally:
            thread.post(self._ended)

    def _do_one(self, orders: Orders) -> bool:
        _make_room(orders, 0)
        try:
            job = orders.jobs.popleft()
        except IndexError:
            return False
        if job.is_wanted():
            _make_room(orders, job.extent.size if job.extent in orders.newcomers else 0)
            try:
                thread.post(job.on_done, job, self._bring(job, orders.is_short), None)
            except _Abandoned:
                pass
            except (AimdoError, OSError) as error:
                thread.post(job.on_done, job, None, str(error))
        return True

    def _bring(self, job: Job, is_short: bool) -> Span | None:
        if job.copies:
            return self._copy(job, past_cache=is_short and not job.extent.was_cached)
        if job.place is None:
            _cache(job)
        elif job.place.view is not None:
            if is_short:
                _cache(job)  # Through a mapping, the system would read its neighbours too.
            # The driver holds up every CUDA call of the process while it locks, so the pages must be there.
            if not address_space.populate(job.place.start, job.place.size) and not is_short:
                _cache(job)
        return job.place

    def _copy(self, job: Job, past_cache: bool) -> Span:
        """Fills ordinary RAM. The driver would take ten times as long to allocate pinned RAM."""
        extent = job.extent
        if not self._budget.can_spare(extent.size):
            raise AimdoError("the machine has run short of it")
        span = round_up(extent.lead(0) + extent.size + 1, max(SECTOR, mmap.PAGESIZE))
        base = address_space.allocate(span)
        address = base + extent.lead(0)
        with contextlib.ExitStack() as unless_filled:
            unless_filled.callback(address_space.release, base, span)
            for start, size in _pieces(job):
                direct = past_cache and not extent.is_cached(start, size)
                (extent.read_past_cache if direct else extent.read)(address + start, start, size)
            unless_filled.pop_all()
        return Span(base, span, address, is_copy=True)


def _make_room(orders: Orders, size: int) -> None:
    """Drops from the system's cache what no longer fits, with `size` bytes more that are about to be read."""
    with orders.dropping:
        orders.spare -= size
        while orders.spare < 0 and orders.drops:
            extent, views = orders.drops.popleft()
            if extent.tier is Tier.DISK:  # A later plan may have given it RAM again.
                # The system will not drop a page that is mapped anywhere, so our views let go of it first.
                for view in views:
                    address_space.let_go(view.address + extent.file_offset, extent.size)
                extent.uncache()
                orders.spare += extent.size - extent.cached_bytes()


def _cache(job: Job) -> None:
    scratch = np.empty(_READ_AT_ONCE, dtype=np.uint8)
    for start, size in _pieces(job):
        if not job.extent.is_cached(start, size):
            job.extent.read(scratch.ctypes.data, start, size)
    job.extent.was_cached = True


def _pieces(job: Job) -> Iterator[tuple[int, int]]:
    for start in range(0, job.extent.size, _READ_AT_ONCE):
        if not job.is_wanted():
            raise _Abandoned
        yield start, min(_READ_AT_ONCE, job.extent.size - start)
