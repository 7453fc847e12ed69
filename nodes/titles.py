"""Names that tell models apart when they come from one file."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..runtime import PagedModel

_parts: weakref.WeakKeyDictionary[PagedModel, str] = weakref.WeakKeyDictionary()


def part_of(patcher: Any) -> str:
    if hasattr(patcher, "paging"):
        return str(patcher.paging.kind.name)
    if getattr(patcher, "is_clip", False):
        return "text encoder"
    return "diffusion model" if hasattr(patcher.model, "diffusion_model") else type(patcher.model).__name__


def note_part(model: PagedModel, part: str) -> None:
    _parts[model] = part


def noted_part(model: PagedModel) -> str | None:
    return _parts.get(model)


def titled(entries: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Adds a `title`: the name, then as needed the part of the file, then the number of the copy."""
    seen: Counter[str] = Counter()
    result = []
    for entry in entries:
        title = entry["name"]
        if entry["part"] and any(
            other["name"] == title and other["part"] != entry["part"] for other in entries
        ):
            title += f" ({entry['part']})"
        seen[title] += 1
        result.append({**entry, "title": title if seen[title] == 1 else f"{title}, copy {seen[title]}"})
    return result
