"""Makes a small Linux machine of a big one: little RAM, and files that have to come from the disk."""

from __future__ import annotations

import mmap
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

_CONFINED = Path(__file__).with_name("confined")
_PIECE = 4 << 20


@contextmanager
def limited_ram(group: Path, size: int) -> Iterator[dict[str, str]]:
    """The environment for one server that is to have `size` bytes, its files' cache included.

    `group` is made and removed again. Its parent must be a control group with the memory controller.
    """
    group.mkdir()
    try:
        version_2 = (group / "memory.max").exists()
        (group / ("memory.max" if version_2 else "memory.limit_in_bytes")).write_text(str(size))
        if (no_swap := group / ("memory.swap.max" if version_2 else "memory.swappiness")).exists():
            no_swap.write_text("0")
        path = os.pathsep.join(filter(None, [str(_CONFINED), os.getenv("PYTHONPATH")]))
        yield {"PYTHONPATH": path, "BENCHMARK_GROUP": str(group), "BENCHMARK_RAM": str(size)}
    finally:
        group.rmdir()


def chill(path: Path) -> None:
    """Drops a file from the system's cache."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_rate(path: Path, most: int = 4 << 30, threads: int = 8) -> float:
    """Bytes a second, in direct reads of a file's start."""
    size = min(most, path.stat().st_size)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read(first: int) -> int:
        aligned = mmap.mmap(-1, _PIECE)
        return sum(
            os.preadv(descriptor, [aligned], at) for at in range(first * _PIECE, size, threads * _PIECE)
        )

    try:
        start = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(read, range(threads))) / (time.perf_counter() - start)
    finally:
        os.close(descriptor)
