"""The pages of every VBAR on one device, and who gives way to whom."""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from .backends import Backend, DeviceLike, get_backend
from .errors import AimdoError, OutOfDeviceMemory
from .policy.pages import PageTable, choose_victims

DEFAULT_HEADROOM = 256 << 20


class Eviction(NamedTuple):
    time: float
    size: int
    cause: str


class Range(PageTable):
    """A VBAR's side of the arena. It is apart from the VBAR so that the arena keeps no VBAR alive."""

    def __init__(self, address: int, pages: int, page_size: int) -> None:
        super().__init__(pages, page_size)
        self.address = address
        self.tier = 0
        self.recency = 0
        #: Every stream that may have work queued on these pages.
        self.streams: set[int] = set()
        #: Called with the lowest address of the pages that are about to be unmapped.
        self.before_unmap: Callable[[int], None] = lambda _: None
        self.evicted_pages = 0
        self.evictions: deque[Eviction] = deque(maxlen=16)

    @property
    def rank(self) -> tuple[int, int]:
        return self.tier, self.recency


class Arena:
    """Callers hold `lock`, except to read counters."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.lock = threading.RLock()
        self.ranges: list[Range] = []
        #: A cap on the resident bytes of all VBARs together; None leaves it to the free memory.
        self.budget: int | None = None
        #: Free memory that a fault does not touch.
        self.headroom = DEFAULT_HEADROOM
        self._clock = itertools.count(1)

    def open(self, pages: int, page_size: int) -> Range:
        opened = Range(self.backend.reserve(pages * page_size) if pages else 0, pages, page_size)
        self.move(opened, to_front=True)
        self.ranges.append(opened)
        return opened

    def close(self, closing: Range) -> None:
        with self.lock:
            closing.pins = [0] * len(closing.pins)
            closing.watermark = 0
            self.unmap(closing, list(closing.unpinned_from(0)), None)
            if closing.address:
                self.backend.unreserve(closing.address, len(closing.pins) * closing.page_size)
            self.ranges = [other for other in self.ranges if other is not closing]

    def move(self, moved: Range, to_front: bool) -> None:
        moved.recency = next(self._clock) * (1 if to_front else -1)

    def resident_bytes(self) -> int:
        return sum(each.resident_pages * each.page_size for each in self.ranges)

    def lowest_first(self) -> list[Range]:
        return sorted(self.ranges, key=lambda each: each.rank)

    def evict(self, candidates: list[tuple[Range, int]], size: int, cause: str) -> int:
        """Frees `size` bytes, or as many as `choose_victims` finds, and returns how many."""
        return sum(
            self.unmap(victim, pages, cause) for victim, pages in choose_victims(candidates, size).items()
        )

    def unmap(self, victim: Range, pages: list[int], cause: str | None) -> int:
        """Frees unpinned pages, given from the top down. With a cause, it is an eviction."""
        if not pages:
            return 0
        victim.before_unmap(victim.address + min(pages) * victim.page_size)
        self.backend.fence(victim.streams | {self.backend.copy_stream})
        freed = 0
        for page in pages:
            if victim.generations[page]:  # the collector may have closed the victim meanwhile
                self.backend.unmap(victim.address + page * victim.page_size, victim.page_size)
                victim.note_unmapped(page)
                freed += 1
                if cause:
                    victim.watermark = min(victim.watermark, page)
        if cause:
            victim.evicted_pages += freed
            victim.evictions.append(Eviction(time.time(), freed * victim.page_size, cause))
        return freed * victim.page_size

    def map(self, owner: Range, span: range) -> bool:
        """Makes all of `span` resident, at the cost of what it outranks, or none that was not."""
        missing = [page for page in span if not owner.generations[page]]
        if not missing:
            return True
        outranked = [(other, 0) for other in self.lowest_first() if other.rank < owner.rank]
        outranked.append((owner, span.stop))

        shortfall = len(missing) * owner.page_size - self._room()
        victims = choose_victims(outranked, shortfall)
        if sum(victim.page_size * len(pages) for victim, pages in victims.items()) < shortfall:
            return False
        for victim, pages in victims.items():
            self.unmap(victim, pages, "another model")

        complete = False
        try:
            complete = all(self._map_page(owner, page, outranked) for page in missing)
        finally:
            if not complete:
                self.unmap(owner, [page for page in missing if owner.generations[page]], None)
        return complete

    def _map_page(self, owner: Range, page: int, outranked: list[tuple[Range, int]]) -> bool:
        while True:
            try:
                self.backend.map(owner.address + page * owner.page_size, owner.page_size)
            except OutOfDeviceMemory:  # another program was quicker
                if not self.evict(outranked, owner.page_size, "out of memory"):
                    return False
            else:
                owner.note_mapped(page)
                return True

    def allocate(self, size: int) -> int:
        """Memory outside the VBARs, at the cost of any page that is neither pinned nor under a floor."""
        with self.lock:
            everyone = [(each, 0) for each in self.lowest_first()]
            free = self.backend.memory()[0]
            if size > free + self.resident_bytes():  # no eviction would be enough
                everyone = []
            # Windows spills to RAM where Linux fails, so the room is made before asking.
            self.evict(everyone, size + self.headroom - free, "room for a tensor")
            while True:
                try:
                    return self.backend.allocate(size)
                except OutOfDeviceMemory:
                    if not self.evict(everyone, size, "out of memory"):
                        raise

    def _room(self) -> int:
        room = self.backend.memory()[0] - self.headroom
        return room if self.budget is None else min(room, self.budget - self.resident_bytes())

    def audit(self) -> int:
        for each in self.ranges:
            if problem := each.imbalance():
                raise AimdoError(f"the books of the VBAR at {each.address:#x} do not balance: {problem}")
        return self.resident_bytes()


_arenas: dict[Backend, Arena] = {}


def get_arena(device: DeviceLike) -> Arena:
    backend = get_backend(device)
    return _arenas.get(backend) or _arenas.setdefault(backend, Arena(backend))


def all_arenas() -> list[Arena]:
    return list(_arenas.values())


def set_device_budget(device: DeviceLike, size: int | None) -> None:
    """Caps the resident bytes of all VBARs on a device together. None lifts the cap."""
    arena = get_arena(device)
    with arena.lock:
        arena.budget = size
        if size is not None:
            arena.evict([(each, 0) for each in arena.lowest_first()], arena.resident_bytes() - size, "budget")
