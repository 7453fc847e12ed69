"""Launcher of the fused product of a packed weight and a few rows."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..packed import PackedWeight, Tensors
from ..swizzle import round_up
from . import readers
from .card import Card
from .compiler import Source
from .errors import Unsupported
from .launcher import Kernel, current_stream, load
from .nest import MATRIX, RUN, address_of
from .readers import Inputs

MOST_LAYERS = 4
_MOST_THREADS = 256
#: By the rows of x that a block takes: its rows of the weight, and the blocks on a multiprocessor.
_TILES = {1: (8, 3), 2: (8, 2), 4: (4, 2)}
#: The same where a thread takes a whole part of a GGUF block.
_TILES_OF_PARTS = {1: (4, 3)}
_PART = 32
_LAYER = struct.Struct(f"{MATRIX.size}s{MATRIX.size}s4Q2I")
_PARAMS = struct.Struct(f"{MOST_LAYERS * _LAYER.size}s")


class Pending(NamedTuple):
    """One layer's product, whose result is not written until it is launched."""

    result: Tensor
    #: Those that agree in this can share a launch: the kernel, its threads, and the device.
    kind: tuple[Kernel, int, int]
    blocks: int
    params: bytes
    alive: object


def launch(products: Sequence[Pending]) -> None:
    """Up to `MOST_LAYERS` of one kind. Each gets the bits that it would get alone."""
    kernel, threads, index = products[0].kind
    params = _PARAMS.pack(b"".join([each.params for each in products]))
    kernel.launch(sum([each.blocks for each in products]), threads, 0, current_stream(index), params)


def tokens_for(rows: int) -> int:
    """How many rows of x should share the decoding of a weight."""
    return rows if rows in _TILES else max(_TILES)


def _tile(weight: PackedWeight, tokens: int) -> tuple[int, int, int]:
    """A thread's columns, a block's rows of the weight, and the blocks on a multiprocessor."""
    is_plain = readers.stored_values(weight).reads_parts and not readers.rotation_of(weight)
    return (
        (_PART, *_TILES_OF_PARTS[tokens])
        if is_plain and tokens in _TILES_OF_PARTS
        else (RUN, *_TILES[tokens])
    )


class Gemv:
    @staticmethod
    def source(weight: PackedWeight, dtype: torch.dtype, tokens: int = 1) -> Source:
        inputs = (
            readers.dense(dtype, 0, weight.shape[1])
            .smoothed(weight.tensors)
            .rotated(readers.rotation_of(weight))
        )
        # A row's scale can wait for its sum, unless an offset is added after it.
        codes = readers.stored_codes(weight)
        scales_rows = codes.unscaled and not codes.correction
        span, block_rows, resident_blocks = _tile(weight, tokens)
        return Source.of(
            "gemv",
            _PARAMS,
            WEIGHT=(codes if scales_rows else readers.stored_values(weight)).type,
            SCALES_ROWS=scales_rows,
            INPUT=inputs.type,
            OUT=readers.element_type(dtype),
            TOKENS=tokens,
            SPAN=span,
            BLOCK_ROWS=block_rows,
            RESIDENT_BLOCKS=resident_blocks,
            MOST_THREADS=_MOST_THREADS,
            LAYERS=MOST_LAYERS,
        )

    def __init__(self, weight: PackedWeight, dtype: torch.dtype, card: Card, tokens: int = 1) -> None:
        self._reader = reader = readers.stored_values(weight)
        if reader.ragged or reader.columns != weight.shape[1]:
            raise Unsupported("the rows are ragged")
        # With fewer than two runs, a thread would spend much of its time on adding up.
        span, self._block_rows, _ = _tile(weight, tokens)
        spans, fewest_rounds = reader.columns // span, 2 if span == RUN else 1
        threads = round_up(-(-spans // max(-(-spans // _MOST_THREADS), fewest_rounds)), 32)
        self._kind = load(self.source(weight, dtype, tokens), card), threads, card.device.index
        self._dtype, self._tokens = dtype, tokens

    def bind_pending(
        self, tensors: Tensors, bias: Tensor | None, up: Tensor | None
    ) -> Callable[..., Pending]:
        """The result takes x, and x through the low-rank term's down projection if there is an `up`."""
        n, k, tokens, kind = self._reader.rows, self._reader.columns, self._tokens, self._kind
        weight, locate = self._reader.matrix(tensors), Inputs(self._dtype, k, tensors).locate
        bias_address, up_address, rank = address_of(bias), address_of(up), 0 if up is None else up.shape[1]
        tiles, held = -(-n // self._block_rows), (tensors, bias, up)

        def pending(x: Tensor, hidden: Tensor | None = None) -> Pending:
            located, rows, matrix = locate(x)
            y, blocks = x.new_empty((*x.shape[:-1], n)), tiles * -(-rows // tokens)
            addresses = bias_address, address_of(hidden), up_address, y.data_ptr()
            params = _LAYER.pack(weight, matrix, *addresses, rank, blocks)
            return Pending(y, kind, blocks, params, (located, hidden, held))

        return pending

    def bind(self, tensors: Tensors, bias: Tensor | None, up: Tensor | None) -> Callable[..., Tensor]:
        """The same, launched at once."""
        pending = self.bind_pending(tensors, bias, up)

        def gemv(x: Tensor, hidden: Tensor | None = None) -> Tensor:
            product = pending(x, hidden)
            launch((product,))
            return product.result

        return gemv
