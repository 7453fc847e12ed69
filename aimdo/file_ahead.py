"""Reads a file into the system's cache before any pager knows of it."""

from __future__ import annotations

import weakref

from .backends import get_backend
from .files import OpenFile
from .locking import Locker
from .policy.tiers import Need
from .ram import LockBudget
from .ram_arbiter import Holding, arbiter_of_ram
from .sources import Extent

# RAM is handed out by the extent, so a file that does not fit whole is cut into parts that may.
_PART = 64 << 20


class FileAhead:
    """It waits in the queue for RAM like a model that was just loaded, and is read while another works.

    `address` is where the file is mapped. The reading stops when this is closed or dropped.
    """

    def __init__(self, file: OpenFile, address: int, size: int, budget: LockBudget) -> None:
        self._extents = [
            Extent(address + start, min(_PART, size - start), file, file, start)
            for start in range(0, size, _PART)
        ]
        # The pager that follows decides what to lock, once it knows which layers are streamed.
        self.locker = Locker(get_backend("cpu"), budget)
        self.locker.in_place = False
        self._arbiter = arbiter_of_ram(budget)
        self._tenant = self._arbiter.admit(self.locker, self._holdings)
        self.close = weakref.finalize(self, self.locker.close)
        self.close.atexit = False

    def _holdings(self) -> list[Holding]:
        extents = self._extents if self.close.alive else []
        return [Holding(extent, Need.TO_FILL, position) for position, extent in enumerate(extents)]
