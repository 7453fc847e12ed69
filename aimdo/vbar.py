"""A model's virtual address range, whose pages come and go while its addresses stay."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable

from .arena import Eviction, all_arenas, get_arena
from .backends import DeviceLike
from .errors import UnsupportedDevice
from .policy.pages import round_up
from .workers import run_off_workers

PAGE_SIZE = 32 << 20
ALIGNMENT = 512

Signature = tuple[int, ...]
Allocation = tuple["ModelVBAR", int, int]


class ModelVBAR:
    """Reserves `size` bytes of address space on `device`, and no memory.

    The newest or last prioritized VBAR outranks the others of its tier, and within one, low addresses
    outrank high ones. All methods may be called from any thread.
    """

    def __init__(self, size: int, device: DeviceLike, page_size: int = PAGE_SIZE) -> None:
        if size < 0:
            raise ValueError(f"a VBAR's size cannot be negative, but is {size}")
        self._arena = get_arena(device)
        backend = self._arena.backend
        if size and not backend.granularity:
            raise UnsupportedDevice(f"{backend.device} has no virtual memory management")
        if page_size <= 0 or page_size % (backend.granularity or 1):
            raise ValueError(f"page_size on {backend.device} must be a multiple of {backend.granularity}")
        with self._arena.lock:
            self._range = self._arena.open(round_up(size, page_size) // page_size, page_size)
        self.device = backend.device
        self.page_size = page_size
        self.base_addr = self._range.address
        self.max_size = size
        self.offset = 0
        self._close = weakref.finalize(
            self, run_off_workers, functools.partial(self._arena.close, self._range)
        )
        self._close.atexit = False  # by then the driver may be gone, and the process frees everything

    def close(self) -> None:
        """Frees the pages and the addresses now, rather than when the VBAR is collected."""
        if self._close.alive:
            self._arena.close(self._range)
            self._close.detach()

    def on_unmap(self, notify: Callable[[int], None]) -> None:
        """`notify` gets the lowest address of the pages that are about to go, and may still read them."""
        self._range.before_unmap = notify

    def alloc(self, size: int) -> Allocation:
        if size < 0:
            raise ValueError(f"cannot allocate {size} bytes")
        with self._arena.lock:
            start = round_up(self.offset, ALIGNMENT)
            if start + size > self.max_size:
                raise MemoryError(
                    f"{size} bytes do not fit: {self.offset} of the VBAR's {self.max_size} are taken"
                )
            self.offset = start + size
        return self, self.base_addr + start, size

    def fault(self, address: int, size: int) -> Signature | None:
        """Maps and pins the pages. None above the watermark or when memory is short.

        If the signature differs from the last one for these bytes, they were lost: fill them again.
        """
        books, span = self._range, self._span(address, size)
        with self._arena.lock:
            if (span and span.stop > books.watermark) or not self._arena.map(books, span):
                return None
            for page in span:
                books.pins[page] += 1
            books.streams.add(self._arena.backend.current_stream())
            return tuple(books.generations[span.start : span.stop])

    def unpin(self, address: int, size: int) -> None:
        """Releases one pin. Work already queued on the current stream may go on using the pages."""
        books, span = self._range, self._span(address, size)
        with self._arena.lock:
            if not all(books.pins[span.start : span.stop]):
                raise ValueError(f"{size} bytes at {address:#x} are not pinned")
            for page in span:
                books.pins[page] -= 1
            books.streams.add(self._arena.backend.current_stream())
            if span.stop > books.watermark:
                self._trim("watermark")

    def prioritize(self) -> None:
        """Outranks every other VBAR of its tier, and lifts the watermark."""
        with self._arena.lock:
            self._arena.move(self._range, to_front=True)
            self._range.watermark = self.get_nr_pages()

    def deprioritize(self) -> None:
        with self._arena.lock:
            self._arena.move(self._range, to_front=False)

    def set_tier(self, tier: int) -> None:
        """A higher tier outranks a lower one whatever was prioritized last. The default is 0."""
        self._range.tier = tier

    def set_watermark(self, size: int, cause: str = "watermark") -> None:
        """Frees the pages above `size` bytes, floor or not; pinned ones go when they are unpinned."""
        with self._arena.lock:
            self._range.watermark = self._whole_pages(size)
            self._trim(cause)

    def set_watermark_limit(self, size: int) -> None:
        """No eviction takes the pages below `size` bytes."""
        self._range.floor = self._whole_pages(size + self.page_size - 1)

    def free_memory(self, size: int, cause: str = "requested") -> int:
        """Evicts from the top, down to the floor at most, and returns the bytes freed."""
        with self._arena.lock:
            return self._arena.evict([(self._range, 0)], size, cause)

    def loaded_size(self) -> int:
        return self._range.resident_pages * self.page_size

    def loaded_size_gauge(self) -> Callable[[], int]:
        """`loaded_size` as a function that does not keep the VBAR alive."""
        books = self._range
        return lambda: books.resident_pages * books.page_size

    def get_nr_pages(self) -> int:
        return len(self._range.pins)

    def get_watermark(self) -> int:
        """In pages."""
        return self._range.watermark

    def get_residency(self) -> list[int]:
        """Each page's flags: 1 resident, 2 pinned."""
        return self._range.flags()

    @property
    def rank(self) -> tuple[int, int]:
        """Of two VBARs on a device, the one with the lower rank gives way."""
        return self._range.rank

    @property
    def evicted_pages(self) -> int:
        return self._range.evicted_pages

    def recent_evictions(self) -> list[Eviction]:
        return list(self._range.evictions)

    def _whole_pages(self, size: int) -> int:
        return max(0, min(int(size) // self.page_size, self.get_nr_pages()))

    def _trim(self, cause: str) -> None:
        books, watermark = self._range, self._range.watermark
        self._arena.unmap(books, list(books.unpinned_from(watermark)), cause)

    def _span(self, address: int, size: int) -> range:
        offset = address - self.base_addr
        if not self._close.alive:
            raise ValueError("the VBAR is closed")
        if offset < 0 or size < 0 or offset + size > self.get_nr_pages() * self.page_size:
            raise ValueError(f"{size} bytes at {address:#x} lie outside the VBAR")
        return self._range.span(offset, size)


def vbar_fault(alloc: Allocation) -> Signature | None:
    vbar, address, size = alloc
    return vbar.fault(address, size)


def vbar_unpin(alloc: Allocation) -> None:
    vbar, address, size = alloc
    vbar.unpin(address, size)


def vbar_signature_compare(a: Signature | None, b: Signature | None) -> bool:
    """True if the bytes are still those that were written under the other signature."""
    return a is not None and a == b


def vbars_reset_watermark_limits() -> None:
    for arena in all_arenas():
        with arena.lock:
            for books in arena.ranges:
                books.floor = 0


def vbars_analyze(device: DeviceLike | None = None) -> int:
    """Checks the books of one device, or of all, and returns the resident bytes."""
    resident = 0
    for arena in all_arenas() if device is None else [get_arena(device)]:
        with arena.lock:
            resident += arena.audit()
    return resident
