"""How much RAM the weights may take, and how much of it may be locked."""

from __future__ import annotations

import sys
import tempfile
import threading
from pathlib import Path

from ..backends import machine
from ..policy.ram import Room

GIB = 1 << 30
#: The available RAM that weights leave alone. The system caches programs there. With less, it has to search
#: the locked pages for one that it can drop, and reads into the cache slow to a fraction of the disk's rate.
#: Free RAM wavers, so a shortage that is smaller than this is not acted on either.
MARGIN = 768 << 20


class LockBudget:
    """The RAM that all pagers may use, and the count of what they lock. Too much of that starves the machine.

    `limit` bounds what is locked, and `ram` all that is held of files, locked or cached.
    """

    def __init__(self, limit: int | None = None, ram: int | None = None) -> None:
        self._limit = limit
        self._ram = ram
        #: The bytes that are locked, or about to be. Only the RAM thread changes this and the next.
        self.used = 0
        #: The part of it that is copies, and so already missing from the available RAM.
        self.copied = 0
        self._counting = threading.RLock()  # a finalizer counts too, and may run at any moment
        #: The bytes of merged weights in RAM, of all models. They too are missing from the available RAM.
        self.merged = 0
        #: RAM that merged weights are about to fill, and that the system still counts as available.
        self.promised = 0

    def limit(self) -> int:
        """0 forbids pinned memory altogether."""
        if self._limit is not None:
            return self._limit
        # Windows refuses to lock more than half of the RAM.
        return int(machine.system_ram()[1] * (0.4 if sys.platform == "win32" else 0.8))

    def pins(self) -> int:
        """The part of the limit that the application leaves to the pagers now."""
        return self.limit()

    def kept_free(self) -> int:
        """The available RAM that locking never takes."""
        return 2 * GIB

    def make_room(self, size: int) -> None:
        """Asks the application for its idle pins, so that `size` bytes in all can be locked.

        It is called on the thread that steps, never on the RAM thread.
        """

    def scratch_folder(self) -> Path:
        """Where weights go that have no file and no room in RAM."""
        return Path(tempfile.gettempdir())

    def measure(self) -> Room:
        # Locked pages of a file still count as page cache, and so as available.
        usable = machine.system_ram()[0] + self.copied - self.promised
        cap = usable if self._ram is None else self._ram
        # A streamed byte that gets no RAM is read from the disk on every step, so it may use some margin.
        ram, for_streamed, lockable = (
            max(0, min(cap, usable - left)) for left in (MARGIN, MARGIN // 3, self.kept_free())
        )
        return Room(ram, for_streamed, lockable, self.pins())

    def room(self) -> int:
        """How much more may be locked now."""
        room = self.measure()
        return max(0, min(room.lockable, room.pins) - self.used)

    def can_spare(self, size: int) -> bool:
        """A last look before a copy is made, since others may have taken the RAM after it was shared out."""
        return machine.system_ram()[0] - self.promised - size >= self.kept_free() - MARGIN

    def charge(self, size: int) -> None:
        """A negative size refunds."""
        self.used += size

    def note_merged(self, size: int) -> None:
        with self._counting:
            self.merged += size

    def note_promised(self, size: int) -> None:
        with self._counting:
            self.promised += size


DEFAULT_LOCK_BUDGET = LockBudget()
