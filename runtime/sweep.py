"""Takes a model's layers through its pager once, so that each can be merged on the device as it arrives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from .. import aimdo, quant
from .budget import empty_cache
from .layer import PagedLayer, merging
from .layer_state import paged_tensors
from .model import PagedModel

Result = TypeVar("Result")


def sweep(
    model: PagedModel, layers: Sequence[PagedLayer], visit: Callable[[PagedLayer], None], estimate: int
) -> None:
    """Between steps: visits each layer as its weight arrives, and leaves `estimate` bytes for that.

    The pages are filled on the way, as by a first step. A visit that runs out of memory is repeated.
    """
    waiting = sorted(layers, key=lambda layer: layer.index)

    def go_on() -> None:
        model.pager.course.detour(layer.index for layer in waiting)
        while waiting:
            visit(waiting[0])
            del waiting[0]

    model.follow_sources()
    model.prioritize()
    token, swaps = merging.set(model), model.pager.swaps
    try:
        with model.step(estimate=estimate, whole=False):
            model.retrying(go_on, swaps.finish_write_back)
    finally:
        merging.reset(token)
        model.prioritize()
        swaps.finish_write_back()


def with_room(model: PagedModel, work: Callable[[], Result]) -> Result:
    """For work on the device that is no step. If memory runs out, this model's goes first."""
    while True:
        try:
            return work()
        except RuntimeError as error:
            if not model.surroundings.is_shortage(error, model.device):
                raise
        empty_cache(model.device)
        free = aimdo.device_memory(model.device)[0]
        model.release("room to merge a patch")
        model.arbiter.clear_a_little(model)
        if aimdo.device_memory(model.device)[0] <= free:
            return work()


def take_in(layer: PagedLayer, placed: quant.PackedWeight, kept: quant.PackedWeight) -> None:
    """For a weight that was made on the device, and that a patch is about to put in the layer's place.

    `kept` is where it is to wait. Those of its paged tensors that lie in no file are filled from here.
    """
    model = cast(PagedModel, layer.model)
    pager, block, parts = model.pager, layer.block_of(kept), list(paged_tensors(placed).values())
    addresses, is_swept = [part.data_ptr() for part in parts], merging.get() is model
    if is_swept and layer.is_own_weight_paged and pager.swaps.fits(layer.index, block):
        pager.adopt(layer.index, block, addresses, parts)
        layer.enter_pages(kept)
        model.plans.note_change()
        model.note_patch_change()
    else:
        pager.swaps.write_back(block, addresses, parts)
        if not is_swept:
            pager.swaps.finish_write_back()
