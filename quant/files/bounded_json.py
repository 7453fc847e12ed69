"""JSON from a file that nobody vouches for."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from ..errors import excerpt

# A parsed value takes some 50 times the bytes of its shortest spelling, so size alone bounds too little.
MAX_DEPTH = 32
MAX_VALUES = 2_000_000


def parse_json(raw: bytes) -> Any:
    """Allows a byte-order mark and padding. Raises ValueError for bad JSON, repeated keys or a limit."""
    _check_structure(raw)
    return json.loads(raw.strip(b"\0 \t\r\n").decode("utf-8-sig"), object_pairs_hook=_without_repeats)


def _check_structure(raw: bytes) -> None:
    if raw.count(b"[") + raw.count(b"{") <= MAX_DEPTH and len(raw) <= MAX_VALUES:
        return
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    others = bytes(set(range(256)) - set(b'"[]{},'))
    marks = np.frombuffer(unescaped.translate(None, others), dtype=np.uint8)
    quotes = marks == ord('"')
    marks = marks[~(np.logical_xor.accumulate(quotes) | quotes)]
    if len(marks) > MAX_VALUES:
        raise ValueError(f"it has more than the limit of {MAX_VALUES:,} values")
    depth: np.ndarray = np.cumsum(np.isin(marks, tuple(b"[{"))) - np.cumsum(np.isin(marks, tuple(b"]}")))
    if depth.max(initial=0) > MAX_DEPTH:
        raise ValueError(f"it is nested deeper than the limit of {MAX_DEPTH}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if members.setdefault(key, value) is not value and members[key] != value:
            raise ValueError(f"the key {excerpt(key)} appears twice")
    return members
