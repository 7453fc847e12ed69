"""How much of the device is left for pages, from its free memory and the activations seen."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable

import torch

from .. import aimdo
from .out_of_memory import is_out_of_memory

MIB = 1 << 20
# Torch's cache may exceed the activations by this much before it is worth emptying.
_CACHE_TOLERANCE = 128 * MIB
_MOST_SHAPES = 256


class Surroundings:
    """The rest of the process. An application with memory management of its own overrides this."""

    lock_budget = aimdo.DEFAULT_LOCK_BUDGET

    def headroom(self, device: torch.device) -> int:
        """Free memory that pages never take."""
        return 512 * MIB

    def make_room(self, device: torch.device, size: int) -> None:
        """Asks the application to free `size` bytes that it holds and is not using."""

    def prompt(self) -> Hashable:
        """Names the job that the models are working for, if the application has such jobs."""
        return None

    def lasting_allocations(self) -> contextlib.AbstractContextManager[object]:
        """Wraps allocations that are made during a step and outlive it."""
        return contextlib.nullcontext()

    def allocates_activations(self) -> bool:
        """Whether the step that just ran got activations from the application, unseen by torch's counters."""
        return False

    def is_recording(self) -> bool:
        """Whether the application serves allocations now from a record that cannot outlive a failed one."""
        return False

    def is_shortage(self, error: BaseException, device: torch.device) -> bool:
        """Whether freeing pages could cure `error`."""
        return is_out_of_memory(error)

    def before_retry(self) -> None:
        """Called when a step broke off, while its tensors are still alive. It ends any recording."""


def _keeps_cache(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_allocator_backend() != "pluggable"


def torch_memory(device: torch.device) -> tuple[int, int]:
    """The bytes in live tensors, and those that torch holds in all. Zeros where it keeps no cache."""
    if not _keeps_cache(device):
        return 0, 0
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    return stats["allocated_bytes"]["all"]["current"], stats["reserved_bytes"]["all"]["current"]


def empty_cache(device: torch.device) -> None:
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.empty_cache()


class Activations:
    """What a step needs besides weights, for each shape of input.

    Torch keeps what a step allocated, so the growth of its cache over a step that began with an empty
    one is that step's true peak, fragmentation included. Nothing has to reset its peak counters.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seen: dict[Hashable, int] = {}
        self._measuring = False
        self._allocated_before = 0

    def has_seen(self, shape: Hashable) -> bool:
        return shape in self._seen

    def expected(self, shape: Hashable, estimate: int) -> int:
        return self._seen.get(shape, estimate)

    def spare(self, shape: Hashable, need: int, wanted: int | None) -> int:
        """Free memory beyond `need`, or the lack of it. Empties torch's cache if that helps to `wanted`.

        With None, the cache holds more than activations, so it is left alone and the step is not measured.
        """
        allocated, reserved = torch_memory(self._device)
        cached = reserved - allocated
        spare = aimdo.device_memory(self._device)[0] - max(0, need - cached)
        if self._measuring or wanted is None:
            return spare
        if shape in self._seen and cached <= need + _CACHE_TOLERANCE:
            self._measuring = True  # the cache grows for a few more steps, which the next prompt should know
        elif spare < wanted:
            self.measure()
            return self.spare(shape, need, wanted)
        return spare

    def measure(self) -> None:
        """Has the coming step measured."""
        empty_cache(self._device)
        self._measuring = True

    def start(self) -> None:
        self._allocated_before = torch_memory(self._device)[0]

    def finish(self, shape: Hashable, completed: bool) -> None:
        if self._measuring and completed and _keeps_cache(self._device):
            if len(self._seen) >= _MOST_SHAPES:
                self._seen.clear()
            peak = torch_memory(self._device)[1] - self._allocated_before
            self._seen[shape] = max(peak, self._seen.get(shape, 0))
        self._measuring = False
