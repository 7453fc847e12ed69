"""The safetensors container: an 8-byte length, a JSON header, then the tensors' bytes.

The `safetensors` package does not give file offsets, which the pager copies from, and cannot write
one tensor at a time.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import CHECK_THE_COPY, CheckpointError, LayoutError, UnsupportedFile, UnsupportedLayout, excerpt
from .bounded_json import parse_json
from .declarations import blaming
from .mapped import DOWNLOAD_AGAIN, MappedFile
from .unfinished import check_finished

MAX_HEADER_BYTES = 32 << 20
MAX_TENSORS = 100_000
MAX_RANK = 8
# A T5 ties four tensors to one. Each may be copied, so without a limit a small file could ask for any memory.
MAX_TIED = 4
OVER_A_LIMIT = "No model is known to need that. Use another release."
_MAX_ELEMENTS = 1 << 48
_METADATA = "__metadata__"
_LENGTH_BYTES = 8

_TORCH_NAMES = {
    **{"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz", "BOOL": "bool"},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
DTYPES = {code: getattr(torch, name) for code, name in _TORCH_NAMES.items() if hasattr(torch, name)}
_CODES = {dtype: code for code, dtype in DTYPES.items()}

_USE_A_RELEASE = "Use the model's .safetensors or .gguf release."
_PICKLES = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
# What people save under a model's name by mistake, by how it starts.
_IMPOSTORS = {
    (b"version https://git-lfs",): (
        "this is a Git LFS pointer, not the model",
        "Run `git lfs pull`, or use the file's download link.",
    ),
    (b"<",): (
        "this is a web page, not the model",
        "Log in if the site asks for it, and use the download link.",
    ),
    (b'{"', b"{\n", b"{\r", b"{ "): (
        "this is a JSON text, such as a server's error or a configuration, not the model",
        "Choose the model's .safetensors or .gguf file, or use its download link.",
    ),
}


class Span(NamedTuple):
    """Where one tensor lies, counted from the end of the header."""

    start: int
    stop: int
    dtype: torch.dtype
    shape: tuple[int, ...]


def read_safetensors(file: MappedFile) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Every tensor as a view of the mapping, and the header's metadata."""
    header, data_start = _read_header(file)
    metadata = header.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict):
        raise CheckpointError(file.path, "the header's metadata is damaged", DOWNLOAD_AGAIN)
    check_tensor_count(file, len(header))
    spans = {}
    for key, entry in header.items():
        with blaming(file, key):
            spans[key] = _span(entry)
    check_spans(file, spans, data_start)
    check_finished(file, spans, data_start)
    tensors = {key: file.view(data_start + at.start, at.dtype, at.shape) for key, at in spans.items()}
    return tensors, {
        key: text if isinstance(text, str) else json.dumps(text) for key, text in metadata.items()
    }


def encode_header(spans: Mapping[str, Span], metadata: Mapping[str, str], size: int = 0) -> bytes:
    """The bytes that precede the data, padded with spaces to at least `size`."""
    header: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    for key, at in spans.items():
        header[key] = {"dtype": _CODES[at.dtype], "shape": at.shape, "data_offsets": (at.start, at.stop)}
    text = json.dumps(header, separators=(",", ":")).encode().ljust(size - _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def check_tensor_count(file: MappedFile, count: int) -> None:
    if not count:
        raise CheckpointError(file.path, "the file holds no tensors", CHECK_THE_COPY)
    if count > MAX_TENSORS:
        problem = f"the header lists {count:,} tensors, over the limit of {MAX_TENSORS:,}"
        raise UnsupportedFile(file.path, problem, OVER_A_LIMIT)


def check_spans(file: MappedFile, spans: Mapping[str, Span], data_start: int) -> None:
    """Gaps and tied tensors are harmless. A tensor past the end, or partly over another, is not."""
    needed = data_start + max((at.stop for at in spans.values()), default=0)
    if needed > file.size:
        raise cut_off(file, needed)
    filled = sorted((at.start, at.stop, key) for key, at in spans.items() if at.stop > at.start)
    for (start, stop, key), (next_start, next_stop, other) in itertools.pairwise(filled):
        if next_start < stop and (start, stop) != (next_start, next_stop):
            raise CheckpointError(
                file.path, f"its bytes overlap those of {excerpt(other)}", CHECK_THE_COPY, key
            )
    if sum(stop - start for start, stop, _ in filled) > MAX_TIED * file.size:
        problem = f"its tensors share their bytes, and add up to over the limit of {MAX_TIED} times the file"
        raise UnsupportedFile(file.path, problem, OVER_A_LIMIT)


def cut_off(file: MappedFile, needed: int) -> CheckpointError:
    problem = f"the file is cut off: it has {file.size:,} bytes and needs at least {needed:,}"
    return CheckpointError(file.path, problem, "The download did not finish. " + DOWNLOAD_AGAIN)


def is_shape(value: Any) -> bool:
    return (
        isinstance(value, (list, tuple))
        and len(value) <= MAX_RANK
        and all(type(size) is int and size >= 0 for size in value)
        and math.prod(max(size, 1) for size in value) < _MAX_ELEMENTS
    )


def _read_header(file: MappedFile) -> tuple[dict[str, Any], int]:
    start = file.read_bytes(0, 64)
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    # Text never has zero bytes where a length has them, and a pickle's ninth byte is not a brace.
    if any(start[5:_LENGTH_BYTES]) or not start[_LENGTH_BYTES:].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(
        b"{"
    ):
        raise _not_a_model(file, start)
    if length > MAX_HEADER_BYTES:
        problem = f"the header has {length:,} bytes, over the limit of {MAX_HEADER_BYTES:,}"
        raise UnsupportedFile(file.path, problem, OVER_A_LIMIT)
    data_start = _LENGTH_BYTES + length
    if data_start > file.size:
        raise cut_off(file, data_start)
    try:
        return parse_json(file.read_bytes(_LENGTH_BYTES, data_start)), data_start
    except ValueError as error:
        raise CheckpointError(file.path, f"the header cannot be read: {error}", DOWNLOAD_AGAIN) from None


def _not_a_model(file: MappedFile, start: bytes) -> CheckpointError:
    if file.size <= _LENGTH_BYTES:
        return cut_off(file, _LENGTH_BYTES + 1)
    text = start.lstrip(b"\xef\xbb\xbf \t\r\n")
    if text.startswith(_PICKLES):
        problem = "this is a pickle or a zip archive, which is never opened because it can run code"
        return UnsupportedFile(file.path, problem, _USE_A_RELEASE)
    for prefixes, (problem, fix) in _IMPOSTORS.items():
        if text.startswith(prefixes):
            return CheckpointError(file.path, problem, fix)
    problem = f"this is neither safetensors nor GGUF: it starts with {excerpt(start[:24])}"
    if file.path.suffix.lower() not in (".safetensors", ".sft", ".gguf"):
        return UnsupportedFile(file.path, problem, _USE_A_RELEASE)
    return CheckpointError(file.path, problem, DOWNLOAD_AGAIN)


def _span(entry: Any) -> Span:
    fields = entry if isinstance(entry, dict) else {}
    code, shape, offsets = (fields.get(name) for name in ("dtype", "shape", "data_offsets"))
    whole = (
        isinstance(offsets, list) and len(offsets) == 2 and all(type(at) is int and at >= 0 for at in offsets)
    )
    if not (whole and isinstance(code, str) and is_shape(shape)):
        raise LayoutError("its entry in the header is damaged", DOWNLOAD_AGAIN)
    shape, (start, stop) = tuple(entry["shape"]), entry["data_offsets"]
    if code == "F4" and shape:
        code, shape = "U8", (*shape[:-1], shape[-1] // 2)  # The header counts values, two to a byte.
    if code not in DTYPES:
        raise UnsupportedLayout(f"the dtype {excerpt(code)} is unknown", "Update torch and PagedQuant.")
    if stop - start != math.prod(shape) * DTYPES[code].itemsize:
        raise LayoutError(f"{excerpt(stop - start)} bytes cannot hold {code} {list(shape)}", DOWNLOAD_AGAIN)
    return Span(start, stop, DTYPES[code], shape)
