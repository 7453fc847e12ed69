"""Where merged weights wait while they are not on the device: in RAM if they fit, or else in a scratch file.

Their bits are the same in both places, so it does not matter to a result how much RAM was free.
"""

from __future__ import annotations

import itertools
import logging
import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from torch import Tensor

from .. import aimdo, quant
from ..aimdo import ram
from ..aimdo.ram import unpooled
from .layer import PagedLayer
from .layer_state import paged_tensors
from .scratch import ScratchFile, room_for

log = logging.getLogger("paged_quant")

# Merged weights may take as much of the RAM as ComfyUI pins for its own models on Windows.
_SHARE_OF_RAM = 0.4
# Each file costs several descriptors, so a model's layers share them.
_FILE_SIZE = 1 << 30


class Holder(Protocol):
    """Keeps one model's merged weights, and can merge them again."""

    @property
    def has_idle_ram(self) -> bool: ...

    def drop_merges(self) -> None: ...


_clock = itertools.count()
# When each was last used.
_holders: weakref.WeakKeyDictionary[Holder, int] = weakref.WeakKeyDictionary()
_latest_files: weakref.WeakKeyDictionary[object, Callable[[], ScratchFile | None]] = (
    weakref.WeakKeyDictionary()
)


def room_for_merged() -> int:
    """The most that one model may merge. It ignores free RAM, which must not change the arithmetic."""
    return int(ram.system_ram()[1] * _SHARE_OF_RAM)


def now() -> int:
    return next(_clock)


def note_use(holder: Holder) -> None:
    _holders[holder] = now()


def make_room(budget: aimdo.LockBudget, size: int, asker: Holder) -> None:
    """Drops idle models' merges until `size` bytes more fit in RAM, or with 0, until RAM is not short."""
    idle = [each for each in _holders if each is not asker and each.has_idle_ram]
    for holder in sorted(idle, key=_holders.__getitem__):
        if size <= _room(budget) if size else budget.measure().lockable:
            return
        del _holders[holder]
        holder.drop_merges()


def drop_all(unused_since: float = math.inf) -> None:
    """Between prompts."""
    for holder in [each for each, used in _holders.items() if used < unused_since]:
        del _holders[holder]
        holder.drop_merges()


class Store:
    """Places the weights of one merge. As a context, it counts their RAM as taken before it is filled."""

    def __init__(self, budget: aimdo.LockBudget, size: int) -> None:
        self._budget = budget
        self._room = _room(budget)
        self._promised = max(0, min(size, self._room))

    def __enter__(self) -> Store:
        self._budget.note_promised(self._promised)
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.note_promised(-self._promised)
        ram.relieve(self._budget)  # `_room` counts on locked RAM giving way

    def keep(self, layer: PagedLayer, placed: quant.PackedWeight) -> quant.PackedWeight:
        """A place for the weight where the layer's pager can read it. In RAM, `take_in` has to fill it."""
        if placed.nbytes > self._room:
            try:
                return _in_file(layer, placed)
            except OSError as error:
                problem = f"{self._budget.scratch_folder()} cannot take it ({error.strerror})"
                log.debug("PagedQuant keeps the merged %s in RAM, since %s.", layer.name, problem)
        tensors = {name: _in_ram(tensor, self._budget) for name, tensor in placed.tensors.items()}
        for name in tensors.keys() - paged_tensors(placed).keys():
            tensors[name].copy_(placed.tensors[name])
        handed_over = min(placed.nbytes, self._promised)
        self._budget.note_promised(-handed_over)
        self._room, self._promised = self._room - placed.nbytes, self._promised - handed_over
        return replace(placed, tensors=tensors, source=None)


def _room(budget: aimdo.LockBudget) -> int:
    """The system cannot take merged weights back, so they leave half of the RAM to the nodes that follow."""
    usable = budget.measure().lockable + budget.merged
    return min(room_for_merged(), usable // 2) - budget.merged


def _in_file(layer: PagedLayer, weight: quant.PackedWeight) -> quant.PackedWeight:
    model, size = layer.model, room_for(*weight.tensors.values())
    file = _latest_files.get(model, lambda: None)()
    if file is None or file.room < size:
        folder, is_first = model.surroundings.lock_budget.scratch_folder(), file is None
        file = ScratchFile(folder, max(size, _FILE_SIZE))
        if is_first:
            log.info("PagedQuant: merged weights that do not fit in RAM wait in %s.", folder)
        _latest_files[model] = weakref.ref(file)
    tensors = {name: file.put(tensor) for name, tensor in weight.tensors.items()}
    return replace(weight, tensors=tensors, source=file)


def _in_ram(like: Tensor, budget: aimdo.LockBudget) -> Tensor:
    tensor, space = unpooled.empty_like(like)
    budget.note_merged(like.nbytes)
    weakref.finalize(space, budget.note_merged, -like.nbytes).atexit = False
    return tensor
