"""The `gguf` package's reader, made quick on vocabularies and safe on damaged files.

Importing this module imports `gguf`, so only a GGUF file should cause it.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
from gguf import GGUFReader, GGUFValueType

from ...errors import CHECK_THE_COPY, CheckpointError, UnsupportedFile, excerpt
from ..mapped import MappedFile
from ..safetensors import MAX_HEADER_BYTES, OVER_A_LIMIT, check_tensor_count, cut_off

MAX_FIELDS = 10_000
_PREAMBLE = struct.Struct("<4sIQQ")
_ARRAY_HEAD = struct.Struct("<IQ")
_LENGTH = struct.Struct("<Q")


class BoundedReader(GGUFReader):
    """The base class makes two numpy arrays for each string of an array: seconds for a vocabulary, and
    without end when a damaged length points past the file. This one steps over arrays until asked.
    """

    def __init__(self, file: MappedFile) -> None:
        self._file, self._start = file, b""
        self._check_preamble()
        try:
            # Through the descriptor, so that this is the file that was mapped even if its path was reused.
            with open(file.fileno(), "rb", closefd=False) as stream, np.errstate(over="ignore"):
                super().__init__(stream)  # type: ignore[arg-type]
        except CheckpointError:
            raise
        except (ValueError, KeyError, IndexError, OverflowError) as error:
            if "GGMLQuantizationType" in str(error):
                problem = f"a tensor's type is not one that the gguf package knows ({excerpt(str(error))})"
                fix = "Update that package. If the type is some fork's own, use a release in a standard type."
                raise UnsupportedFile(file.path, problem, fix) from None
            problem = f"the GGUF header cannot be read: {excerpt(str(error), 200)}"
            raise CheckpointError(file.path, problem, CHECK_THE_COPY) from None

    def value(self, key: str) -> Any:
        """A field as Python values: None if absent, and a list for an array, whose strings stay bytes."""
        field = self.fields.get(key)
        if field is None:
            return None
        if field.types[0] == GGUFValueType.ARRAY:
            return self._read_array(int(field.parts[-1][0]), keep=True)[1]
        if field.types[0] == GGUFValueType.STRING:
            return field.parts[-1].tobytes().decode(errors="replace")
        return field.parts[-1].item()

    def _check_preamble(self) -> None:
        self._require(_PREAMBLE.size)
        _, version, tensors, fields = _PREAMBLE.unpack(self._file.read_bytes(0, _PREAMBLE.size))
        if version not in (2, 3):
            problem = f"GGUF version {version} is not supported: the file is damaged, big-endian or too new"
            raise UnsupportedFile(self._file.path, problem, CHECK_THE_COPY)
        check_tensor_count(self._file, max(tensors, 1))  # The first part of a split model may have none.
        if fields > MAX_FIELDS:
            problem = f"the header lists {fields:,} fields, over the limit of {MAX_FIELDS:,}"
            raise UnsupportedFile(self._file.path, problem, OVER_A_LIMIT)

    def _require(self, end: int) -> None:
        if end > self._file.size:
            raise cut_off(self._file, end)
        # The base class sets `data_offset` once it is through the header.
        if end > MAX_HEADER_BYTES and "data_offset" not in vars(self):
            problem = f"the header is over the limit of {MAX_HEADER_BYTES:,} bytes"
            raise UnsupportedFile(self._file.path, problem, OVER_A_LIMIT)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        end = int(offset) + int(count) * np.dtype(dtype).itemsize
        self._require(end)
        if end > vars(self).get("data_offset", end):  # A tensor's bytes, which are never touched here.
            return super()._get(offset, dtype, count, override_order)
        return np.frombuffer(self._header(end)[int(offset) : end], dtype)

    def _header(self, end: int) -> bytes:
        """The start of the file, up to `end` at least. The base class's mapping could vanish."""
        if end > len(self._start):
            self._start += self._file.read_bytes(len(self._start), 2 * end)
        return self._start

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        end, _ = self._read_array(orig_offs, keep=False)
        return end - orig_offs, [np.array([orig_offs])], [], [GGUFValueType.ARRAY]

    def _read_array(self, offset: int, *, keep: bool) -> tuple[int, list[Any]]:
        """Where the array at `offset` ends, and with `keep` its items."""
        self._require(offset + _ARRAY_HEAD.size)
        buffer = self._header(offset + _ARRAY_HEAD.size)
        kind, count = _ARRAY_HEAD.unpack_from(buffer, offset)
        offset += _ARRAY_HEAD.size
        if kind == GGUFValueType.ARRAY:
            raise ValueError("it nests arrays")
        if kind != GGUFValueType.STRING:
            numbers = self._get(offset, self.gguf_scalar_to_np[GGUFValueType(kind)], count)
            return offset + numbers.nbytes, numbers.tolist() if keep else []
        self._require(offset + count * _LENGTH.size)
        strings = []
        for _ in range(count):
            start = offset + _LENGTH.size
            if start > len(buffer):
                self._require(start)
                buffer = self._header(start)
            offset = start + int.from_bytes(buffer[offset:start], "little")
            if offset > self._file.size:
                break
            if keep:
                strings.append(self._header(offset)[start:offset])
        self._require(offset)
        return offset, strings
