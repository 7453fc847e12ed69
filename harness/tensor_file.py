"""Writes a safetensors file piece by piece. The safetensors package needs every tensor in RAM at once."""

from __future__ import annotations

import json
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

_DTYPE_NAMES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.int8: "I8",
    torch.uint8: "U8",
}
_WRITERS = 4
_STAGING_BYTES = 32 * 2**20


class Piece(NamedTuple):
    """Tensors that are computed together, such as a quantized weight and its scales."""

    layout: Mapping[str, torch.Tensor]  # read for their shapes and dtypes alone
    compute: Callable[[], Mapping[str, torch.Tensor]]


def write_pieces(path: Path, pieces: Sequence[Piece], metadata: Mapping[str, str]) -> None:
    layout = {name: tensor for piece in pieces for name, tensor in piece.layout.items()}
    entries, offsets, size = {}, {}, 0
    # The safetensors package's order, which keeps every tensor aligned: widest dtype first, then by name.
    for name in sorted(layout, key=lambda name: (-layout[name].itemsize, name)):
        tensor = layout[name]
        span = [size, size + tensor.nbytes]
        entries[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
        offsets[name], size = span
    header = json.dumps({"__metadata__": metadata, **entries} if metadata else entries).encode()
    header += b" " * (-len(header) % 8)
    path.write_bytes(struct.pack("<Q", len(header)) + header)
    buffers = threading.local()

    def write(piece: Piece) -> None:
        with path.open("r+b") as file:
            for name, tensor in piece.compute().items():
                file.seek(8 + len(header) + offsets[name])
                for chunk in tensor.reshape(-1).view(torch.uint8).split(_STAGING_BYTES):
                    file.write((_staged(chunk, buffers) if chunk.is_cuda else chunk).numpy().data)

    with ThreadPoolExecutor(_WRITERS) as pool:
        list(pool.map(write, pieces))


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
    """For tensors that are at hand. Several names may share one, which the safetensors package refuses."""
    pieces = [Piece({name: tensor}, {name: tensor}.copy) for name, tensor in tensors.items()]
    write_pieces(path, pieces, metadata)


def _staged(chunk: torch.Tensor, buffers: threading.local) -> torch.Tensor:
    """Downloads into the thread's pinned buffer, several times faster than into fresh memory."""
    if not hasattr(buffers, "pinned"):
        buffers.pinned = torch.empty(_STAGING_BYTES, dtype=torch.uint8, pin_memory=True)
    staged: torch.Tensor = buffers.pinned[: len(chunk)].copy_(chunk)
    return staged
