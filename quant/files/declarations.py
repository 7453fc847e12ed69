"""The three ways in which a file names a layer's format: a marker, the header and legacy scaled fp8."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..errors import (
    CHECK_THE_COPY,
    CONVERT_AGAIN,
    CheckpointError,
    LayoutError,
    UnsupportedFile,
    UnsupportedLayout,
    excerpt,
)
from ..formats.checks import describe, flag
from .bounded_json import parse_json
from .mapped import MappedFile

HEADER_KEY = "_quantization_metadata"
#: In the metadata of a text encoder or a vision tower that came as GGUF: llama.cpp's name for its family.
ARCHITECTURE_KEY = "general.architecture"
LEGACY_MARKER = "scaled_fp8"
FULL_PRECISION = "full_precision_matrix_mult"
MAX_MARKER_BYTES = 1 << 16

# Longest first, so that one never hides another.
MODEL_PREFIXES = (
    "model.diffusion_model.",
    "diffusion_model.",
    "model.model.",
    "transformer.",
    "model.",
    "net.",
)


@dataclass
class StoredLayer:
    """One quantized layer's tensors by suffix, and what the file says about them."""

    name: str
    tensors: dict[str, Tensor] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    #: "markers", "header" and "legacy": where `options` came from.
    declared_by: set[str] = field(default_factory=set)
    #: Whether it has a marker that holds nothing but zero bytes.
    has_zeroed_marker: bool = False

    def declare(self, source: str, declaration: Any) -> None:
        """Adds a declaration. Its format replaces an earlier one, as in ComfyUI, but no option is lost."""
        options = _flattened(declaration)
        if all("convrot" in side for side in (options, self.options)) and (
            flag(options, "convrot") != flag(self.options, "convrot")
        ):
            raise LayoutError("the header and the marker disagree on whether the weight is rotated (convrot)")
        self.options.update(options)
        if "format" in options:
            self.declared_by.add(source)


@contextmanager
def blaming(file: MappedFile, layer: str | None) -> Iterator[None]:
    """Gives a `LayoutError` its file and layer."""
    try:
        yield
    except LayoutError as error:
        kind = UnsupportedFile if isinstance(error, UnsupportedLayout) else CheckpointError
        raise kind(file.path, error.problem, error.fix, layer) from None


def parse_marker(marker: Tensor) -> Any:
    """The JSON in a `comfy_quant` tensor; None if it is empty."""
    if marker.numel() > MAX_MARKER_BYTES:
        raise LayoutError(f"the marker is {describe(marker)}, over the limit of {MAX_MARKER_BYTES:,} bytes")
    # By value, because a tool that casts a whole file casts its markers too.
    stored = marker.real.to(torch.uint8).numpy().tobytes()
    raw = stored.strip(b"\0 \t\r\n")
    if raw.replace(b"_", b"").isalnum() and raw != b"null":
        return raw.decode()
    try:
        return _parse_marker(raw) if raw else None
    except LayoutError:
        if b"\0\0\0\0" in stored or stored.endswith(b"\0"):
            raise LayoutError(
                "a part of the marker is zeros, as in an unfinished download", CHECK_THE_COPY
            ) from None
        raise


@functools.lru_cache(maxsize=16)
def _parse_marker(raw: bytes) -> Any:
    """Most layers of a file have the same one. They share the result, so nothing may change it."""
    return _parse(raw, "the marker")


def header_declarations(metadata: Mapping[str, str]) -> dict[str, Any]:
    text = metadata.get(HEADER_KEY, "").strip()
    header = parse_declaration(text, f"the header's {HEADER_KEY}") if text else None
    if not header:
        return {}
    layers = header.get("layers", {}) if isinstance(header, dict) else None
    if not isinstance(layers, dict):
        raise LayoutError(f"the header's {HEADER_KEY} does not map layers to formats")
    return layers


def match_layers(declared: Iterable[str], present: Iterable[str]) -> dict[str, str]:
    """Each declared name's layer in the file, where the two differ by a prefix at most and only one fits."""
    layers = set(present)
    by_ending = defaultdict(list)
    for layer in layers:
        parts = layer.rsplit(".", 32)
        for start in range(len(parts)):
            by_ending[".".join(parts[start:])].append(layer)
    matches = {}
    for original in declared:
        name = original.removesuffix(".weight")
        bare = next((name.removeprefix(prefix) for prefix in MODEL_PREFIXES if name.startswith(prefix)), name)
        usual = [key for key in (name, bare, *(prefix + bare for prefix in MODEL_PREFIXES)) if key in layers]
        if usual or len(by_ending.get(name, ())) == 1:
            matches[original] = (usual or by_ending[name])[0]
    return matches


def legacy_declaration(marker: Tensor) -> dict[str, Any]:
    """What a `scaled_fp8` tensor says: its dtype is the format, and two elements ask for full precision."""
    format = "float8_e5m2" if marker.dtype == torch.float8_e5m2 else "float8_e4m3fn"
    return {"format": format, FULL_PRECISION: marker.numel() == 2}


def parse_declaration(text: str, what: str) -> Any:
    return _parse(text.encode(errors="replace"), what)


def _parse(raw: bytes, what: str) -> Any:
    try:
        value = parse_json(raw)
        encoded_twice = isinstance(value, str) and value.startswith("{")
        return parse_json(value.encode()) if encoded_twice else value
    except ValueError as error:
        raise LayoutError(f"{what} is not valid JSON ({error})", CONVERT_AGAIN) from None


def _flattened(declaration: Any) -> dict[str, Any]:
    if declaration is None or isinstance(declaration, str):
        declaration = {"format": declaration}
    if not isinstance(declaration, dict):
        raise LayoutError(f"the declaration {excerpt(declaration)} names no format")
    nested = declaration.get("params")
    options = {**(nested if isinstance(nested, dict) else {}), **declaration}
    if not isinstance(options.get("format") or "", str):
        raise LayoutError(f"the format {excerpt(options['format'])} is not a name")
    # ModelOpt gives every layer its name for the whole model, which may be either of these.
    if not options.get("format") or options["format"] in ("mixed_precision", "unknown"):
        options.pop("format", None)
    return options
