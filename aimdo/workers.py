"""The threads that read, write and lock in the background."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

READING, LOCKING, CLOSING = "paged-quant-read", "paged-quant-lock", "paged-quant-close"
WRITING = "paged-quant-write"

_helping = threading.local()


@contextlib.contextmanager
def as_a_worker() -> Iterator[None]:
    """For a thread that does a piece of the workers' work itself."""
    before, _helping.now = getattr(_helping, "now", False), True
    try:
        yield
    finally:
        _helping.now = before


def run_off_workers(action: Callable[[], None]) -> None:
    """Runs something that waits for the workers: here, unless this is one of them.

    The collector may close a pager on any thread, even inside a read that the closing must wait for.
    """
    if getattr(_helping, "now", False) or threading.current_thread().name.startswith(
        (READING, LOCKING, WRITING)
    ):
        threading.Thread(target=action, name=CLOSING, daemon=True).start()
    else:
        action()


@contextlib.contextmanager
def side_by_side(work: Callable[[], None], count: int) -> Iterator[None]:
    """Runs `work` on `count` threads beside the body, and then waits for them.

    They are plain threads, because a pool would finish all its work before the process could end.
    """
    threads = [threading.Thread(target=work, name=LOCKING, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        for thread in threads:
            thread.join()
