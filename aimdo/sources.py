"""Where a block's bytes live while they are not on the device."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

from .backends import file_calls
from .files import OpenFile, reads_of
from .policy.pages import round_up
from .policy.ram import Tier
from .vbar import ALIGNMENT


class Extent:
    """`size` bytes of RAM at `address`, kept alive by `owner`. If they map a file, it is named too.

    Such a file is read, and its mapping is never touched. Several threads may read at once.
    RAM that `is_borrowed` is locked only as a copy, since its owner may lock it or its neighbours too.
    """

    def __init__(
        self,
        address: int,
        size: int,
        owner: object,
        file: OpenFile | None = None,
        file_offset: int = 0,
        is_borrowed: bool = False,
    ) -> None:
        self.address = address
        self.size = size
        self.owner = owner
        self.file = file
        self.file_offset = file_offset
        self.is_borrowed = is_borrowed
        #: Whether locking it takes RAM that the system could otherwise use.
        self.costs_ram = is_borrowed or file is not None
        self._reads = None if file is None else reads_of(file)
        self._shows_cache = self._reads is not None and self._reads.shows_cache
        #: Where the bytes are meant to wait. Locking follows in the background.
        self.tier = Tier.CACHED
        #: Where the same bytes lie pinned, or 0.
        self.locked_address = 0
        #: Whether that address lies in a mapping of the file.
        self.is_locked_in_file = False
        #: Whether the system's cache had the bytes when we last read them or looked.
        self.was_cached = False
        #: Set while the bytes are still on their way from the device. It returns when they are here.
        self.finish_writing: Callable[[], None] | None = None

    def wait(self) -> None:
        """Before the bytes are read in any other way than by `read`."""
        if (finish := self.finish_writing) is not None:
            finish()

    def read(self, target: int, start: int, size: int) -> None:
        """Copies part of the extent to RAM at `target`."""
        if self._reads is None:
            self.wait()
            ctypes.memmove(target, self.address + start, size)
        else:
            self._reads.read(target, self.file_offset + start, size)
            self.was_cached |= start + size == self.size

    def read_past_cache(self, target: int, start: int, size: int) -> None:
        """The same, leaving the system's cache alone. `target` lies `lead(start)` into whole sectors."""
        if self._reads is None:
            self.read(target, start, size)
        else:
            self._reads.read_past_cache(target, self.file_offset + start, size)

    def lead(self, start: int) -> int:
        """How far into a sector of its file a byte lies."""
        return 0 if self._reads is None else (self.file_offset + start) % file_calls.SECTOR

    def is_cached(self, start: int, size: int) -> bool:
        """Whether reading these bytes is known to need no disk."""
        return self._reads is None or (
            self._shows_cache and file_calls.cached_bytes(self.address + start, size) == size
        )

    def cached_bytes(self) -> int:
        """As far as the system says."""
        return file_calls.cached_bytes(self.address, self.size) if self._shows_cache else 0

    def seems_in_ram(self) -> bool:
        """Goes by one page, or where the system does not say, by what was last done to the extent."""
        if self._reads is None or self.locked_address:
            return True
        if self._shows_cache:
            self.was_cached = self.is_cached(self.size // 2, 1)
        return self.was_cached

    def allow_guesses(self, allowed: bool) -> None:
        """Whether the system may cache more of the extent's file than is read."""
        if self._reads is not None:
            self._reads.allow_guesses(allowed)

    def uncache(self) -> None:
        """Offers the system the RAM in which it has cached the extent."""
        self.was_cached = False
        if self._reads is not None and self.size:
            self._reads.uncache(self.file_offset, self.size)


class Block:
    """The extents that one operation needs together. They lie at the same offsets wherever the block is."""

    def __init__(self, name: str, extents: Sequence[Extent], streamable: bool = True) -> None:
        self.name = name
        #: False for a block that is of use only while resident, such as a table read by the row.
        self.streamable = streamable
        self.parts: list[tuple[int, Extent]] = []
        self.size = 0
        for extent in extents:
            self.parts.append((self.size, extent))
            self.size += round_up(extent.size, ALIGNMENT)
        #: The compute time of one use, in any unit that all blocks share. Until it is known, the size.
        self.work = self.size

    def wait(self) -> None:
        """Returns when its bytes are no longer on their way from the device."""
        for _, extent in self.parts:
            extent.wait()

    def take_extents_of(self, other: Block) -> None:
        """Those that both have, so that their RAM stays locked. The other block is no longer to be paged."""
        theirs = {(extent.address, extent.size): extent for _, extent in other.parts}
        self.parts = [(offset, theirs.pop((own.address, own.size), own)) for offset, own in self.parts]

    def has_sources_of(self, other: Block) -> bool:
        mine, others = ([(part.address, part.size) for _, part in each.parts] for each in (self, other))
        return mine == others
