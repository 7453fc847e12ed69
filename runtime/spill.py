"""Finds room for a step's large tensors: on the card, or else in pinned RAM that its kernels reach directly.

The same kernels run on either, so the result does not depend on the card's size.
"""

from __future__ import annotations

import contextlib
import logging
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import aimdo
from ..aimdo import ram
from .budget import MIB, torch_memory
from .out_of_memory import is_out_of_memory

log = logging.getLogger("paged_quant")

# Asking for the free memory takes longer than a kernel on less than this.
_SMALLEST = 24 * MIB
_FIRST_EXTRA = 768 * MIB


class _Pool:
    """Pinning takes far longer than filling, so buffers are used again. Their tensors keep it alive."""

    def __init__(self, device: torch.device) -> None:
        self.buffers: list[aimdo.HostBuffer] = []
        self.idle: list[aimdo.HostBuffer] = []
        weakref.finalize(self, _free, self.buffers, device).atexit = False


def _free(buffers: list[aimdo.HostBuffer], device: torch.device) -> None:
    torch.cuda.synchronize(device)
    buffers.clear()


class _Loan:
    def __init__(self, pool: _Pool, buffer: aimdo.HostBuffer) -> None:
        self._pool, self._buffer = pool, buffer

    def __del__(self) -> None:
        self._pool.idle.append(self._buffer)


class Spill:
    """For one model, whose work on these tensors is all on one stream."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._pool: _Pool | None = None
        self._has_told = False
        #: What else is left free since a try has failed, and whether this try has put a tensor on the card.
        self._extra_bytes, self._has_used_the_card = 0, False

    def empty(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, spared: int
    ) -> Tensor:
        """A dense tensor, on the card if that leaves `spared` bytes there. No layer may be at work."""
        device, size = self._model.device, math.prod(shape) * dtype.itemsize
        is_large = device.type == "cuda" and size >= _SMALLEST and not self._model.capturing
        if not is_large or self._make_room(size + spared + self._extra_bytes):
            self._has_used_the_card |= is_large
            try:
                return torch.empty_strided(shape, strides, dtype=dtype, device=device)
            except RuntimeError as error:  # The free memory may be in pieces.
                if not is_large or not is_out_of_memory(error):
                    raise
        if (space := self._in_ram(size)) is None:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)
        return space.view(dtype).as_strided(shape, strides)

    def give_way(self) -> bool:
        """After a step that ran out of memory with no page left to free. Says whether another may fit."""
        may_fit, self._has_used_the_card = self._has_used_the_card, False
        self._extra_bytes = 2 * self._extra_bytes + _FIRST_EXTRA
        return may_fit

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """Around all the tries of one step. Its RAM is given back afterwards."""
        try:
            yield
        finally:
            self._pool, self._extra_bytes, self._has_used_the_card = None, 0, False

    def _make_room(self, size: int) -> bool:
        """Pages go first: they come back in one copy, where a tensor in RAM crosses the link at each use."""
        model = self._model
        while True:
            allocated, reserved = torch_memory(model.device)
            free = aimdo.device_memory(model.device)[0] + reserved - allocated
            if free - model.surroundings.headroom(model.device) >= size:
                return True
            if not model.arbiter.can_relieve(model):
                return False
            model.relieve()

    def _in_ram(self, size: int) -> Tensor | None:
        pool = self._pool = self._pool or _Pool(self._model.device)
        fitting = [each for each in pool.idle if size <= each.size <= 2 * size]
        if fitting:
            pool.idle.remove(buffer := min(fitting, key=lambda each: each.size))
        elif (new := self._pinned(size)) is None:
            return None
        else:
            pool.buffers.append(buffer := new)
        return aimdo.tensors.view_of(buffer.address, size, self._model.device, _Loan(pool, buffer))

    def _pinned(self, size: int) -> aimdo.HostBuffer | None:
        model, budget = self._model, self._model.surroundings.lock_budget
        if not budget.limit():
            return None
        if not self._has_told:
            self._has_told = True
            log.info("PagedQuant: frames of %s that do not fit on the card wait in RAM.", model.name)
        if budget.room() < size + sum(each.size for each in (self._pool.buffers if self._pool else ())):
            ram.unlock_all(budget)
        try:
            return aimdo.HostBuffer(size, model.device) if budget.can_spare(size) else None
        except aimdo.AimdoError:
            return None
