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

import numpy as np
import torch
from torch import Tensor

from .. import aimdo, quant
from ..aimdo.ram import system_ram
from .layer import PagedLayer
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
    return int(system_ram()[1] * _SHARE_OF_RAM)


def now() -> int:
    return next(_clock)


def note_use(holder: Holder) -> None:
    _holders[holder] = now()


def make_room(budget: aimdo.LockBudget, size: int, asker: Holder) -> None:
    """Drops idle models' merges until `size` bytes more fit in RAM, or with 0, until RAM is not short."""
    idle = [each for each in _holders if each is not asker and each.has_idle_ram]
    for holder in sorted(idle, key=_holders.__getitem__):
        if _fits(budget, size) if size else budget.measure().lockable:
            return
        del _holders[holder]
        holder.drop_merges()


def drop_all(unused_since: float = math.inf) -> None:
    """Between prompts."""
    for holder in [each for each, used in _holders.items() if used < unused_since]:
        del _holders[holder]
        holder.drop_merges()


def keep(layer: PagedLayer, weight: quant.PackedWeight) -> quant.PackedWeight:
    """The same weight, taken off the device to where the layer's pager can read it."""
    budget = layer.model.surroundings.lock_budget
    if not _fits(budget, weight.nbytes):
        try:
            return _in_file(layer, weight)
        except OSError as error:
            problem = f"{budget.scratch_folder()} cannot take it ({error.strerror})"
            log.debug("PagedQuant keeps the merged %s in RAM, since %s.", layer.name, problem)
    kept = weight.with_tensors({name: _in_ram(tensor, budget) for name, tensor in weight.tensors.items()})
    aimdo.arbiter_of_ram(budget).relieve()  # `_fits` counts on locked RAM giving way
    return replace(kept, source=None)


def _fits(budget: aimdo.LockBudget, size: int) -> bool:
    """The system cannot take merged weights back, so they leave half of the RAM to the nodes that follow."""
    usable = budget.measure().lockable + budget.merged
    return budget.merged + size <= min(room_for_merged(), usable // 2)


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


def _in_ram(tensor: Tensor, budget: aimdo.LockBudget) -> Tensor:
    """Most of a plain download's time goes to the system handing out fresh pages, one by one.

    NumPy asks for huge pages, and torch clears them on all cores.
    """
    space = np.empty(tensor.nbytes, dtype=np.uint8)
    budget.note_merged(tensor.nbytes)
    weakref.finalize(space, budget.note_merged, -tensor.nbytes).atexit = False
    return torch.from_numpy(space).zero_().view(tensor.dtype).view(tensor.shape).copy_(tensor)
