"""How much RAM there is, and how much of it may be locked."""

from __future__ import annotations

import sys
import threading
from pathlib import Path

import psutil

GIB = 1 << 30
_CGROUP = Path("/sys/fs/cgroup")
# Limit, usage and the page cache's line in memory.stat, for cgroup versions 2 and 1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
)
_KEPT_FREE = 2 * GIB


def container_ram(root: Path = _CGROUP) -> tuple[int, int] | None:
    """Available and total bytes under a container's limit, which psutil does not see."""
    for folder, limit_name, usage_name, cache_name in _CGROUP_FILES:
        try:
            limit = int((root / folder / limit_name).read_text())
            usage = int((root / folder / usage_name).read_text())
            counters = dict(line.split() for line in (root / folder / "memory.stat").read_text().splitlines())
            return max(0, limit - usage + int(counters.get(cache_name, 0))), limit
        except (OSError, ValueError):  # no such controller, or a limit of "max"
            continue
    return None


def system_ram() -> tuple[int, int]:
    """Available and total bytes. The page cache counts as available."""
    machine = psutil.virtual_memory()
    available, total = container_ram() or (machine.available, machine.total)
    return min(available, machine.available), min(total, machine.total)


class LockBudget:
    """Counts the RAM that all pagers lock. Locked pages cannot be reclaimed, so too many starve the machine."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._guard = threading.Lock()
        self.used = 0

    def limit(self) -> int:
        """0 forbids pinned memory altogether."""
        if self._limit is not None:
            return self._limit
        # Windows refuses to lock more than half of the RAM.
        return int(system_ram()[1] * (0.4 if sys.platform == "win32" else 0.8))

    def room(self) -> int:
        """How much more may be locked now."""
        # Locked pages of a file still count as page cache, and so as available.
        return max(0, min(self.limit(), system_ram()[0] - _KEPT_FREE) - self.used)

    def charge(self, size: int) -> None:
        """A negative size refunds."""
        with self._guard:
            self.used += size


DEFAULT_LOCK_BUDGET = LockBudget()
