"""Launchers of the kernels that go once through a matrix: the decoders and the quantizers.

Each is built for a reader, and called with a packed `Matrix`, its number of rows, addresses and a stream.
"""

from __future__ import annotations

import struct

import torch

from ..swizzle import round_up, swizzled_shape
from .card import Card
from .compiler import Source
from .errors import Unsupported
from .launcher import load
from .nest import MATRIX, RUN, STRIP, Reader
from .readers import element_type

_WARP = 32
_THREADS = 256
_ROWS_PER_WARP = 4
_PATCH_MACROS = {"THREADS": _THREADS, "ROWS_PER_WARP": _ROWS_PER_WARP}
_CODES_AND_SCALES = struct.Struct(f"{MATRIX.size}s2Q")


def _patch_blocks(rows: int, columns: int) -> int:
    """The grid that patch.cuh needs."""
    warps = -(-rows // _ROWS_PER_WARP) * -(-columns // STRIP)
    return -(-warps * _WARP // _THREADS)


class Converter:
    """Writes a reader's values as a dense matrix of `dtype`."""

    _PARAMS = struct.Struct(f"{MATRIX.size}sQ")

    @classmethod
    def source(cls, reader: Reader, dtype: torch.dtype) -> Source:
        out = element_type(dtype)
        return Source.of(
            "convert", cls._PARAMS, READER=reader.type, OUT=out, RAGGED_ROWS=reader.ragged, **_PATCH_MACROS
        )

    def __init__(self, reader: Reader, dtype: torch.dtype, card: Card) -> None:
        self._launch, self._columns = load(self.source(reader, dtype), card).launch, reader.columns

    def __call__(self, matrix: bytes, rows: int, out: int, stream: int) -> None:
        self._launch(_patch_blocks(rows, self._columns), _THREADS, 0, stream, self._PARAMS.pack(matrix, out))


class ScaleFinder:
    """Raises an f32 that starts at zero to the scale that brings a reader's values within `limit`."""

    _PARAMS = struct.Struct(f"{MATRIX.size}sQf4x")

    @classmethod
    def source(cls, reader: Reader) -> Source:
        return Source.of("find_scale", cls._PARAMS, READER=reader.type, **_PATCH_MACROS)

    def __init__(self, reader: Reader, limit: float, card: Card) -> None:
        self._launch = load(self.source(reader), card).launch
        self._columns = reader.columns
        self._limit = limit

    def __call__(self, matrix: bytes, rows: int, scale: int, stream: int) -> None:
        params = self._PARAMS.pack(matrix, scale, self._limit)
        self._launch(_patch_blocks(rows, self._columns), _THREADS, 0, stream, params)


class ColumnSurvey:
    """Gives `balance.survey` of a reader's values."""

    _PARAMS = struct.Struct(f"{MATRIX.size}sQ")
    _BAND = 128

    @classmethod
    def source(cls, reader: Reader) -> Source:
        return Source.of("survey_columns", cls._PARAMS, READER=reader.type, BAND=cls._BAND, THREADS=_THREADS)

    def __init__(self, reader: Reader, card: Card) -> None:
        self._launch, self._reader, self._device = load(self.source(reader), card).launch, reader, card.device

    def __call__(self, matrix: bytes, stream: int) -> torch.Tensor:
        bands, columns = -(-self._reader.rows // self._BAND), self._reader.columns
        sums = torch.empty((bands, 2, columns), dtype=torch.float32, device=self._device)
        blocks = -(-bands * -(-columns // STRIP) * _WARP // _THREADS)
        self._launch(blocks, _THREADS, 0, stream, self._PARAMS.pack(matrix, sums.data_ptr()))
        # A card's own sum would take an order that depends on its size. Doubles hide any order.
        return sums.sum(0, dtype=torch.float64).float()


class RowComparer:
    """Gives `rewrite.differences` of a reader's rows, which must need no rotation."""

    _PARAMS = struct.Struct(f"{MATRIX.size}s{MATRIX.size}s4Q")
    _TILE = 4
    _THREADS = 96  # The usual 33 tokens are nine tiles, so a block's warps share their rows.

    @classmethod
    def source(cls, reader: Reader, dtype: torch.dtype) -> Source:
        return Source.of(
            "compare_rows",
            cls._PARAMS,
            READER=reader.type,
            IN=element_type(dtype),
            TILE=cls._TILE,
            THREADS=cls._THREADS,
        )

    def __init__(self, reader: Reader, dtype: torch.dtype, card: Card) -> None:
        self._launch = load(self.source(reader, dtype), card).launch
        self._rows, self._device = reader.rows, card.device

    def __call__(
        self, weight: bytes, x: bytes, tokens: int, codes: int, scales: int, noise: int, stream: int
    ) -> torch.Tensor:
        out = torch.empty((self._rows, tokens), dtype=torch.float32, device=self._device)
        warps = -(-self._rows // self._TILE) * -(-tokens // self._TILE)
        params = self._PARAMS.pack(weight, x, codes, scales, noise, out.data_ptr())
        self._launch(-(-warps * _WARP // self._THREADS), self._THREADS, 0, stream, params)
        return out


class RowQuantizer:
    """Writes int8 or e4m3 codes, and an f32 scale for each row."""

    _RUNS_PER_THREAD = 4
    _MAX_THREADS = 1024

    @classmethod
    def source(cls, reader: Reader, dtype: torch.dtype, by_reciprocal: bool = False) -> Source:
        inner = reader.unrotated or reader
        return Source.of(
            "quantize_rows",
            _CODES_AND_SCALES,
            READER=inner.type,
            READS_PARTS=inner.reads_parts,
            BY_RECIPROCAL=by_reciprocal,
            ROTATES=inner is not reader,
            OUT=element_type(dtype),
            RAGGED_ROWS=reader.ragged,
            RUNS_PER_THREAD=cls._RUNS_PER_THREAD,
            MAX_THREADS=cls._MAX_THREADS,
        )

    def __init__(self, reader: Reader, dtype: torch.dtype, card: Card, by_reciprocal: bool = False) -> None:
        self._threads = round_up(-(-reader.columns // (RUN * self._RUNS_PER_THREAD)), _WARP)
        if self._threads > self._MAX_THREADS:
            raise Unsupported(f"rows of {reader.columns} values do not fit in a block's registers")
        self._launch = load(self.source(reader, dtype, by_reciprocal), card).launch

    def __call__(self, matrix: bytes, rows: int, codes: int, scales: int, stream: int) -> None:
        self._launch(rows, self._threads, 0, stream, _CODES_AND_SCALES.pack(matrix, codes, scales))


class BlockQuantizer:
    """Writes the padded codes and swizzled scales of nvfp4 (`block` 16) or mxfp8 (`block` 32)."""

    @staticmethod
    def source(reader: Reader, block: int) -> Source:
        return Source.of(
            "quantize_blocks", _CODES_AND_SCALES, READER=reader.type, BLOCK=block, THREADS=_THREADS
        )

    def __init__(self, reader: Reader, block: int, card: Card) -> None:
        self._launch = load(self.source(reader, block), card).launch
        self._block, self._blocks_in_row = block, -(-reader.columns // block)

    def __call__(self, matrix: bytes, rows: int, codes: int, scales: int, stream: int) -> None:
        padded_rows, padded_blocks = swizzled_shape(rows, self._blocks_in_row)
        runs = padded_rows * padded_blocks * self._block // RUN
        self._launch(runs // _THREADS, _THREADS, 0, stream, _CODES_AND_SCALES.pack(matrix, codes, scales))
