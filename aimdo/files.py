"""Reads a file at any position from any thread. A failing disk is then an error, and not a crash."""

from __future__ import annotations

import contextlib
import logging
import weakref
from pathlib import Path
from typing import Protocol

from .backends import file_calls
from .backends.file_calls import SECTOR
from .errors import ReadError
from .policy.pages import round_up

log = logging.getLogger("paged_quant")

# Windows counts a read's bytes in 32 bits.
_LARGEST_READ = 1 << 30


class OpenFile(Protocol):
    path: Path

    def fileno(self) -> int: ...


class FileReads:
    """Reads one file through handles of its own, so that a read may outlast the file's owner."""

    def __init__(self, file: OpenFile) -> None:
        self._path = file.path
        try:
            self._cached = self._open(file, direct=False)
        except OSError as error:
            raise self._failure(error) from error
        self.shows_cache = file_calls.shows_cache(self._cached)
        self._guesses = True
        self._direct: int | None = None
        try:
            self._direct = self._open(file, direct=True)
        except OSError as error:
            log.debug("PagedQuant reads %s through the system's cache alone: %s.", self._path, error)

    def read(self, target: int, position: int, size: int) -> None:
        try:
            self._read(self._cached, target, position, size, size)
        except OSError as error:
            raise self._failure(error) from error

    def read_past_cache(self, target: int, position: int, size: int) -> None:
        """`target` lies as far into a sector as `position`. The rest of the first and last is overwritten."""
        if (direct := self._direct) is not None:
            lead = position % SECTOR
            try:
                return self._read(
                    direct, target - lead, position - lead, lead + size, round_up(lead + size, SECTOR)
                )
            except OSError as error:
                self.read(target, position, size)
                # The ordinary read worked, so it is the file system or the target that refuses direct ones.
                log.info("PagedQuant reads %s through the system's cache: %s.", self._path, error)
                self._direct = None
        else:
            self.read(target, position, size)
        self.uncache(position, size)

    def uncache(self, position: int, size: int) -> None:
        with contextlib.suppress(OSError):  # It is only advice, so a refusal must not end a step.
            file_calls.uncache(self._cached, position, size)

    def allow_guesses(self, allowed: bool) -> None:
        """Left to guess, the system caches more than is read. That is faster, but pushes other bytes out."""
        if allowed != self._guesses:
            self._guesses = allowed
            with contextlib.suppress(OSError):
                file_calls.allow_guesses(self._cached, allowed)

    def _open(self, file: OpenFile, direct: bool) -> int:
        handle = file_calls.reopen(file.fileno(), direct)
        weakref.finalize(self, file_calls.close, handle).atexit = False
        return handle

    def _read(self, handle: int, target: int, position: int, needed: int, asked: int) -> None:
        done = 0
        while done < needed:
            count = file_calls.read(handle, target + done, position + done, min(asked - done, _LARGEST_READ))
            if not count:
                raise ReadError(f"{self._path} was shortened while it was being read. Load it again.")
            done += count

    def _failure(self, error: OSError) -> ReadError:
        return ReadError(f"{self._path} could not be read ({error.strerror}). Check its disk, and run again.")


# The key is an id, so that a file need not be hashable. No id is reused too early, because the extents that
# keep an entry alive keep its file alive too.
_opened: weakref.WeakValueDictionary[int, FileReads] = weakref.WeakValueDictionary()


def reads_of(file: OpenFile) -> FileReads:
    return _opened.get(id(file)) or _opened.setdefault(id(file), FileReads(file))
