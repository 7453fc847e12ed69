"""Casts a float weight and adds its LoRAs where it lies on the device, once for each copy that arrives.

Done on every call, that is a pass over the weight and a launch, which ComfyUI's own loader does not pay.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import quant
from .owner import Owner
from .staged_patch import Write


class Fold(NamedTuple):
    """A low-rank term that is added to the weight."""

    term: quant.LowRank
    #: What gives the term its values, if it is made of paged LoRAs.
    stacking: list[Write]
    patch_number: int


def is_rewritable(weight: quant.PackedWeight) -> bool:
    is_alone = weight.is_float and len(weight.tensors) == 1
    return is_alone and weight.tensors["weight"].numel() == math.prod(weight.shape)


def as_cast(weight: quant.PackedWeight, dtype: torch.dtype) -> quant.PackedWeight:
    """What to plan for in the place of the weight. It has no values."""
    stored = weight.tensors["weight"]
    return weight.with_tensors({"weight": torch.empty(stored.shape, dtype=dtype, device="meta")})


def retyped(stored: Tensor, dtype: torch.dtype) -> Tensor:
    """The start of the same bytes."""
    return stored.view(-1).view(dtype)[: stored.numel()].view(stored.shape)


def on_rewritten(
    run: Callable[[Any], Tensor],
    model: Owner,
    block: int,
    stored: Tensor,
    target: Tensor,
    fold: Fold | None = None,
) -> Callable[[Any], Tensor]:
    """`run`, once the block holds `target`: the values of `stored` in its type, plus the fold."""
    pager, edits, name = model.pager, model.pager.edits, None
    if fold is not None or target.dtype is not stored.dtype:
        name = target.dtype, None if fold is None else fold.patch_number

    def rewrite() -> None:
        # The views may have been made in inference mode, which alone may then write to them.
        with torch.inference_mode(), model.surroundings.lasting_allocations():
            if target.dtype is not stored.dtype:
                # A narrower value would land on a wider one that has yet to be read.
                target.copy_(stored if stored.itemsize == target.itemsize else stored.to(target.dtype))
            if fold is not None:
                for write in fold.stacking:
                    write()
                target.view(len(fold.term.up), -1).addmm_(fold.term.up, fold.term.down)

    def checked(argument: Any) -> Tensor:
        if edits[block] != name:
            pager.edit(block, stored.data_ptr(), name, rewrite)
        return run(argument)

    return checked
