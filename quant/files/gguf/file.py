"""A GGUF file's tensors as entries. Importing this module imports `gguf`."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from gguf import GGUFValueType, ReaderTensor

from ...errors import CHECK_THE_COPY, CheckpointError, LayoutError, UnsupportedLayout, excerpt
from ...formats.gguf import GgufLayout
from ...known_formats import QUANT_ALGOS
from ...packed import Entry, PackedWeight
from ..declarations import ARCHITECTURE_KEY, HEADER_KEY, blaming
from ..mapped import MappedFile
from ..safetensors import DTYPES, Span, check_spans, check_tensor_count, is_shape
from ..shards import add_shard
from ..unfinished import check_finished
from .encoders import is_llama_cpp_model, restore_encoder
from .markers import declared_layers
from .reader import BoundedReader
from .towers import is_mmproj, restore_tower

_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."
_CONTAINER_FIELDS = ("general.", "tokenizer.", "quantize.", "comfy.gguf.")


def read_gguf(files: Sequence[MappedFile]) -> tuple[dict[str, Entry], dict[str, str]]:
    """The entries under the names that ComfyUI detects, and the text fields that describe the model."""
    readers = [BoundedReader(file) for file in files]
    file, reader = files[0], readers[0]  # Only the first part of a split model has its fields.
    if reader.value("split.count") not in (None, 0, 1, len(files)):
        fix = "Put all the parts in one folder, under their own names, which end like -00001-of-00002.gguf."
        raise CheckpointError(file.path, "this is one part of a split GGUF model", fix)
    entries: dict[str, Entry] = {}
    for part, own_reader in zip(files, readers, strict=True):
        add_shard(entries, _entries(part, own_reader), part)
    check_tensor_count(file, len(entries))
    metadata = {
        key: reader.value(key)
        for key, field in reader.fields.items()
        if field.types == [GGUFValueType.STRING] and not key.startswith(_CONTAINER_FIELDS)
    }
    if layers := declared_layers(file, reader, entries):
        metadata[HEADER_KEY] = json.dumps({"layers": layers})
    architecture = str(reader.value(ARCHITECTURE_KEY))
    if is_llama_cpp_model(entries):
        entries, metadata[ARCHITECTURE_KEY] = restore_encoder(file, reader, entries), architecture
    elif is_mmproj(entries):
        entries, metadata[ARCHITECTURE_KEY] = restore_tower(file, entries)
    elif architecture in ("qwen2vl", "qwen3vl"):
        # Converters that keep the model's own names often give a false family, but not one of these.
        metadata[ARCHITECTURE_KEY] = architecture
    return entries, metadata


def _entries(file: MappedFile, reader: BoundedReader) -> dict[str, Entry]:
    spans = {
        tensor.name: Span(tensor.data_offset, tensor.data_offset + tensor.n_bytes, torch.uint8, ())
        for tensor in reader.tensors
    }
    check_spans(file, spans, 0)
    entries = {}
    for tensor in reader.tensors:
        with blaming(file, tensor.name):
            entries[tensor.name] = _entry(file, reader, tensor)
    check_finished(file, {key: _in_rows(spans[key], entry) for key, entry in entries.items()}, 0)
    return entries


def _in_rows(span: Span, entry: Entry) -> Span:
    """Blocks that run on from row to row are one long row."""
    stored = entry.tensors["weight"] if isinstance(entry, PackedWeight) else entry
    shape = (1,) * (len(entry.shape) - stored.ndim) + tuple(stored.shape)
    return span._replace(dtype=stored.dtype, shape=shape)


def _entry(file: MappedFile, reader: BoundedReader, tensor: ReaderTensor) -> Entry:
    stored = tensor.shape.tolist()[::-1]
    shape = reader.value(_ORIGINAL_SHAPE + tensor.name) or stored
    sound = is_shape(stored) and is_shape(shape) and math.prod(shape) == math.prod(stored)
    if not sound or tensor.data_offset < reader.data_offset:
        raise LayoutError(f"its entry in the header, of shape {excerpt(shape)}, is damaged", CHECK_THE_COPY)
    kind = tensor.tensor_type.name
    if kind in DTYPES:
        return file.view(tensor.data_offset, DTYPES[kind], shape)
    layout = QUANT_ALGOS.get(f"gguf_{kind.lower()}")
    if layout is None or not issubclass(layout, GgufLayout):
        known = ", ".join(
            name.removeprefix("gguf_").upper() for name in QUANT_ALGOS if name.startswith("gguf_")
        )
        raise UnsupportedLayout(
            f"the GGUF type {kind} is not supported", f"Use a file that keeps to: {known}."
        )
    if not tensor.n_bytes:
        return torch.empty(shape)
    blocks = file.view(tensor.data_offset, torch.uint8, (tensor.n_bytes,))
    layout.check_first_factors(blocks)
    weight = replace(layout.read({"weight": blocks}, {"orig_shape": tuple(shape)}), source=file)
    # Only layers decode their weights. Anything else is used by the model as it is.
    return weight if tensor.name.endswith(".weight") and len(shape) > 1 else weight.dequantize(torch.float32)
