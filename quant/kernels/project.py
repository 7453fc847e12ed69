"""Launcher of a low-rank term's down projection."""

from __future__ import annotations

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from ..fusion import Form
from .card import AMPERE, Card
from .compiler import Source
from .errors import Unsupported
from .gemm import ptx_type
from .launcher import current_stream, load
from .nest import MATRIX, STRIP, Reader
from .readers import Inputs, dense, element_type
from .recoders import Converter

_THREADS = 256
_TILE = 32
# Codes are half the size of `down`'s values, so a block takes more rows for each reading of it, unless that
# would leave half of the card idle. A row's sum is the same either way.
TALL_TILE = 64
_PARAMS = struct.Struct(f"{MATRIX.size}s2Qq")

# The kernel reads x once for each 32 ranks. Above this many rows a second reading costs more than cuBLAS.
_MOST_ROWS_TO_READ_AGAIN = 1024


def source(dtype: torch.dtype, codes: torch.dtype | None = None, tile_rows: int = _TILE) -> Source:
    return Source.of(
        "project",
        _PARAMS,
        IN=element_type(codes or dtype),
        OUT=element_type(dtype),
        LOW_RANK_TYPE=ptx_type(dtype),
        TILE=_TILE,
        TILE_ROWS=tile_rows,
        THREADS=_THREADS,
    )


def sources_for_codes(dtype: torch.dtype, form: Form) -> list[Source]:
    """All that `bind_projection_of_codes` loads, for a `down` of any size."""
    sources = [source(dtype, form.codes, rows) for rows in (_TILE, TALL_TILE)]
    if form.group or form.factors:
        sources.append(Converter.source(_in_form(dtype, _TILE, STRIP, form), dtype))
    return sources


def _in_form(dtype: torch.dtype, rank: int, columns: int, form: Form) -> Reader:
    reader = dense(dtype, rank, columns)
    return (reader.wrapped("ColumnDivided") if form.factors else reader).rotated(form.group)


def bind_projection(down: Tensor, card: Card) -> Callable[[Tensor], Tensor]:
    """x [..., K] to the values of x @ down.T in row order. K is a multiple of 8, and x is not empty."""
    (rank, k), dtype, transposed = down.shape, down.dtype, down.t()

    def through_cublas(x: Tensor) -> Tensor:
        # Autocast could change the dtype, and the kernel that reads the result sees only an address.
        return torch.mm(x.reshape(-1, k), transposed).to(dtype)

    if card.generation < AMPERE or dtype.itemsize != 2:
        return through_cublas
    try:
        launch = load(source(dtype), card).launch
    except Unsupported:
        return through_cublas
    locate, address, index = Inputs(dtype, k, {"weight": down}).locate, down.data_ptr(), card.device.index
    rank_tiles = -(-rank // _TILE)

    def project(x: Tensor) -> Tensor:
        x, rows, matrix = locate(x)
        if rank_tiles > 1 and rows > _MOST_ROWS_TO_READ_AGAIN:
            return through_cublas(x)
        hidden = x.new_empty(rows * rank)
        params = _PARAMS.pack(matrix, address, hidden.data_ptr(), rank)
        launch(-(-rows // _TILE) * rank_tiles, _THREADS, 0, current_stream(index), params)
        return hidden

    return project


def bind_projection_of_codes(down: Tensor, form: Form, card: Card) -> Callable[[int, int, int, int], Tensor]:
    """The same from the addresses of x's codes and scales, its rows and a stream: no float x need exist.

    `down` is divided by x's factors and rotated as x was. That is done on each call, because a new strength
    is written into `down` in place. The result may be followed by other values.
    """
    (rank, k), dtype = down.shape, down.dtype
    short, tall = (load(source(dtype, form.codes, rows), card).launch for rows in (_TILE, TALL_TILE))
    rank_tiles, address = -(-rank // _TILE), down.data_ptr()
    most_short_rows = card.multiprocessors // rank_tiles * _TILE
    reader, tensors = _in_form(dtype, rank, k, form), {"weight": down}
    if form.factors:
        tensors["pre_quant_scale"] = form.factors.values
    rotate = Converter(reader, dtype, card) if form.group or form.factors else None
    stored = reader.matrix(tensors)

    def project(codes: int, scales: int, rows: int, stream: int) -> Tensor:
        # One allocation holds the result and then the rotated `down`.
        hidden = down.new_empty(rank * (rows + k if rotate else rows))
        target, rotated = hidden.data_ptr(), address
        if rotate is not None:
            rotated = target + rows * rank * dtype.itemsize
            rotate(stored, rank, rotated, stream)
        matrix = MATRIX.pack(codes, 0, scales, 0, 0, 0, k, rows, k, 1, 0)
        params = _PARAMS.pack(matrix, rotated, target, rank)
        launch, tile_rows = (short, _TILE) if rows <= most_short_rows else (tall, TALL_TILE)
        launch(-(-rows // tile_rows) * rank_tiles, _THREADS, 0, stream, params)
        return hidden

    return project
