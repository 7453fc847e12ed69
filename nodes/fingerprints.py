"""What the loaders tell the host's cache, so that it never serves the model of a file that has changed."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

from .host.server import folders

# The files that a loader has opened, by folder and name, as they were then.
_opened: dict[tuple[str, str], Any] = {}
_changes: Counter[str] = Counter()


def fingerprint(folder: str, name: str | None) -> Any:
    """The host asks before any node has run, so a linked name is None. It may then be any that was loaded."""
    return _count_changes(folder) if name is None else folders.file_identity(folder, name)


def watched_path(folder: str, name: str) -> Path:
    """The file that a loader is about to open."""
    _count_changes(folder)  # Another loader's older model of this file may still be in the cache.
    path = folders.model_path(folder, name)
    _opened[folder, name] = folders.file_identity(folder, name)
    return path


def _count_changes(folder: str) -> int:
    for key, identity in list(_opened.items()):
        if key[0] == folder and folders.file_identity(*key) != identity:
            del _opened[key]
            _changes[folder] += 1
    return _changes[folder]
