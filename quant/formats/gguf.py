"""GGUF's quantized types: self-contained blocks of 32 or 256 values, scales included."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..kernels.nest import Reader
from ..packed import Layout, Options, PackedWeight, Shape, Tensors
from . import gguf_blocks
from .checks import as_bytes, require_finite, wrong_tensor

_CHECKED_BYTES = 1 << 16


class GgufLayout(Layout):
    """weight: uint8, the blocks in order. Its shape is (*shape[:-1], bytes in a row) where rows are
    whole blocks, and flat where a block runs on into the next row.
    """

    block_values: ClassVar[int]
    block_bytes: ClassVar[int]
    #: The bytes of a block that hold its fp16 factors.
    factors: ClassVar[slice]
    decode_blocks: ClassVar[Callable[..., Tensor]]
    required = ("weight",)

    @classmethod
    def read(cls, tensors: Tensors, options: Options) -> PackedWeight:
        blocks = as_bytes(tensors, "weight", torch.uint8)
        if blocks.shape[-1] % cls.block_bytes:
            raise wrong_tensor("weight", blocks, f"whole blocks of {cls.block_bytes} bytes")
        shape = options.get("orig_shape") or cls._value_shape(blocks)
        if math.prod(shape) != math.prod(cls._value_shape(blocks)):
            raise wrong_tensor("weight", blocks, f"the blocks of shape {list(shape)}")
        rows = () if shape[-1] % cls.block_values else shape[:-1]
        return PackedWeight(cls, shape, {"weight": blocks.reshape(*rows, -1)})

    @classmethod
    def decode(cls, weight: PackedWeight) -> Tensor:
        return cls.decode_blocks(weight.tensors["weight"].reshape(-1, cls.block_bytes))

    @classmethod
    def check_first_factors(cls, blocks: Tensor) -> None:
        """Factors lie among the codes, so checking them all would mean reading the whole file."""
        first = blocks.view(-1, cls.block_bytes)[: _CHECKED_BYTES // cls.block_bytes]
        require_finite(cls.factors_of(first), "a block's scale")

    @classmethod
    def factors_of(cls, blocks: Tensor) -> Tensor:
        return blocks[:, cls.factors].clone(memory_format=torch.contiguous_format).view(torch.float16)

    @classmethod
    def reader(cls, weight: PackedWeight) -> Reader | None:
        # Blocks that run on from row to row are one long row.
        *leading, columns = cls.stored_shape(weight)
        name = f"Gguf<{cls.name.removeprefix('gguf_').upper()}>"
        # These two are read in so many 2-byte pieces that spreading them out costs more than it saves.
        reads_parts = cls.name not in ("gguf_q8_0", "gguf_q6_k")
        row_bytes = weight.tensors["weight"].shape[-1]
        return Reader(name, math.prod(leading), columns, row_bytes, reads_parts=reads_parts)

    @classmethod
    def reshape(cls, weight: PackedWeight, shape: Shape) -> PackedWeight:
        blocks = cls.read({"weight": weight.tensors["weight"].flatten()}, {"orig_shape": shape})
        return replace(blocks, source=weight.source)

    @classmethod
    def stored_shape(cls, weight: PackedWeight) -> Shape:
        return cls._value_shape(weight.tensors["weight"])

    @classmethod
    def row_granule(cls, weight: PackedWeight) -> int | None:
        return 1 if weight.tensors["weight"].ndim > 1 else None

    @classmethod
    def _value_shape(cls, blocks: Tensor) -> Shape:
        return (*blocks.shape[:-1], blocks.shape[-1] // cls.block_bytes * cls.block_values)


def block_layout(
    decode: Callable[..., Tensor],
    block_values: int,
    block_bytes: int,
    factors: slice,
    base: type[GgufLayout] = GgufLayout,
) -> type[GgufLayout]:
    members: dict[str, Any] = {
        "name": f"gguf_{decode.__name__}",
        "block_values": block_values,
        "block_bytes": block_bytes,
        "factors": factors,
        "decode_blocks": staticmethod(decode),
    }
    return type(f"Gguf{decode.__name__.upper()}Layout", (base,), members)


GGUF_LAYOUTS = (
    block_layout(gguf_blocks.q8_0, 32, 34, slice(0, 2)),
    block_layout(gguf_blocks.q5_1, 32, 24, slice(0, 4)),
    block_layout(gguf_blocks.q5_0, 32, 22, slice(0, 2)),
    block_layout(gguf_blocks.q4_1, 32, 20, slice(0, 4)),
    block_layout(gguf_blocks.q4_0, 32, 18, slice(0, 2)),
    block_layout(gguf_blocks.iq4_nl, 32, 18, slice(0, 2)),
    block_layout(gguf_blocks.q6_k, 256, 210, slice(208, 210)),
    block_layout(gguf_blocks.q5_k, 256, 176, slice(0, 4)),
    block_layout(gguf_blocks.q4_k, 256, 144, slice(0, 4)),
    block_layout(gguf_blocks.iq4_xs, 256, 136, slice(0, 2)),
    block_layout(gguf_blocks.q3_k, 256, 110, slice(108, 110)),
    block_layout(gguf_blocks.q2_k, 256, 84, slice(80, 84)),
)
