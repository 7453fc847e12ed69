"""Where a block's bytes live while they are not on the device."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from .errors import ReadError
from .policy.pages import round_up
from .vbar import ALIGNMENT


class OpenFile(Protocol):
    path: Path

    def fileno(self) -> int: ...


class Extent:
    """`size` bytes of RAM at `address`, kept alive by `owner`. If they map a file, it is named too."""

    def __init__(
        self, address: int, size: int, owner: object, file: OpenFile | None = None, file_offset: int = 0
    ) -> None:
        self.address = address
        self.size = size
        self.owner = owner
        self.file = file
        self.file_offset = file_offset
        #: Where the same bytes lie pinned, or 0.
        self.locked_address = 0

    def read(self, target: int, start: int, size: int) -> None:
        """Copies part of the extent to RAM at `target`. Several threads may read at once."""
        if self.file is None or not hasattr(os, "preadv"):
            # Windows lets nobody shorten a mapped file, so its mapping is safe to touch.
            ctypes.memmove(target, self.address + start, size)
            return
        rest = memoryview((ctypes.c_char * size).from_address(target))
        position = self.file_offset + start
        while rest:
            try:
                count = os.preadv(self.file.fileno(), [rest], position)
            except OSError as error:
                raise ReadError(
                    f"{self.file.path} could not be read ({error.strerror}). Check its disk, and run again."
                ) from error
            if not count:
                raise ReadError(f"{self.file.path} was shortened while it was being read. Load it again.")
            rest, position = rest[count:], position + count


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
