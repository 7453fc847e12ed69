"""Launcher of the 8-bit matmul on Hopper, and the choice of its tile."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .card import HOPPER, Card
from .compiler import Source
from .errors import Unsupported
from .gemm import PROBLEM, Codes, Gemm, GemmOperands, Multiply
from .launcher import BOX_BYTES, TENSOR_MAP_BYTES, load, load_all, may_load, tensor_map
from .nest import address_of
from .rows import NO_RESIDUAL, RESIDUAL

_WARP_ROWS = 16
_PARAMS = struct.Struct(f"{TENSOR_MAP_BYTES}s" * 5 + f"{PROBLEM}{RESIDUAL}Q8x")


class Tile(NamedTuple):
    rows: int
    columns: int
    stages: int
    out_slots: int
    cluster: int

    @property
    def threads(self) -> int:
        return (self.rows // _WARP_ROWS + 2) * 32

    @property
    def shared_bytes(self) -> int:
        """The size of the kernel's `Shared`."""
        box_rows = self.stages * (self.rows + self.columns) + self.out_slots * self.rows
        return box_rows * BOX_BYTES + 8 * self.columns + 8 * (2 * self.stages + 2)


# The first is the most efficient. The others are for sizes at which it would leave multiprocessors idle.
TILES = (Tile(128, 256, 4, 2, 2), Tile(192, 192, 4, 1, 2), Tile(128, 192, 4, 2, 1), Tile(128, 128, 6, 2, 1))


@functools.lru_cache(maxsize=1024)
def _schedule(tiles: tuple[Tile, ...], rows: int, n: int, multiprocessors: int) -> tuple[int, int]:
    """Which of `tiles` finishes first, and its number of blocks."""

    def estimate(index: int) -> tuple[float, int, int]:
        tile = tiles[index]
        turns = -(-rows // (tile.rows * tile.cluster)) * -(-n // tile.columns)
        clusters = min(turns, multiprocessors // tile.cluster)
        # A narrow tile moves more bytes for each product, which costs as much as 32 more columns.
        return -(-turns // clusters) * tile.rows * (tile.columns + 32), index, clusters * tile.cluster

    return min(map(estimate, range(len(tiles))))[1:]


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


class HopperGemm(Gemm):
    """wgmma, fed and drained by the tensor copy engine."""

    name = "wgmma matmul"
    fuses_low_rank = True

    @staticmethod
    @functools.cache
    def source(operands: GemmOperands, tile: Tile, residual: bool = False) -> Source:
        return Source.of(
            "gemm_sm90",
            _PARAMS,
            TILE_M=tile.rows,
            TILE_N=tile.columns,
            STAGES=tile.stages,
            OUT_SLOTS=tile.out_slots,
            CLUSTER=tile.cluster,
            RESIDUAL=residual,
            ONE_W_SCALE=not operands.scale_stride,
            THREADS=tile.threads,
            SHARED_BYTES=tile.shared_bytes,
            **operands.macros(),
            **_wgmma_operands(tile.columns),
        )

    def __init__(self, operands: GemmOperands, card: Card, tiles: tuple[Tile, ...] = TILES) -> None:
        super().__init__(operands, card)
        if not card.generation == card.target == HOPPER or operands.out.itemsize != 2:
            raise Unsupported("wgmma is for Hopper, and for 16-bit results")
        self._tiles = tiles
        kernels = load_all(tuple(self.source(operands, tile) for tile in tiles), card)
        self._variants = [
            (kernel.launch, tile, tile.threads, tile.shared_bytes)
            for kernel, tile in zip(kernels, tiles, strict=True)
        ]
        self._residual_launches: dict[Tile, Callable[..., None]] = {}
        may_load(tuple(self.source(operands, tile, True) for tile in tiles), card)

    def _residual_launch(self, tile: Tile) -> Callable[..., None]:
        """Loaded at its first use, since most layers never add a residual."""
        if tile not in self._residual_launches:
            self._residual_launches[tile] = load(self.source(self.operands, tile, True), self.card).launch
        return self._residual_launches[tile]

    def bind(self, bias: Tensor | None, up: Tensor | None) -> Multiply:
        n, k, _, rank = sizes = self.operands.sizes(up)
        bias_address, up_address = address_of(bias), address_of(up)
        tiles, variants = self._tiles, self._variants
        device, multiprocessors = self.card.device.index, self.card.multiprocessors

        def multiply(
            rows: int,
            x: Codes,
            w: Codes,
            hidden: Tensor | None,
            y: Tensor,
            stream: int,
            residual: tuple[int, ...] = NO_RESIDUAL,
        ) -> None:
            choice, blocks = _schedule(tiles, rows, n, multiprocessors)
            launch, tile, threads, shared_bytes = variants[choice]
            if residual is not NO_RESIDUAL:
                launch = self._residual_launch(tile)
            w_box_rows = tile.columns // tile.cluster
            x_map = tensor_map(device, x[0].data_ptr(), rows, k, tile.rows)
            w_map = tensor_map(device, w[0].data_ptr(), n, k, w_box_rows)
            y_map = tensor_map(device, y.data_ptr(), rows, 2 * n, _WARP_ROWS)
            hidden_map = up_map = b""
            if hidden is not None:
                hidden_map = tensor_map(device, hidden.data_ptr(), rows, 2 * rank, tile.rows)
                up_map = tensor_map(device, up_address, n, 2 * rank, w_box_rows)
            maps = x_map, hidden_map, w_map, up_map, y_map
            params = _PARAMS.pack(*maps, x[1], w[1], bias_address, rows, *sizes, *residual, y.data_ptr())
            launch(blocks, threads, shared_bytes, stream, params)

        return multiply
