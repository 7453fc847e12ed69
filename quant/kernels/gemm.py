"""Launchers of the 8-bit matmuls (cuda/gemm.cuh). For int8 they all give the same bits."""

from __future__ import annotations

import functools
import struct
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..swizzle import round_up
from .card import ADA, AMPERE, Card
from .compiler import Source
from .errors import Unsupported
from .launcher import load, load_all
from .nest import RUN, address_of
from .readers import element_type
from .rows import NO_RESIDUAL, RESIDUAL

PROBLEM = "3Q4iq"
TILE_ROWS = 128

_PTX_TYPES = {
    torch.int8: "s8",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
}

#: A tensor that starts with a matrix's codes, and the address of their scales.
Codes = tuple[Tensor, int]


class Multiply(Protocol):
    def __call__(
        self,
        rows: int,
        x: Codes,
        w: Codes,
        hidden: Tensor | None,
        y: Tensor,
        stream: int,
        residual: tuple[int, ...] = NO_RESIDUAL,
    ) -> None:
        """`hidden` is x @ down.T if there is an `up`. `residual` is from `Frame.residual`."""


def ptx_type(dtype: torch.dtype) -> str:
    return f'"{_PTX_TYPES[dtype]}"'


def require_tensor_core_sizes(n: int, k: int) -> None:
    if k % 16 or n % RUN:
        raise Unsupported("the tensor cores need inputs in multiples of 16 and outputs in multiples of 8")


@dataclass(frozen=True)
class GemmOperands:
    """A weight [n, k] of `codes`, against inputs of int8 or e4m3 to match."""

    n: int
    k: int
    codes: torch.dtype
    out: torch.dtype
    scale_stride: int

    @property
    def inputs(self) -> torch.dtype:
        return torch.int8 if self.codes == torch.int8 else torch.float8_e4m3fn

    def macros(self) -> dict[str, str | int]:
        integer = self.codes == torch.int8
        return {
            "OUT": element_type(self.out),
            "INTEGER_SUMS": integer,
            "SUM_TYPE": '"s32"' if integer else '"f32"',
            "X_TYPE": ptx_type(self.inputs),
            "W_TYPE": ptx_type(self.codes),
            # An f32 result takes no low-rank term here, but the code for one must still compile.
            "LOW_RANK_TYPE": ptx_type(self.out if self.out.itemsize == 2 else torch.bfloat16),
        }

    def sizes(self, up: Tensor | None) -> tuple[int, int, int, int]:
        """The end of a `Problem`: what follows m."""
        return self.n, self.k, self.scale_stride, 0 if up is None else up.shape[1]


class Gemm:
    name: str
    #: Whether it takes an `up` and a residual. If not, the caller adds them.
    fuses_low_rank = False
    #: The tensor of x's codes must have room for this many more rows. What they hold does not matter.
    spare_rows = 0

    def __init__(self, operands: GemmOperands, card: Card) -> None:
        require_tensor_core_sizes(operands.n, operands.k)
        self.operands, self.card = operands, card

    def bind(self, bias: Tensor | None, up: Tensor | None) -> Multiply:
        raise NotImplementedError


class CublasGemm(Gemm):
    """torch's int8 matmul into int32, then our scale-and-bias step."""

    name = "cuBLAS matmul"
    spare_rows = 32  # torch._int_mm refuses 16 rows or fewer.
    _SLAB_SUMS = 1 << 25
    _THREADS = 256
    _PARAMS = struct.Struct(f"{PROBLEM}2Q")

    @classmethod
    def source(cls, operands: GemmOperands) -> Source:
        return Source.of("finish_sums", cls._PARAMS, THREADS=cls._THREADS, **operands.macros())

    def __init__(self, operands: GemmOperands, card: Card) -> None:
        super().__init__(operands, card)
        self._launch = load(self.source(operands), card).launch

    def bind(self, bias: Tensor | None, up: Tensor | None) -> Multiply:
        n, k, _, _ = sizes = self.operands.sizes(None)

        # The int32 sums are twice the size of y, on the cards with the least memory: they come in slabs.
        slab_rows = round_up(self._SLAB_SUMS // n + 1, TILE_ROWS)

        def matrix(codes: Codes, first: int, rows: int) -> Tensor:
            return codes[0].view(torch.int8).view(-1)[first * k : (first + rows) * k].view(rows, k)

        def multiply(
            rows: int,
            x: Codes,
            w: Codes,
            hidden: Tensor | None,
            y: Tensor,
            stream: int,
            residual: object = (),
        ) -> None:
            for first in range(0, rows, slab_rows):
                count = min(slab_rows, rows - first)
                sums = torch._int_mm(matrix(x, first, max(count, self.spare_rows)), matrix(w, 0, n).t())
                addresses = (sums.data_ptr(), y.data_ptr() + first * n * y.itemsize)
                params = self._PARAMS.pack(
                    x[1] + 4 * first, w[1], address_of(bias), count, *sizes, *addresses
                )
                self._launch(-(-count * n // (RUN * self._THREADS)), self._THREADS, 0, stream, params)

        return multiply


class Ring(NamedTuple):
    """A tile's columns, which are also its threads, and how many slices of it are in shared memory."""

    columns: int
    stages: int

    @property
    def shared_bytes(self) -> int:
        return self.stages * (TILE_ROWS + self.columns) * 64


# A GeForce multiprocessor holds two blocks of the first, or one of the second.
RINGS = (Ring(128, 3), Ring(256, 4))


@functools.lru_cache(maxsize=1024)
def _schedule(rings: tuple[Ring, ...], rows: int, n: int, multiprocessors: int) -> tuple[int, int]:
    """Which of `rings` finishes first, and its number of blocks."""

    def estimate(index: int) -> tuple[int, int, int]:
        columns = rings[index].columns
        blocks = -(-rows // TILE_ROWS) * -(-n // columns)
        # A narrow tile moves more bytes for each product, which costs as much as 16 more columns.
        return -(-blocks // multiprocessors) * (columns + 16), index, blocks

    return min(map(estimate, range(len(rings))))[1:]


class AmpereGemm(Gemm):
    name = "mma matmul"
    _PARAMS = struct.Struct(f"{PROBLEM}5Q{RESIDUAL}")

    @classmethod
    def source(cls, operands: GemmOperands, ring: Ring = RINGS[0]) -> Source:
        return Source.of(
            "gemm_sm80",
            cls._PARAMS,
            TILE_N=ring.columns,
            STAGES=ring.stages,
            THREADS=ring.columns,
            SHARED_BYTES=ring.shared_bytes,
            **operands.macros(),
        )

    def __init__(self, operands: GemmOperands, card: Card, rings: tuple[Ring, ...] = RINGS) -> None:
        super().__init__(operands, card)
        if card.generation < (AMPERE if operands.codes == torch.int8 else ADA):
            raise Unsupported("the card is too old for our matmul")
        self.fuses_low_rank = operands.out.itemsize == 2
        self._rings = rings
        kernels = load_all(tuple(self.source(operands, ring) for ring in rings), card)
        self._variants = [
            (kernel.launch, ring.columns, ring.shared_bytes)
            for kernel, ring in zip(kernels, rings, strict=True)
        ]

    def bind(self, bias: Tensor | None, up: Tensor | None) -> Multiply:
        sizes, bias_address, up_address = self.operands.sizes(up), address_of(bias), address_of(up)
        rings, variants, multiprocessors = self._rings, self._variants, self.card.multiprocessors
        pack = self._PARAMS.pack

        def multiply(
            rows: int,
            x: Codes,
            w: Codes,
            hidden: Tensor | None,
            y: Tensor,
            stream: int,
            residual: tuple[int, ...] = NO_RESIDUAL,
        ) -> None:
            choice, blocks = _schedule(rings, rows, sizes[0], multiprocessors)
            launch, threads, shared_bytes = variants[choice]
            addresses = (x[0].data_ptr(), w[0].data_ptr(), address_of(hidden), up_address, y.data_ptr())
            params = pack(x[1], w[1], bias_address, rows, *sizes, *addresses, *residual)
            launch(blocks, threads, shared_bytes, stream, params)

        return multiply
