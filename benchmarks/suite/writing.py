"""A model's file on its way to the disk."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Writing:
    """Calls `draft` now, and the writer that it returns in the background. `wait` raises either's error."""

    def __init__(self, draft: Callable[[], Callable[[], None]]) -> None:
        self._pool = ThreadPoolExecutor(1)
        self._drafted = self._pool.submit(draft)
        self._drafted.exception()  # waits, since the draft uses the card
        self._written: Future[None] | None = None

    def start(self) -> Future[None]:
        self._written = self._written or self._pool.submit(lambda: self._drafted.result()())
        return self._written

    def wait(self) -> None:
        try:
            self.start().result()
        finally:
            self.close()

    def close(self) -> None:
        """Returns once nothing is being written."""
        self._pool.shutdown()
