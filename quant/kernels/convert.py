"""Launchers of the kernels that rewrite a matrix: the decoders and the quantizers.

Each is built for a reader and called with a packed `Matrix`, its number of rows, addresses and a stream.
"""

from __future__ import annotations

import struct

import torch

from ..swizzle import round_up, swizzled_shape
from .card import Card
from .compiler import Source
from .errors import Unsupported
from .launcher import load
from .readers import MATRIX, RUN, STRIP, Reader, element_type

_THREADS = 256
_WARP = 32
_ONE_OUTPUT = struct.Struct(f"{MATRIX.size}sQ")
_TWO_OUTPUTS = struct.Struct(f"{MATRIX.size}s2Q")


class Converter:
    """Writes a reader's values as a dense matrix of `dtype`."""

    ROWS_PER_WARP = 4

    def __init__(self, reader: Reader, dtype: torch.dtype, card: Card) -> None:
        source = Source.of(
            "convert",
            READER=reader.type,
            OUT=element_type(dtype),
            RAGGED_ROWS=reader.ragged,
            ROWS_PER_WARP=self.ROWS_PER_WARP,
            THREADS=_THREADS,
            PARAMS_BYTES=_ONE_OUTPUT.size,
        )
        self._launch = load(source, card).launch
        self._strips = -(-reader.columns // STRIP)

    def __call__(self, matrix: bytes, rows: int, out: int, stream: int) -> None:
        warps = -(-rows // self.ROWS_PER_WARP) * self._strips
        self._launch(-(-warps * _WARP // _THREADS), _THREADS, 0, stream, _ONE_OUTPUT.pack(matrix, out))


class RowQuantizer:
    """Writes int8 or e4m3 codes, and an f32 scale for each row."""

    RUNS_PER_THREAD = 4
    MAX_THREADS = 1024

    def __init__(self, reader: Reader, dtype: torch.dtype, card: Card) -> None:
        self._threads = round_up(-(-reader.columns // (RUN * self.RUNS_PER_THREAD)), _WARP)
        if self._threads > self.MAX_THREADS:
            raise Unsupported(f"rows of {reader.columns} values do not fit in a block's registers")
        source = Source.of(
            "quantize_rows",
            READER=reader.type,
            OUT=element_type(dtype),
            RAGGED_ROWS=reader.ragged,
            RUNS_PER_THREAD=self.RUNS_PER_THREAD,
            MAX_THREADS=self.MAX_THREADS,
            PARAMS_BYTES=_TWO_OUTPUTS.size,
        )
        self._launch = load(source, card).launch

    def __call__(self, matrix: bytes, rows: int, codes: int, scales: int, stream: int) -> None:
        self._launch(rows, self._threads, 0, stream, _TWO_OUTPUTS.pack(matrix, codes, scales))


class BlockQuantizer:
    """Writes the padded codes and swizzled scales of nvfp4 (`block` 16) or mxfp8 (`block` 32)."""

    def __init__(self, reader: Reader, block: int, card: Card) -> None:
        source = Source.of(
            "quantize_blocks",
            READER=reader.type,
            BLOCK=block,
            THREADS=_THREADS,
            PARAMS_BYTES=_TWO_OUTPUTS.size,
        )
        self._launch = load(source, card).launch
        self._block, self._blocks_in_row = block, -(-reader.columns // block)

    def __call__(self, matrix: bytes, rows: int, codes: int, scales: int, stream: int) -> None:
        padded_rows, padded_blocks = swizzled_shape(rows, self._blocks_in_row)
        runs = padded_rows * padded_blocks * self._block // RUN
        self._launch(runs // _THREADS, _THREADS, 0, stream, _TWO_OUTPUTS.pack(matrix, codes, scales))
