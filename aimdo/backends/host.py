"""RAM as the device. An absent page is unreadable, as on a GPU, and every copy is done on return."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import time
from collections.abc import Iterable

import torch

from . import address_space
from .base import Backend
from .machine import system_ram


class HostBackend(Backend):
    device = torch.device("cpu")
    asynchronous = False
    granularity = mmap.PAGESIZE
    locks_files = True
    copy_stream = 1
    return_stream = 2

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}
        self._event_times: dict[int, float] = {}
        self._event_ids = itertools.count(1)

    def memory(self) -> tuple[int, int]:
        return system_ram()

    def reserve(self, size: int) -> int:
        return address_space.reserve(size)

    def unreserve(self, address: int, size: int) -> None:
        address_space.release(address, size)

    def map(self, address: int, size: int) -> None:
        address_space.commit(address, size)

    def unmap(self, address: int, size: int) -> None:
        address_space.decommit(address, size)

    def allocate(self, size: int) -> int:
        address = address_space.reserve(size)
        try:
            address_space.commit(address, size)
        except BaseException:
            address_space.release(address, size)
            raise
        self._sizes[address] = size
        return address

    def free(self, address: int) -> None:
        address_space.release(address, self._sizes.pop(address))

    allocate_host = allocate
    free_host = free

    def lock(self, address: int, size: int, read_only: bool) -> None:
        """The processor copies from any RAM, so there is nothing to pin."""

    def unlock(self, address: int) -> None:
        """See `lock`."""

    def fill(self, address: int, byte: int, size: int, stream: int) -> None:
        ctypes.memset(address, byte, size)

    def copy_to_device(self, target: int, source: int, size: int, stream: int) -> None:
        ctypes.memmove(target, source, size)

    copy_to_host = copy_to_device
    copy_on_device = copy_to_device

    def current_stream(self) -> int:
        return 0

    def create_event(self, timed: bool = False, sleeps: bool = False) -> int:
        event = next(self._event_ids)
        self._event_times[event] = 0.0
        return event

    def destroy_event(self, event: int) -> None:
        del self._event_times[event]

    def record(self, event: int, stream: int) -> None:
        self._event_times[event] = time.perf_counter()

    def wait(self, stream: int, event: int) -> None:
        """What was recorded is already done."""

    def synchronize(self, event: int) -> None:
        """See `wait`."""

    def is_done(self, event: int) -> bool:
        return True

    def seconds_between(self, first: int, second: int) -> float:
        return self._event_times[second] - self._event_times[first]

    def fence(self, streams: Iterable[int]) -> None:
        """See `wait`."""
