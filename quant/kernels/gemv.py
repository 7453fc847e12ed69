"""Launcher of the fused product of a packed weight and a few rows."""

from __future__ import annotations

import struct
from collections.abc import Callable

import torch
from torch import Tensor

from ..packed import PackedWeight, Tensors
from . import readers
from .card import Card
from .compiler import Source
from .errors import Unsupported
from .launcher import current_stream, load
from .nest import MATRIX, address_of
from .readers import Inputs

_THREADS = 256
_ROWS_PER_WARP = 4
_PARAMS = struct.Struct(f"{MATRIX.size}s{MATRIX.size}s4Qq")

# A row of x is held as f32 in shared memory, of which every supported card has this much.
_SHARED_BYTES = 64 * 1024


class Gemv:
    @staticmethod
    def source(weight: PackedWeight, dtype: torch.dtype) -> Source:
        inputs = (
            readers.dense(dtype, 0, weight.shape[1])
            .smoothed(weight.tensors)
            .rotated(readers.rotation_of(weight))
        )
        # A row's scale can wait for its sum, unless an offset is added after it.
        codes = readers.stored_codes(weight)
        scales_rows = codes.unscaled and not codes.correction
        return Source.of(
            "gemv",
            _PARAMS,
            WEIGHT=(codes if scales_rows else readers.stored_values(weight)).type,
            SCALES_ROWS=scales_rows,
            INPUT=inputs.type,
            OUT=readers.element_type(dtype),
            ROWS_PER_WARP=_ROWS_PER_WARP,
            THREADS=_THREADS,
            SHARED_BYTES=_SHARED_BYTES,
        )

    def __init__(self, weight: PackedWeight, dtype: torch.dtype, card: Card) -> None:
        self._reader = reader = readers.stored_values(weight)
        if reader.ragged or reader.columns != weight.shape[1] or 4 * reader.columns > _SHARED_BYTES:
            raise Unsupported("the rows are ragged or too long")
        self._kernel = load(self.source(weight, dtype), card)
        self._dtype, self._device_index = dtype, card.device.index

    def bind(self, tensors: Tensors, bias: Tensor | None, up: Tensor | None) -> Callable[..., Tensor]:
        """The result takes x, and x through the low-rank term's down projection if there is an `up`."""
        n, k = self._reader.rows, self._reader.columns
        weight, locate = self._reader.matrix(tensors), Inputs(self._dtype, k, tensors).locate
        bias_address, up_address, rank = address_of(bias), address_of(up), 0 if up is None else up.shape[1]
        blocks = -(-n // (_ROWS_PER_WARP * _THREADS // 32))
        launch, pack, index = self._kernel.launch, _PARAMS.pack, self._device_index

        def gemv(x: Tensor, hidden: Tensor | None = None) -> Tensor:
            _alive, rows, matrix = locate(x)
            y = x.new_empty((*x.shape[:-1], n))
            params = pack(weight, matrix, bias_address, address_of(hidden), up_address, y.data_ptr(), rank)
            launch(blocks * rows, _THREADS, 4 * k, current_stream(index), params)
            return y

        return gemv
