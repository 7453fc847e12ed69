"""Picks the nest of readers (cuda/readers.cuh) for a weight or an input."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..packed import PackedWeight, Tensors, as_matrix
from .errors import Unsupported
from .nest import MATRIX, RUN, STRIP, Reader, address_of

ELEMENT_TYPES = {
    torch.float32: "F32",
    torch.bfloat16: "Bf16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "E4m3",
    torch.float8_e5m2: "E5m2",
    torch.int8: "I8",
}


def element_type(dtype: torch.dtype) -> str:
    if dtype not in ELEMENT_TYPES:
        raise Unsupported(f"there is no kernel for {dtype}")
    return ELEMENT_TYPES[dtype]


def rotation_of(weight: PackedWeight) -> int | None:
    """The group by which the stored weight is rotated."""
    group: int | None = weight.options.get("convrot_groupsize")
    return group


def dense(dtype: torch.dtype, rows: int, columns: int) -> Reader:
    name = f"Elements<{element_type(dtype)}, {int(columns % RUN != 0)}>"
    return Reader(name, rows, columns, columns * dtype.itemsize)


def packed_rows(type: str, weight: PackedWeight) -> Reader:
    """For a reader that loads whole words from each row of a matrix of codes."""
    row_bytes = weight.tensors["weight"].shape[1]
    if row_bytes % 4:
        raise Unsupported("the packed rows are not whole words")
    return Reader(type, *as_matrix(weight.shape), row_bytes)


def is_read_by_expert(weight: PackedWeight) -> bool:
    """In a bank of a packed format each expert is padded and scaled alone, so no reader takes it whole."""
    return weight.layout.read_by_expert and weight.tensors["weight"].ndim == 3


def stored_codes(weight: PackedWeight) -> Reader:
    """Before any row scale, correction or rotation: what the 8-bit tensor cores take of an 8-bit format."""
    stored = weight.tensors["weight"]
    if not stored.numel() or math.prod(weight.shape) >= 2**31:
        raise Unsupported("the weight is empty, or too large for 32-bit indices")
    if weight.is_plain:
        return dense(stored.dtype, *as_matrix(weight.shape or (1,)))
    reader = weight.layout.reader(weight)
    if reader is None:
        raise Unsupported(f"there is no kernel for {weight.format}")
    return reader


def stored_values(weight: PackedWeight) -> Reader:
    """Scaled, but still rotated and without pre_quant_scale: a layer can apply those to its input."""
    reader = _row_scaled(stored_codes(weight))
    return reader.wrapped("Corrected", *reader.correction) if reader.correction else reader


def true_values(weight: PackedWeight) -> Reader:
    """What `weight.dequantize` gives, by the same steps in the same order."""
    group, codes = rotation_of(weight), stored_codes(weight)
    if codes.correction:
        return stored_values(weight).rotated(group).smoothed(weight.tensors)
    unrotated = codes.wrapped("RotatedIntegers") if group == STRIP else codes.rotated(group)
    return _row_scaled(unrotated).smoothed(weight.tensors)


def _row_scaled(reader: Reader) -> Reader:
    return reader.wrapped("RowScaled") if reader.unscaled else reader


class Inputs:
    """Finds the rows of a layer's input where they lie, and copies only those that a kernel cannot read."""

    def __init__(self, dtype: torch.dtype, columns: int, tensors: Tensors) -> None:
        self._dtype, self._columns, self._row_bytes = dtype, columns, columns * dtype.itemsize
        self._device_index = tensors["weight"].get_device()
        self._smoothing = address_of(tensors.get("pre_quant_scale"))

    def locate(self, x: Tensor, scale: int = 0) -> tuple[Tensor, int, bytes]:
        """A tensor to keep alive until the launch, the number of rows, and their `Matrix`.

        `scale` is the address that a `Divided` reader takes its divisor from.
        """
        columns, row_bytes = self._columns, self._row_bytes
        # A kernel sees only addresses, so a wrong input would give a wrong picture rather than an error.
        if x.dtype is not self._dtype or x.shape[-1] != columns or x.get_device() != self._device_index:
            raise ValueError(
                f"The layer takes {self._dtype} [..., {columns}] on cuda:{self._device_index}, "
                f"not {x.dtype} {list(x.shape)} on {x.device}."
            )
        if not x.is_contiguous():
            x = x.reshape(-1, columns)
            row_bytes = x.stride(0) * x.element_size()
        address = x.data_ptr()
        if (address | row_bytes) % 16 or x.stride(-1) != 1:
            x = x.clone(memory_format=torch.contiguous_format)
            address, row_bytes = x.data_ptr(), self._row_bytes
        rows = x.numel() // columns
        return x, rows, MATRIX.pack(address, 0, scale, self._smoothing, 0, 0, row_bytes, rows, columns, 0, 0)
