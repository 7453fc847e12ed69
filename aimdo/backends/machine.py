"""How much RAM the machine, or the container, has."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import NamedTuple

import psutil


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
