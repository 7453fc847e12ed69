"""Describes a nest of the readers in cuda/readers.cuh, and packs the `Matrix` that it reads."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from .errors import Unsupported

RUN = 8
STRIP = 256
MATRIX = struct.Struct("6Qq4i")


@dataclass(frozen=True)
class Reader:
    """A C++ type, and the sizes that it reads with."""

    type: str
    rows: int
    columns: int
    row_bytes: int
    #: The suffixes of the tensors behind the `Matrix` fields of the same names.
    block_scales: str | None = None
    row_scales: str | None = None
    row_scale_stride: int = 0
    blocks_in_row: int = 0
    #: A thread does best to read a whole part of a GGUF block.
    reads_parts: bool = False
    #: Whether `row_scales` are left to a `RowScaled` around this reader, or to the matmul.
    unscaled: bool = False
    #: The template arguments of the `Corrected` that adds the weight's offsets, if it has any.
    correction: tuple[int, str] | None = None
    #: The reader inside this one, if all that this one adds is the rotation of whole strips.
    unrotated: Reader | None = None

    @property
    def ragged(self) -> bool:
        return self.columns % RUN != 0

    def wrapped(self, outer: str, *arguments: str | int) -> Reader:
        listed = ", ".join(map(str, (self.type, *arguments)))
        return replace(self, type=f"{outer}<{listed}>", reads_parts=False, unrotated=None)

    def scaled_by(self, tensors: Mapping[str, Tensor], suffix: str) -> Reader:
        """With the tensor that holds one scale, or one for each row."""
        stride = int(tensors[suffix].numel() > 1)
        return replace(self, row_scales=suffix, row_scale_stride=stride, unscaled=True)

    def rotated(self, group: int | None) -> Reader:
        if group and group > STRIP:
            raise Unsupported(f"there is no kernel for rotation groups of {group}")
        if not group:
            return self
        return replace(self.wrapped("Rotated", group), unrotated=self if group == STRIP else None)

    def balanced(self) -> Reader:
        """Times a woven row of a `Balance`'s vectors, which `matrix` takes in pre_quant_scale's place."""
        return replace(self.wrapped("Balanced"), reads_parts=self.columns % STRIP == 0)

    def smoothed(self, tensors: Mapping[str, Tensor]) -> Reader:
        """Times the weight's pre_quant_scale, if it has one."""
        smoothing = tensors.get("pre_quant_scale")
        if smoothing is None:
            return self
        if len(smoothing) != self.columns:
            raise Unsupported("pre_quant_scale does not follow the stored rows")
        return self.wrapped("ColumnScaled", int(self.ragged))

    def matrix(self, tensors: Mapping[str, Tensor]) -> bytes:
        fields = (
            self.block_scales,
            self.row_scales,
            "pre_quant_scale",
            "weight_codebook",
            "weight_correction",
        )
        addresses = [address_of(tensors.get(suffix or "")) for suffix in ("weight", *fields)]
        sizes = (self.row_bytes, self.rows, self.columns, self.row_scale_stride, self.blocks_in_row)
        return MATRIX.pack(*addresses, *sizes)


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
