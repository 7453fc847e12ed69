"""The threads that read, write and lock in the background."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

READING, WRITING, CLOSING = "paged-quant-read", "paged-quant-write", "paged-quant-close"
RAM, FETCHING = "paged-quant-ram", "paged-quant-fetch"

_helping = threading.local()


@contextlib.contextmanager
def as_a_worker() -> Iterator[None]:
    """For a thread that does a piece of the workers' work itself."""
    before, _helping.now = getattr(_helping, "now", False), True
    try:
        yield
    finally:
        _helping.now = before


def is_worker() -> bool:
    """By the thread's name, which it has before any code runs on it, a finalizer's included."""
    name = threading.current_thread().name
    return getattr(_helping, "now", False) or name.startswith((READING, WRITING, RAM, FETCHING))


def run_off_workers(action: Callable[[], None]) -> None:
    """Runs something that waits for the workers: here, unless this is one of them.

    The collector may close a pager on any thread, even inside a read that the closing must wait for.
    """
    if is_worker():
        threading.Thread(target=action, name=CLOSING, daemon=True).start()
    else:
        action()
