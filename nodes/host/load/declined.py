"""The live models that are left to ComfyUI, and why."""

from __future__ import annotations

import weakref
from typing import Any

#: In the place of a loader's name, for a kind of model that we never page.
HOST = "ComfyUI"

# By the host's model, so that an entry lasts as long as the host's cache serves that model.
_entries: weakref.WeakKeyDictionary[Any, dict[str, str]] = weakref.WeakKeyDictionary()


def note(loaded: Any, name: str, loader: str, reason: str) -> None:
    """`loaded` is what the loader gave."""
    patcher = getattr(loaded, "patcher", loaded)
    _entries[getattr(patcher, "model", loaded)] = {"name": name, "loader": loader, "reason": reason}


def entries() -> list[dict[str, str]]:
    """Any thread."""
    found = (reference() for reference in _entries.keyrefs())
    return [_entries[model] for model in found if model is not None]
