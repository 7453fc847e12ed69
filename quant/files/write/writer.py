"""Writes safetensors one tensor at a time, and leaves either the whole file or nothing."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from ...errors import CheckpointError
from ...swizzle import round_up
from ..safetensors import MAX_RANK, Span, encode_header

_PAGE = 4096
_ALIGNMENT = 16
_LARGEST_DEFERRED = 1 << 16
# Flushing as we go keeps the last flush, which cannot be interrupted, short.
_FLUSH_EVERY = 256 << 20


def write_safetensors(
    path: Path, tensors: Iterable[tuple[str, Tensor]], keys: Iterable[str], metadata: Mapping[str, str]
) -> None:
    """`tensors` is consumed lazily. `keys` must include all of its keys, to size the header first."""
    widest = Span(2**48, 2**48, torch.float8_e4m3fn, (999,) * MAX_RANK)
    room = round_up(len(encode_header(dict.fromkeys(keys, widest), metadata)), _PAGE)
    spans: dict[str, Span] = {}
    with _new_file(path) as stream:
        stream.seek(room)
        end = flushed = 0
        for key, tensor in _keeping_alignment(tensors):
            stream.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
            spans[key] = Span(end, end + tensor.nbytes, tensor.dtype, tuple(tensor.shape))
            end += tensor.nbytes
            if end - flushed >= _FLUSH_EVERY:
                _flush(stream)
                flushed = end
        header = encode_header(spans, metadata, room)
        if len(header) != room:
            raise ValueError("The header outgrew its room: `keys` did not name every tensor.")
        stream.seek(0)
        stream.write(header)


def _keeping_alignment(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """The format allows no gaps, so small tensors of odd size go last, the widest dtype first."""
    deferred = []
    for key, tensor in tensors:
        ready = tensor.detach().cpu().contiguous()
        if ready.nbytes % _ALIGNMENT and ready.nbytes <= _LARGEST_DEFERRED:
            deferred.append((key, ready.clone()))
        else:
            yield key, ready
    yield from sorted(deferred, key=lambda item: -item[1].element_size())


def _flush(stream: BinaryIO) -> None:
    stream.flush()
    os.fsync(stream.fileno())


@contextmanager
def _new_file(path: Path) -> Iterator[BinaryIO]:
    taken = CheckpointError(
        path, "a file of this name exists, and is never overwritten", "Choose another name."
    )
    if os.path.lexists(path):
        raise taken
    # Short whatever the final name's length, and with an ending that no model menu lists.
    temporary = path.with_name(f".{secrets.token_hex(8)}.partial")
    leftovers = [temporary]
    try:
        with open(temporary, "xb") as stream:
            yield stream
            _flush(stream)
        # A rename alone would replace a file that appeared meanwhile. Claiming the name first cannot.
        open(path, "xb").close()
        leftovers.append(path)
        os.replace(temporary, path)
        leftovers.clear()
    except FileExistsError:
        raise taken from None
    except OSError as error:
        fix = "Nothing was left behind. Check that the folder exists, is writable and has room."
        raise CheckpointError(path, f"the file cannot be written ({error.strerror or error})", fix) from error
    finally:
        for leftover in leftovers:
            with suppress(OSError):
                leftover.unlink()
