"""Launchers of the 8-bit matmuls (cuda/gemm.cuh). For int8 they all give the same bits."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .card import ADA, AMPERE, HOPPER, Card
from .compiler import Source
from .errors import Unsupported
from .launcher import TENSOR_MAP_BYTES, load, tensor_map
from .readers import RUN, address_of, element_type

_PROBLEM = "3Q4iq"
_TILE_ROWS = 128
_PTX_TYPES = {
    torch.int8: "s8",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
}

#: multiply(rows, x codes, address of their scales, w codes, address of theirs, hidden or None, y, stream).
#: Codes are at the start of their tensors.
Multiply = Callable[[int, Tensor, int, Tensor, int, Tensor | None, Tensor, int], None]


@dataclass(frozen=True)
class Operands:
    """A weight [n, k] of `codes`, against activations of int8 or e4m3 to match."""

    n: int
    k: int
    codes: torch.dtype
    out: torch.dtype
    scale_stride: int

    @property
    def activations(self) -> torch.dtype:
        return torch.int8 if self.codes == torch.int8 else torch.float8_e4m3fn


class Gemm:
    name: str
    #: Whether `bind` takes an `up`. If not, the caller adds the low-rank term.
    fuses_low_rank = False
    #: The tensor of x codes must have room for this many rows.
    min_rows = 0

    def __init__(self, operands: Operands, card: Card) -> None:
        if operands.k % 16 or operands.n % RUN:
            raise Unsupported("the tensor cores need inputs in multiples of 16 and outputs in multiples of 8")
        self.operands, self.card = operands, card

    def bind(self, bias: Tensor | None, up: Tensor | None) -> Multiply:
        raise NotImplementedError

    def _source(self, name: str, params: struct.Struct, **macros: str | int) -> Source:
        operands = self.operands
        integer = operands.codes == torch.int8
        return Source.of(
            name,
            OUT=element_type(operands.out),
            INTEGER_SUMS=integer,
            SUM_TYPE='"s32"' if integer else '"f32"',
            X_TYPE=f'"{_PTX_TYPES[operands.activations]}"',
            W_TYPE=f'"{_PTX_TYPES[operands.codes]}"',
            LOW_RANK_TYPE=f'"{_PTX_TYPES.get(operands.out, "bf16")}"',
            PARAMS_BYTES=params.size,
            **macros,
        )

    def _layer_fields(self, up: Tensor | None) -> tuple[int, int, int, int]:
        """The end of a `Problem`: what follows m."""
        rank = 0 if up is None else up.shape[1]
        return self.operands.n, self.operands.k, self.operands.scale_stride, rank


class CublasGemm(Gemm):
    """torch's int8 matmul into int32, then our scale-and-bias step."""

    name = "cuBLAS matmul"
    min_rows = 32  # torch._int_mm refuses 16 rows or fewer.
    _THREADS = 256
    _PARAMS = struct.Struct(f"{_PROBLEM}2Q")

    def __init__(self, operands: Operands, card: Card) -> None:
        super().__init__(operands, card)
        if operands.codes != torch.int8:
            raise Unsupported("cuBLAS takes no scale for each row of fp8")
        self._kernel = load(self._source("finish_sums", self._PARAMS, THREADS=self._THREADS), card)

    def bind(self, bias: Tensor | None, up: Tensor | None) -> Multiply:
        n, k, fields = self.operands.n, self.operands.k, self._layer_fields(None)

        def codes(tensor: Tensor, rows: int) -> Tensor:
            return tensor.view(torch.int8).view(-1)[: rows * k].view(rows, k)

        def multiply(
            rows: int,
            x: Tensor,
            x_scales: int,
            w: Tensor,
            w_scales: int,
            _: Tensor | None,
            y: Tensor,
            stream: int,
        ) -> None:
            sums = torch._int_mm(codes(x, max(rows, self.min_rows)), codes(w, n).t())
            addresses = (sums.data_ptr(), y.data_ptr())
            params = self._PARAMS.pack(x_scales, w_scales, address_of(bias), rows, *fields, *addresses)
            self._kernel.launch(-(-rows * n // (RUN * self._THREADS)), self._THREADS, 0, stream, params)

        return multiply


class AmpereGemm(Gemm):
    """mma.sync. The default ring takes 48 KB, so that a GeForce multiprocessor holds two blocks."""

    name = "mma matmul"
    _PARAMS = struct.Struct(f"{_PROBLEM}5Q")

    def __init__(self, operands: Operands, card: Card, tile_columns: int = 128, stages: int = 3) -> None:
        super().__init__(operands, card)
        if card.generation < (AMPERE if operands.codes == torch.int8 else ADA):
            raise Unsupported("the card is too old for our matmul")
        self.fuses_low_rank = operands.out.itemsize == 2
        self._tile_columns = self._threads = tile_columns
        self._shared_bytes = stages * (_TILE_ROWS + tile_columns) * 64
        macros = {"TILE_N": tile_columns, "STAGES": stages, "SHARED_BYTES": self._shared_bytes}
        self._kernel = load(self._source("gemm_sm80", self._PARAMS, THREADS=self._threads, **macros), card)

    def bind(self, bias: Tensor | None, up: Tensor | None) -> Multiply:
        fields, bias_address, up_address = self._layer_fields(up), address_of(bias), address_of(up)
        tiles_across = -(-self.operands.n // self._tile_columns)
        launch, pack, threads, shared_bytes = (
            self._kernel.launch,
            self._PARAMS.pack,
            self._threads,
            self._shared_bytes,
        )

        def multiply(
            rows: int,
            x: Tensor,
            x_scales: int,
            w: Tensor,
            w_scales: int,
            hidden: Tensor | None,
            y: Tensor,
            stream: int,
        ) -> None:
            addresses = (x.data_ptr(), w.data_ptr(), address_of(hidden), up_address, y.data_ptr())
            params = pack(x_scales, w_scales, bias_address, rows, *fields, *addresses)
            launch(-(-rows // _TILE_ROWS) * tiles_across, threads, shared_bytes, stream, params)

        return multiply


class HopperTile(NamedTuple):
    columns: int
    stages: int
    out_slots: int
    cluster: int
    overlap: int = 1

    @property
    def shared_bytes(self) -> int:
        ring = self.stages * (_TILE_ROWS + self.columns) * 128
        return ring + self.out_slots * _TILE_ROWS * 128 + 8 * self.columns + 8 * (2 * self.stages + 2)


HOPPER_TILES = (HopperTile(256, 4, 2, 2), HopperTile(128, 6, 2, 2))


@functools.lru_cache(maxsize=1024)
def _schedule(tiles: tuple[HopperTile, ...], rows: int, n: int, multiprocessors: int) -> tuple[int, int]:
    """Which of `tiles` finishes first, and its number of blocks."""

    def estimate(index: int) -> tuple[float, int, int]:
        tile = tiles[index]
        turns = -(-rows // (_TILE_ROWS * tile.cluster)) * -(-n // tile.columns)
        clusters = min(turns, multiprocessors // tile.cluster)
        # A narrow tile moves more bytes for each product, which costs as much as 32 more columns.
        return -(-turns // clusters) * (tile.columns + 32), index, clusters * tile.cluster

    return min(map(estimate, range(len(tiles))))[1:]


class HopperGemm(Gemm):
    """wgmma, fed and drained by the tensor copy engine."""

    name = "wgmma matmul"
    fuses_low_rank = True
    _THREADS = 320
    _PARAMS = struct.Struct(f"{TENSOR_MAP_BYTES}s" * 5 + f"{_PROBLEM}16x")

    def __init__(self, operands: Operands, card: Card, tiles: tuple[HopperTile, ...] = HOPPER_TILES) -> None:
        super().__init__(operands, card)
        if not card.generation == card.target == HOPPER or operands.out.itemsize != 2:
            raise Unsupported("wgmma is for Hopper, and for 16-bit results")
        self._tiles = tiles
        self._variants = [
            (load(self._tile_source(tile), card).launch, tile.columns // tile.cluster, tile.shared_bytes)
            for tile in tiles
        ]

    def _tile_source(self, tile: HopperTile) -> Source:
        return self._source(
            "gemm_sm90",
            self._PARAMS,
            TILE_N=tile.columns,
            STAGES=tile.stages,
            OUT_SLOTS=tile.out_slots,
            CLUSTER=tile.cluster,
            OVERLAP=tile.overlap,
            THREADS=self._THREADS,
            SHARED_BYTES=tile.shared_bytes,
            **_wgmma_operands(tile.columns),
        )

    def bind(self, bias: Tensor | None, up: Tensor | None) -> Multiply:
        n, k, _, rank = fields = self._layer_fields(up)
        bias_address, up_address = address_of(bias), address_of(up)
        tiles, variants, pack, threads = self._tiles, self._variants, self._PARAMS.pack, self._THREADS
        device, multiprocessors = self.card.device.index, self.card.multiprocessors

        def multiply(
            rows: int,
            x: Tensor,
            x_scales: int,
            w: Tensor,
            w_scales: int,
            hidden: Tensor | None,
            y: Tensor,
            stream: int,
        ) -> None:
            choice, blocks = _schedule(tiles, rows, n, multiprocessors)
            launch, w_box_rows, shared_bytes = variants[choice]
            x_map = tensor_map(device, x.data_ptr(), rows, k, _TILE_ROWS)
            w_map = tensor_map(device, w.data_ptr(), n, k, w_box_rows)
            y_map = tensor_map(device, y.data_ptr(), rows, 2 * n, 16)
            hidden_map = up_map = b""
            if hidden is not None:
                hidden_map = tensor_map(device, hidden.data_ptr(), rows, 2 * rank, _TILE_ROWS)
                up_map = tensor_map(device, up_address, n, 2 * rank, w_box_rows)
            params = pack(
                x_map, hidden_map, w_map, up_map, y_map, x_scales, w_scales, bias_address, rows, *fields
            )
            launch(blocks, threads, shared_bytes, stream, params)

        return multiply


@functools.cache
def _wgmma_operands(columns: int) -> dict[str, str]:
    """The parts of wgmma's asm statement that list a thread's accumulators one by one."""
    count = columns // 2
    registers = ", ".join(f"%{index}" for index in range(count))
    return {
        "WGMMA_SHAPE": f'"m64n{columns}"',
        "MATRIX_OPERANDS": f'"{{{registers}}}, %{count}, %{count + 1}"',
        "KEEP_OPERAND": f'"%{count + 2}"',
        "SUM_CONSTRAINTS": ", ".join(f'"+r"(sums[{index}])' for index in range(count)),
    }


def best_gemm(operands: Operands, card: Card) -> Gemm:
    for kind in (HopperGemm, AmpereGemm):
        try:
            return kind(operands, card)
        except Unsupported:
            if kind is AmpereGemm and operands.codes != torch.int8:
                raise
    return CublasGemm(operands, card)
