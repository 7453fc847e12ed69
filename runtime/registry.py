"""The live models of this process, and who gives way when they share a device."""

from __future__ import annotations

import itertools
import time
import weakref
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from .model import PagedModel

# Counted from the clock, so that an id kept from before a restart never names another model.
_ids = itertools.count(time.time_ns() // 1_000_000)
_models: dict[int, weakref.ref[PagedModel]] = {}


def next_model_id() -> int:
    return next(_ids)


def register(model: PagedModel) -> None:
    model_id = model.id
    _models[model_id] = weakref.ref(model, lambda _: _models.pop(model_id, None))


def unregister(model: PagedModel) -> None:
    _models.pop(model.id, None)


def live_models() -> list[PagedModel]:
    """Oldest first. Any thread may call."""
    return [model for reference in list(_models.values()) if (model := reference()) is not None]


def lowest_first(device: torch.device) -> list[PagedModel]:
    return sorted((model for model in live_models() if model.device == device), key=lambda model: model.rank)


def evict(models: list[PagedModel], size: int, cause: str, staging_too: bool = False) -> int:
    """Takes pages from `models` in turn, never below a floor, and returns the bytes freed."""
    freed = 0
    for model in models:
        if freed < size:
            freed += model.share.give(size - freed, cause)
        if freed < size and staging_too and not model.stepping:
            freed += model.unstage()
    return freed
