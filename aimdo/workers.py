"""The threads that read and lock in the background."""

from __future__ import annotations

import threading
from collections.abc import Callable

READING, LOCKING, CLOSING = "paged-quant-read", "paged-quant-lock", "paged-quant-close"


def run_off_workers(action: Callable[[], None]) -> None:
    """Runs something that waits for the workers: here, unless this is one of them.

    The collector may close a pager on any thread, even inside a read that the closing must wait for.
    """
    if threading.current_thread().name.startswith((READING, LOCKING)):
        threading.Thread(target=action, name=CLOSING, daemon=True).start()
    else:
        action()
