"""How much RAM there is, and how much of it may be locked."""

from __future__ import annotations

import contextlib
import functools
import sys
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import psutil

from .policy.tiers import Room

GIB = 1 << 30
# The system also caches programs and libraries, and would drop weights to bring those back. A step runs only
# a small part of them, and each byte that is left here is read from the disk on every step.
_LEFT_OF_CACHE = GIB // 4
# A whole prompt runs more of them. Once the RAM is full, the system has to search the locked pages for one
# that it can drop, and reads into the cache slow to a fraction of the disk's rate.
_LEFT_BETWEEN_STEPS = GIB // 2


class _Controller(NamedTuple):
    """The memory controller of one version of cgroups: its name, two files, and two lines of memory.stat."""

    name: str
    limit: str
    usage: str
    cache: str
    shared: str


_CONTROLLERS = (
    _Controller("", "memory.max", "memory.current", "file", "shmem"),
    _Controller("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache", "total_shmem"),
)
# Version 1 writes "no limit" as a number near 2**63.
_UNLIMITED = 1 << 60


def container_ram(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> tuple[int, int] | None:
    """Available and total bytes under the limits of a container or a service, which psutil does not see."""
    limits = []
    for folder, controller in _limited_groups(root, membership):
        with contextlib.suppress(OSError, ValueError):
            limit, usage = (int((folder / name).read_text()) for name in (controller.limit, controller.usage))
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            # Shared memory counts as cache, but cannot be dropped.
            cache = int(stat.get(controller.cache, 0)) - int(stat.get(controller.shared, 0))
            limits.append((max(0, limit - usage + cache), limit))
    return (min(free for free, _ in limits), min(total for _, total in limits)) if limits else None


@functools.cache
def _limited_groups(root: Path, membership: Path) -> list[tuple[Path, _Controller]]:
    """Those of this process's group and the groups above it that have a limit. They are looked for once."""
    try:
        paths = dict(line.split(":", 2)[1:] for line in membership.read_text().splitlines())
    except (OSError, ValueError):
        return []
    groups = []
    for controller in _CONTROLLERS:
        own = Path(paths.get(controller.name, "").lstrip("/"))
        for folder in (root / controller.name / group for group in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such group here, or a limit of "max"
                if int((folder / controller.limit).read_text()) < _UNLIMITED:
                    groups.append((folder, controller))
    return groups


def system_ram() -> tuple[int, int]:
    """Available and total bytes. The page cache counts as available."""
    machine = psutil.virtual_memory()
    available, total = container_ram() or (machine.available, machine.total)
    return min(available, machine.available), min(total, machine.total)


class LockBudget:
    """The RAM that all pagers may use, and the count of what they lock. Too much of that starves the machine.

    `limit` bounds what is locked, and `ram` all that is held of files, locked or cached.
    """

    def __init__(self, limit: int | None = None, ram: int | None = None) -> None:
        self._limit = limit
        self._ram = ram
        self._guard = threading.RLock()  # the collector may close a pager at any moment
        #: The bytes that are locked, or about to be.
        self.used = 0
        #: The part of it that is copies, and so already missing from the available RAM.
        self.copied = 0
        #: The bytes of merged weights in RAM, of all models. They too are missing from the available RAM.
        self.merged = 0
        #: RAM that merged weights are about to fill, and that the system still counts as available.
        self.promised = 0

    def limit(self) -> int:
        """0 forbids pinned memory altogether."""
        if self._limit is not None:
            return self._limit
        # Windows refuses to lock more than half of the RAM.
        return int(system_ram()[1] * (0.4 if sys.platform == "win32" else 0.8))

    def pins(self) -> int:
        """The part of the limit that the application leaves to the pagers now."""
        return self.limit()

    def kept_free(self) -> int:
        """The available RAM that locking never takes."""
        return 2 * GIB

    def slack(self) -> int:
        """The part of the RAM for files that is worth taking only for bytes that every step reads."""
        return _LEFT_BETWEEN_STEPS if self._ram is None else 0

    def make_room(self, size: int) -> None:
        """Asks the application for its idle pins, so that `size` bytes in all can be locked."""

    def scratch_folder(self) -> Path:
        """Where weights go that have no file and no room in RAM."""
        return Path(tempfile.gettempdir())

    def measure(self) -> Room:
        # Locked pages of a file still count as page cache, and so as available.
        usable = system_ram()[0] + self.copied - self.promised
        ram = usable - _LEFT_OF_CACHE if self._ram is None else min(self._ram, usable - _LEFT_OF_CACHE)
        return Room(max(0, ram), max(0, min(ram, usable - self.kept_free())), self.pins())

    def room(self) -> int:
        """How much more may be locked now."""
        return max(0, min(self.measure()) - self.used)

    def can_spare(self, size: int) -> bool:
        """A last look before a copy is made, since others may have taken the RAM after it was shared out.

        It asks for only half of the margin, because the copies are planned right up to the whole of it.
        """
        return system_ram()[0] - self.promised - size >= self.kept_free() // 2

    def charge(self, size: int) -> None:
        """A negative size refunds."""
        with self._guard:
            self.used += size

    def note_copied(self, size: int) -> None:
        with self._guard:
            self.copied += size

    def note_merged(self, size: int) -> None:
        with self._guard:
            self.merged += size

    def note_promised(self, size: int) -> None:
        with self._guard:
            self.promised += size


DEFAULT_LOCK_BUDGET = LockBudget()
