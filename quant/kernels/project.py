"""Launcher of a low-rank term's down projection."""

from __future__ import annotations

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from .card import AMPERE, Card
from .compiler import Source
from .errors import Unsupported
from .gemm import ptx_type
from .launcher import current_stream, load
from .readers import MATRIX, Inputs, element_type

_THREADS = 256
_TILE = 32
_PARAMS = struct.Struct(f"{MATRIX.size}s2Qq")

# The kernel reads x once for each 32 ranks. Above this many rows a second reading costs more than cuBLAS.
_MOST_ROWS_TO_READ_AGAIN = 1024


def source(dtype: torch.dtype) -> Source:
    return Source.of(
        "project",
        _PARAMS,
        OUT=element_type(dtype),
        LOW_RANK_TYPE=ptx_type(dtype),
        TILE=_TILE,
        THREADS=_THREADS,
    )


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
