"""How a snapshot's numbers read to a person."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

PAGE_STATES = ("resident", "pinned", "streamed", "absent")
_RESIDENT, _PINNED = 1, 2


def page_states(model: Mapping[str, Any]) -> list[str]:
    def state(page: int, flags: int) -> str:
        if flags & _RESIDENT:
            return "pinned" if flags & _PINNED else "resident"
        return "streamed" if model["loaded"] and page >= model["watermark_pages"] else "absent"

    return [state(page, flags) for page, flags in enumerate(model["pages"])]


def size_text(size: float) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"
