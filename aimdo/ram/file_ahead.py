"""Reads a file into the system's cache before any pager knows of it."""

from __future__ import annotations

import weakref

from ..backends import get_backend
from ..files import OpenFile
from ..policy.ram import Need
from ..sources import Extent
from .budget import LockBudget
from .client import RamClient
from .owner import Use

# RAM is handed out by the extent, so a file that does not fit whole is cut into parts that may.
_PART = 64 << 20


class FileAhead:
    """It waits in the queue for RAM like a model that was just loaded, and is read while another works.

    `address` is where the file is mapped. The reading stops when this is closed or dropped.
    """

    def __init__(self, file: OpenFile, address: int, size: int, budget: LockBudget) -> None:
        uses = [
            Use(Extent(address + start, min(_PART, size - start), file, file, start), Need.TO_FILL, start)
            for start in range(0, size, _PART)
        ]
        # The pager that follows decides what to lock, once it knows which layers are streamed.
        client = RamClient(get_backend("cpu"), budget, uses, locks_in_place=False)
        self.close = weakref.finalize(self, client.close)
        self.close.atexit = False
