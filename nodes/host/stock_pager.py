"""Limits and statistics for models from stock loaders, through the host's own VBARs.

The host's VBAR code has no locks. Everything that touches it runs at a safe point, and other threads
read the `Census` that the last one left.
"""

from __future__ import annotations

import logging
import os
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP

from ...runtime import Limits, next_model_id
from ..titles import part_of
from .options import LIMITS
from .step import safe_point

# Fixed in comfy-aimdo's C code, which does not export it.
_PAGE_BYTES = 32 << 20

_log = logging.getLogger("paged_quant")


@dataclass(frozen=True)
class Census:
    """The host's loaded models at one safe point. It refers to none of them."""

    models: list[dict[str, Any]] = field(default_factory=list)
    layers: dict[int, list[dict[str, Any]]] = field(default_factory=dict)
    # Stock models that have no VBAR: the host runs without dynamic VRAM, or they sit on the CPU.
    unpaged: list[dict[str, Any]] = field(default_factory=list)
    # Weights outside any VBAR, by device. Torch's allocator counts them among its own.
    torch_weight_bytes: Counter[str] = field(default_factory=Counter)


@dataclass
class _Known:
    """What is remembered of a VBAR between safe points."""

    id: int = field(default_factory=next_model_id)
    listed_bytes: int = -1
    layers: list[dict[str, Any]] = field(default_factory=list)


_known: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()
_census = Census()
_requested: Future[None] | None = None


def with_limits(patcher: Any, limits: Limits) -> Any:
    """Returns a clone whose loads keep to `limits`, or a plain clone and a warning where they cannot."""
    clone = patcher.clone()
    obstacle = _obstacle(patcher, limits)
    if obstacle:
        _log.warning("PagedQuant: %s is passed on unchanged: %s.", _name(patcher), obstacle)
        return clone
    clone.set_attachments(LIMITS, limits)
    if patcher.get_attachment(LIMITS) is None:
        clone.add_callback_with_key(CallbacksMP.ON_LOAD, LIMITS, _on_load)
        clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, LIMITS, _before_step)
    return clone


def census() -> Census:
    """The latest census. Any thread."""
    return _census


def request_census() -> Future[None]:
    """Asks for a fresh census at the next safe point. Requests that overlap share one."""
    global _requested
    if _requested is None or _requested.done():
        _requested = safe_point.submit(take_census)
    return _requested


def take_census() -> None:
    """Reads the host's loaded models. Safe point only."""
    global _census
    fresh = Census()
    for patcher in _loaded_patchers():
        device = str(patcher.load_device)
        if hasattr(patcher, "paged"):
            fresh.torch_weight_bytes[device] += patcher.loaded_size() - patcher.paged.held_bytes
            continue
        torch_bytes = int(patcher.model.model_loaded_weight_memory)
        fresh.torch_weight_bytes[device] += torch_bytes
        vbar = _vbar(patcher)
        if vbar is not None:
            known = _remember(patcher, vbar)
            fresh.models.append(_model_entry(patcher, vbar, known))
            fresh.layers[known.id] = known.layers
        else:
            names = {"name": _name(patcher), "part": part_of(patcher)}
            fresh.unpaged.append({**names, "device": device, "loaded_bytes": torch_bytes})
    _census = fresh


def prioritize(model_id: int) -> None:
    """Puts a model first in the host's pager. Safe point only."""
    for patcher, vbar in _vbars_of(model_id):
        vbar.prioritize()
        _apply_cap_and_floor(vbar, _limits(patcher))
    take_census()


def release(model_id: int) -> None:
    """Frees a model's pages; the host refills them at its next load. Safe point only."""
    for _, vbar in _vbars_of(model_id):
        vbar.set_watermark_limit(0)
        vbar.free_memory(vbar.loaded_size())
    take_census()


def _obstacle(patcher: Any, limits: Limits) -> str | None:
    if not patcher.is_dynamic():
        return (
            "it comes from a stock loader and ComfyUI's dynamic VRAM does not page it here, "
            "so there is no watermark to set. Load it with a PagedQuant loader"
        )
    from comfy_aimdo.model_vbar import ModelVBAR

    if limits.cap_bytes is not None and not hasattr(ModelVBAR, "set_watermark"):
        return "this comfy-aimdo cannot cap a model. Update ComfyUI, or use a PagedQuant loader"
    return None


def _on_load(patcher: Any, *_: Any) -> None:
    # The load that has just ended reset the watermark and put this model first.
    vbar, limits = _vbar(patcher), _limits(patcher)
    if vbar is not None:
        _apply_cap_and_floor(vbar, limits)
        if limits.priority == "low":
            vbar.deprioritize()


def _before_step(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with safe_point.working():
        return step(*args, **kwargs)


def _apply_cap_and_floor(vbar: Any, limits: Limits) -> None:
    cap_pages, floor_pages = _in_pages(limits)
    if cap_pages is not None:
        vbar.set_watermark(cap_pages * _PAGE_BYTES)
    vbar.set_watermark_limit(floor_pages * _PAGE_BYTES)


def _in_pages(limits: Limits) -> tuple[int | None, int]:
    """The cap and the floor. The host rounds a watermark up, which would overshoot the cap."""
    floor_pages = -(-limits.floor_bytes // _PAGE_BYTES)
    if limits.cap_bytes is None:
        return None, floor_pages
    cap_pages = limits.cap_bytes // _PAGE_BYTES
    return cap_pages, min(floor_pages, cap_pages)


def _limits(patcher: Any) -> Limits:
    return patcher.get_attachment(LIMITS) or Limits()


def _loaded_patchers() -> list[Any]:
    return [patcher for patcher in comfy.model_management.loaded_models() if patcher is not None]


def _vbar(patcher: Any) -> Any:
    return patcher.model.dynamic_vbars.get(patcher.load_device) if patcher.is_dynamic() else None


def _vbars_of(model_id: int) -> Iterator[tuple[Any, Any]]:
    """Yields the patcher and VBAR with this id, if it is still loaded, ready to be changed."""
    for patcher in _loaded_patchers():
        vbar = _vbar(patcher)
        if vbar is not None and _remember(patcher, vbar).id == model_id:
            # The host's driver calls need the device's context, and the idle watcher starts without one.
            with torch.cuda.device(patcher.load_device):
                torch.cuda.synchronize()
                yield patcher, vbar


def _name(patcher: Any) -> str:
    """The model's file name, from the arguments that the host keeps to reload it."""
    reload = getattr(patcher, "cached_patcher_init", None)
    source = reload[1][0] if reload and reload[1] else None
    paths = source if isinstance(source, list | tuple) else [source]
    names = [os.path.basename(path) for path in paths if isinstance(path, str | os.PathLike)]
    return " + ".join(names) or type(patcher.model).__name__


def _remember(patcher: Any, vbar: Any) -> _Known:
    known = _known.get(vbar)
    if known is None:
        known = _known[vbar] = _Known()
    if known.listed_bytes != vbar.offset:
        known.listed_bytes = vbar.offset
        known.layers = sorted(_layers(patcher.model, vbar), key=lambda layer: layer["offset"])
    return known


def _layers(model: torch.nn.Module, vbar: Any) -> Iterator[dict[str, Any]]:
    for name, module in model.named_modules():
        allocation = getattr(module, "_v", None)
        if allocation is not None and allocation[0] is vbar:
            _, address, size = allocation
            dtype = getattr(getattr(module, "weight", None), "dtype", "unknown")
            yield {
                "name": name,
                "format": getattr(module, "quant_format", None) or str(dtype).removeprefix("torch."),
                "kernel": "ComfyUI",
                "reason": "loaded by a stock loader",
                "offset": address - vbar.base_addr,
                "bytes": size,
            }


def _model_entry(patcher: Any, vbar: Any, known: _Known) -> dict[str, Any]:
    count = -(-vbar.offset // _PAGE_BYTES)
    # The host reserves ten times the model's size but no more than the card's, so trim and pad.
    pages = (vbar.get_residency() + [0] * count)[:count]
    limits = _limits(patcher)
    cap_pages, floor_pages = _in_pages(limits)
    return {
        "id": known.id,
        "name": _name(patcher),
        "part": part_of(patcher),
        "owner": "comfy",
        "device": str(patcher.load_device),
        "page_bytes": _PAGE_BYTES,
        "pages": pages,
        "watermark_pages": min(vbar.get_watermark(), count),
        "floor_pages": min(floor_pages, count),
        "cap_pages": cap_pages,
        "priority": limits.priority,
        "loaded": True,
        "layout": vbar.offset,
        "total_bytes": vbar.offset,
        "resident_bytes": vbar.loaded_size(),
        "sampled_at": time.time(),
        "steps": [],
        "recent_evictions": [],
        # The host's pager keeps none of these.
        **dict.fromkeys(("staging_bytes", "bytes_loaded", "bytes_streamed", "evictions", "stall_seconds")),
    }
