"""ConvRot layers in GGUF (Q8_CR, Q4_CR): I8 tensors with a scale beside them, and a marker in a field."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...packed import Entry
from ...rotation import DEFAULT_GROUP
from ..declarations import blaming, parse_declaration
from ..mapped import MappedFile
from .reader import BoundedReader

_FIELD = "comfy.gguf.quant."


def declared_layers(file: MappedFile, reader: BoundedReader, entries: Mapping[str, Entry]) -> dict[str, Any]:
    """Each field's marker in ComfyUI's terms, by the name of its weight."""
    layers = {}
    for field in reader.fields:
        key = field.removeprefix(_FIELD)
        if key != field:
            with blaming(file, key.removesuffix(".weight")):
                marker = parse_declaration(str(reader.value(field)), "the marker")
            layers[key] = _translated(marker, entries.get(key)) if isinstance(marker, dict) else marker
    return layers


def _translated(marker: dict[str, Any], weight: Entry | None) -> dict[str, Any]:
    if marker.get("format") == "int4_cr" and marker.get("backing") in ("w4a4", "w4a8"):
        # With any other backing, the same name stands for other bytes.
        return marker | {"format": "convrot_w4a4"}
    if marker.get("format") == "int8_tensorwise" and not _is_rotated(marker, weight):
        return marker | {"convrot": False}
    return marker


def _is_rotated(marker: dict[str, Any], weight: Entry | None) -> bool:
    """Early converters set `convrot` on codes that they had not rotated. This is their loader's rule."""
    group = marker.get("convrot_groupsize", DEFAULT_GROUP)
    columns = weight.shape[-1] if weight is not None and weight.shape else 0
    is_misfit = type(group) is int and group > 0 and columns % group != 0
    return bool(marker.get("weight_rotated")) and not is_misfit
