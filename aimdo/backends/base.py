"""The device layer: everything that the pager asks of a device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch


class Backend(ABC):
    """Addresses, streams and events are plain integers. A failed call raises `DriverError`."""

    device: torch.device
    #: Copies overlap with compute, so their timing is worth planning.
    asynchronous: bool
    #: A page's size must be a multiple of this; 0 where there is no virtual memory.
    granularity: int
    #: A read-only file mapping can be locked where it lies.
    locks_files: bool
    #: The driver holds queued work back until it has a batch of it, as Windows' does.
    batches = False
    #: The side stream that carries every copy of weights to the device.
    copy_stream: int
    #: The one that carries merged weights back. Threads use it at any time, so no graph may capture it.
    return_stream: int

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""

    @abstractmethod
    def reserve(self, size: int) -> int:
        """Address space with no memory behind it."""

    @abstractmethod
    def unreserve(self, address: int, size: int) -> None: ...

    @abstractmethod
    def map(self, address: int, size: int) -> None:
        """Puts memory behind reserved addresses."""

    @abstractmethod
    def unmap(self, address: int, size: int) -> None:
        """Undoes one `map`. The caller has fenced the work that uses it."""

    @abstractmethod
    def allocate(self, size: int) -> int: ...

    @abstractmethod
    def free(self, address: int) -> None: ...

    @abstractmethod
    def allocate_host(self, size: int) -> int:
        """Pinned RAM."""

    @abstractmethod
    def free_host(self, address: int) -> None: ...

    @abstractmethod
    def lock(self, address: int, size: int, read_only: bool) -> None:
        """Pins existing RAM, so that the device can copy straight from it."""

    @abstractmethod
    def unlock(self, address: int) -> None: ...

    @abstractmethod
    def fill(self, address: int, byte: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def copy_to_device(self, target: int, source: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def copy_to_host(self, target: int, source: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def copy_on_device(self, target: int, source: int, size: int, stream: int) -> None: ...

    @abstractmethod
    def current_stream(self) -> int:
        """The stream on which torch queues this thread's work."""

    @abstractmethod
    def create_event(self, timed: bool = False, sleeps: bool = False) -> int:
        """A thread that waits for an event that `sleeps` leaves its core to others."""

    @abstractmethod
    def destroy_event(self, event: int) -> None: ...

    @abstractmethod
    def record(self, event: int, stream: int) -> None: ...

    @abstractmethod
    def wait(self, stream: int, event: int) -> None:
        """Holds back the stream, not the caller."""

    @abstractmethod
    def synchronize(self, event: int) -> None: ...

    @abstractmethod
    def is_done(self, event: int) -> bool: ...

    @abstractmethod
    def seconds_between(self, first: int, second: int) -> float:
        """Negative if the second came first. Both are timed events, and done. May raise `MissingCall`."""

    @abstractmethod
    def fence(self, streams: Iterable[int]) -> None:
        """Returns once the work queued so far on these streams is done. Other streams run on."""

    def flush(self, stream: int) -> None:  # noqa: B027 (only a backend that batches has anything to do)
        """Sends the device what has been held back of the stream's work, and does not wait for it."""
