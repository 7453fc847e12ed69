"""Rewrites a weight of one byte a value as int8 where it lies on the device, once for each copy that arrives.

The codes are those that a call would make in scratch. So whether a copy holds them changes no bit, and is
decided by speed alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import aimdo, quant
from ..quant.files.mapped import in_ram
from ..quant.ops.rewrite import CHECKED_ROWS, SCALES_OF_CODES, Rewrite
from ..quant.packed import Tensors
from .budget import Surroundings

# Putting a page back costs a copy over the link, which is about this many rewrites.
_BACK_OFF = 16


class _Model(Protocol):
    device: torch.device
    pager: aimdo.Pager
    surroundings: Surroundings

    @property
    def capturing(self) -> bool: ...


def has_room_for_codes(weight: quant.PackedWeight) -> bool:
    stored = weight.tensors["weight"]
    return stored.itemsize == 1 and len(weight.shape) == 2 and stored.shape == weight.shape


class KeptCodes:
    """For one weight. Its rows' scales are no part of a page, and wait in RAM while the model is unstaged."""

    def __init__(self, rows: int) -> None:
        self._rows, self.nbytes = rows, 4 * rows
        #: Calls in int8 since the stored values were last read, and how many of them go through scratch.
        #: The first always does, so that a weight that is used once never has to be put back.
        self._calls, self._patience = 0, 1.0
        self._staged: Tensor | None = None
        self.outdate()

    def outdate(self) -> None:
        """The balance has changed, so any codes in a page are of no use."""
        self._edit = object()
        self._saved: tuple[torch.device, Tensor] | None = None
        #: Whether the staged scales are the only ones.
        self.is_unsaved = False

    def stage(self, device: torch.device) -> Tensor:
        if self._staged is None:
            space = torch.empty(self._rows, dtype=torch.float32, device=device)
            self._staged = space if self._saved is None else space.copy_(self._saved[1])
        return self._staged

    def save(self) -> None:
        """At the end of the step that wrote the codes. It waits for the GPU, which in mid-step would idle."""
        if self.is_unsaved and self._staged is not None:
            self._saved, self.is_unsaved = (self._staged.device, self._staged.to("cpu", copy=True)), False

    def unstage(self) -> None:
        if self.is_unsaved:  # its step did not get to end
            self.outdate()
        self._staged = None

    def give_up(self) -> None:
        self._patience = math.inf

    def note_read(self, was_put_back: bool) -> None:
        self._calls = 0
        self._patience *= _BACK_OFF if was_put_back else 1

    def are_in(self, model: _Model, block: int, address: int) -> bool:
        """For an acquired block. If not, it is left with the stored values, whatever other codes it had."""
        if model.pager.edits[block] is self._edit:
            return True
        put_back(model, block, address, None)
        return False

    def write(self, model: _Model, block: int, rewrite: Rewrite, tensors: Tensors) -> bool:
        """Before a call in int8, with the balance among the `tensors`. Whether the block then holds codes."""
        address = tensors["weight"].data_ptr()
        if self.are_in(model, block, address):
            return True
        self._calls += 1
        if self._calls <= self._patience or model.capturing:  # a capture would record the edit, not make it
            return False

        def change() -> None:
            # The views may have been made in inference mode, which alone may then write to them.
            with torch.inference_mode(), model.surroundings.lasting_allocations():
                rewrite.in_place({**tensors, SCALES_OF_CODES: self.stage(model.device)})
            self.is_unsaved = self._saved is None or self._saved[0] != model.device

        model.pager.edit(block, address, self._edit, change)
        return True


def put_back(model: _Model, block: int, address: int, codes: KeptCodes | None) -> None:
    """Before the stored values of an acquired block are read."""
    is_edited = model.pager.edits[block] is not None
    if is_edited:
        model.pager.edit(block, address, None, lambda: None)
    if codes:
        codes.note_read(is_edited)


def on_stored(
    run: Callable[[Any], Tensor], model: _Model, block: int, address: int, codes: KeptCodes | None
) -> Callable[[Any], Tensor]:
    """`run`, once the block holds the stored values."""
    edits = model.pager.edits

    def checked(argument: Any) -> Tensor:
        if codes or edits[block] is not None:
            put_back(model, block, address, codes)
        return run(argument)

    return checked


def checked_rows(weight: quant.PackedWeight, device: torch.device) -> Tensor:
    """The stored rows that a run's check reads, for a page that holds codes in their place."""
    # A blocking copy would wait for the last layer, and the GPU would then wait for the check's launches.
    return in_ram(weight.tensors["weight"][:CHECKED_ROWS]).to(device, non_blocking=True)
