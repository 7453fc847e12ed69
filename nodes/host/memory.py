"""Sharing the card and the pinned RAM with the host's own memory management."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import Any

import comfy.model_management as management
import folder_paths
import torch
from comfy.cli_args import args

from ... import aimdo
from ...aimdo import ram
from ...runtime import Surroundings, merged_store
from ...runtime.limits import GIB
from .server import runs
from .step import recorder

# What the host asks for when it wants every model gone: /free, "unload models", --disable-smart-memory.
_EVERYTHING = 1e29
# Nearer the brim, Windows moves memory to RAM without a word. Newer hosts keep this much free too.
_WINDOWS_RESERVE = 768 << 20


class _SharedLockBudget(aimdo.LockBudget):
    """Our locked RAM and the host's count against the host's one limit."""

    def limit(self) -> int:
        return max(0, min(super().limit(), int(management.MAX_PINNED_MEMORY)))

    def pins(self) -> int:
        """What the host has pinned is its own, and so is what the models that it is running must stream."""
        hosts = max(management.TOTAL_PINNED_MEMORY - self.used, _streamed_by_the_host())
        return max(0, min(self.limit(), int(management.MAX_PINNED_MEMORY - hosts)))

    def kept_free(self) -> int:
        """With less than its headroom available, the host drops what nodes have made, our models too."""
        # Older hosts lack the module or the setting.
        headroom = getattr(sys.modules.get("comfy.memory_management"), "RAM_CACHE_HEADROOM", 0)
        return max(super().kept_free(), int(headroom) + GIB)

    def make_room(self, size: int) -> None:
        """Older hosts pin only what a loaded model needs, and have no idle pins to give."""
        if not hasattr(management, "free_pins") or not hasattr(management, "ensure_pin_registerable"):
            return
        size, room = min(size, self.limit()), self.measure()
        if size > room.lockable:
            management.free_pins(size - room.lockable)
        if size > room.pins:
            management.ensure_pin_registerable(size - self.used, evict_active=False)

    def scratch_folder(self) -> Path:
        """The system's own is often RAM on Linux, and on a small disk on Windows."""
        return Path(folder_paths.get_temp_directory())

    def charge(self, size: int) -> None:
        super().charge(size)
        management.TOTAL_PINNED_MEMORY += size


def _streamed_by_the_host() -> int:
    """The weights of its models in use that have no room on the card, while none of ours is in use.

    The host cannot take our pins, so they have to be offered. Any thread may ask, so this reads only sizes
    that never change, and takes half of the card as the room.
    """
    in_use = [
        (entry.model, entry.device) for entry in management.current_loaded_models[:] if entry.currently_used
    ]
    if any(hasattr(patcher, "paged") for patcher, _ in in_use):
        return 0
    return sum(
        max(0, getattr(patcher, "size", 0) - torch.cuda.get_device_properties(device).total_memory // 2)
        for patcher, device in in_use
        if device.type == "cuda"
    )


class HostSurroundings(Surroundings):
    lock_budget = _SharedLockBudget()

    def headroom(self, device: torch.device) -> int:
        reserve = management.extra_reserved_memory()
        if sys.platform == "win32" and args.reserve_vram is None:
            reserve = max(reserve, _WINDOWS_RESERVE)
        return int(reserve + (getattr(args, "vram_headroom", 0) or 0) * GIB)

    def make_room(self, device: torch.device, size: int) -> None:
        """Trims the host's idle models, least recently used first.

        Its own `free_memory` would unload them whole, along with the pinned RAM that brings them back fast.
        """
        if device.type == "cpu":
            return
        freed = 0
        for entry in reversed(management.current_loaded_models):
            patcher = entry.model
            if patcher is None or entry.device != device or entry.currently_used or hasattr(patcher, "paged"):
                continue
            if freed < size and patcher.loaded_size():
                freed += patcher.partially_unload(patcher.offload_device, size - freed)
        if freed:
            management.soft_empty_cache()

    def prompt(self) -> str | None:
        return runs.prompt_id()

    def lasting_allocations(self) -> contextlib.AbstractContextManager[object]:
        return recorder.unrecorded()

    def allocates_activations(self) -> bool:
        return recorder.was_used()

    def is_recording(self) -> bool:
        return recorder.is_open()

    def is_shortage(self, error: BaseException, device: torch.device) -> bool:
        return super().is_shortage(error, device) or recorder.ran_short(error, device)

    def before_retry(self) -> None:
        recorder.abandon()


class PagedEntry(management.LoadedModel):
    """Our model in the host's list of loaded ones. Only here does a shortage differ from "unload all"."""

    def model_unload(self, memory_to_free: float | None = None, *args: Any, **kwargs: Any) -> bool:
        patcher = self.model
        is_for_good = False
        if memory_to_free is not None and memory_to_free < _EVERYTHING:
            freed = patcher.partially_unload(patcher.offload_device, memory_to_free)
            if freed >= memory_to_free or patcher.paged.limits.floor_bytes or patcher.paged.stepping:
                return False
        elif not management.DISABLE_SMART_MEMORY:  # that asks for everything at each load, and means the card
            ram.unlock_all(HostSurroundings.lock_budget)
            # A node that unloads models does so in every prompt, and each would have to merge again.
            is_for_good = runs.prompt_id() is None
        unloaded = bool(super().model_unload(None, *args, **kwargs))
        if is_for_good:
            merged_store.drop_all()
        return unloaded


def has_company(device: torch.device) -> bool:
    """While a model loads: whether others were loaded for the same work."""
    return any(entry.currently_used and entry.device == device for entry in management.current_loaded_models)


def adopt_entry(model: torch.nn.Module) -> None:
    """Called as a model sets to work, because the host lists it only after its load, and gives no notice.

    The host makes each entry itself, and its one callback, `ON_DETACH`, comes too late to refuse. The class
    is changed in place, since the host's finalizers and its callers' lists hold this very object.
    """
    for entry in management.current_loaded_models:
        # Some packs give a ControlNet's model to a patcher of their own.
        is_ours = getattr(entry.model, "model", None) is model and hasattr(entry.model, "paged")
        if type(entry) is management.LoadedModel and is_ours:
            entry.__class__ = PagedEntry
