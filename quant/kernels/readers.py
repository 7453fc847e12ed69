"""Picks the nest of readers (cuda/readers.cuh) for a weight or an input, and packs its `Matrix`."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..formats.gguf import GgufLayout
from ..formats.grouped import GroupedInt8Layout
from ..layout import Tensors, as_matrix
from ..packed import PackedWeight
from .errors import Unsupported

RUN = 8
STRIP = 256
MATRIX = struct.Struct("6Qq4i")

ELEMENT_TYPES = {
    torch.float32: "F32",
    torch.bfloat16: "Bf16",
    torch.float16: "F16",
    torch.float8_e4m3fn: "E4m3",
    torch.float8_e5m2: "E5m2",
    torch.int8: "I8",
}

_ELEMENTWISE = ("float8_e4m3fn", "float8_e5m2", "int8_tensorwise")
_PACKED = ("nvfp4", "mxfp8", "convrot_w4a4", "asym_w4a8_int8", "w6a8_int8")


def element_type(dtype: torch.dtype) -> str:
    if dtype not in ELEMENT_TYPES:
        raise Unsupported(f"there is no kernel for {dtype}")
    return ELEMENT_TYPES[dtype]


def rotation_of(weight: PackedWeight) -> int | None:
    """The group by which the stored weight is rotated."""
    group: int | None = weight.options.get("convrot_groupsize")
    return group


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

    @property
    def ragged(self) -> bool:
        return self.columns % RUN != 0

    def wrapped(self, outer: str, *arguments: str | int) -> Reader:
        listed = ", ".join(map(str, (self.type, *arguments)))
        return replace(self, type=f"{outer}<{listed}>", reads_parts=False)

    def rotated(self, group: int | None) -> Reader:
        if group and group > STRIP:
            raise Unsupported(f"there is no kernel for rotation groups of {group}")
        return self.wrapped("Rotated", group) if group else self

    def smoothed(self, weight: PackedWeight) -> Reader:
        """Times the weight's pre_quant_scale, if it has one."""
        smoothing = weight.tensors.get("pre_quant_scale")
        if smoothing is None:
            return self
        if len(smoothing) != self.columns:
            raise Unsupported("pre_quant_scale does not follow the stored rows")
        return self.wrapped("ColumnScaled", int(self.ragged))

    def matrix(self, tensors: Tensors) -> bytes:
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


def dense(dtype: torch.dtype, rows: int, columns: int) -> Reader:
    name = f"Elements<{element_type(dtype)}, {int(columns % RUN != 0)}>"
    return Reader(name, rows, columns, columns * dtype.itemsize)


def is_read_by_expert(weight: PackedWeight) -> bool:
    """In a bank of a packed format each expert is padded and scaled alone, so no reader takes it whole."""
    return weight.format in _PACKED and weight.tensors["weight"].ndim == 3


def stored_codes(weight: PackedWeight) -> Reader:
    """Before any row scale, correction or rotation: what the 8-bit tensor cores take of an 8-bit format."""
    stored, layout = weight.tensors["weight"], weight.layout
    if not stored.numel() or math.prod(weight.shape) >= 2**31:
        raise Unsupported("the weight is empty, or too large for 32-bit indices")
    if issubclass(layout, GgufLayout):
        # Blocks that run on from row to row are one long row.
        *leading, columns = layout.stored_shape(weight)
        name = f"Gguf<{layout.name.removeprefix('gguf_').upper()}>"
        # These two are read in so many 2-byte pieces that spreading them out costs more than it saves.
        reads_parts = layout.name not in ("gguf_q8_0", "gguf_q6_k")
        return Reader(name, math.prod(leading), columns, stored.shape[-1], reads_parts=reads_parts)
    rows, columns = as_matrix(weight.shape or (1,))
    if weight.is_plain:
        return dense(stored.dtype, rows, columns)
    if weight.format in _ELEMENTWISE:
        # A bank may have a scale for each row of each expert.
        rows = max(rows, weight.tensors["weight_scale"].numel())
        return _with_row_scales(dense(stored.dtype, rows, stored.numel() // rows), weight, "weight_scale")
    if weight.format not in _PACKED:
        raise Unsupported(f"there is no kernel for {weight.format}")
    return _packed_codes(weight, Reader("", rows, columns, stored.shape[1]))


def _packed_codes(weight: PackedWeight, reader: Reader) -> Reader:
    tensors = weight.tensors
    if weight.format in ("nvfp4", "mxfp8"):
        return replace(
            reader,
            type=weight.format.capitalize(),
            block_scales="weight_scale",
            row_scales="weight_scale_2",
            blocks_in_row=tensors["weight_scale"].shape[1],
        )
    if reader.row_bytes % 4:
        raise Unsupported("the packed rows are not whole words")
    if weight.format == "convrot_w4a4":
        return _with_row_scales(replace(reader, type="Int4"), weight, "weight_scale")
    assert issubclass(weight.layout, GroupedInt8Layout)
    group, scales = weight.options["group_size"], tensors["weight_s_rel"]
    if group % RUN:
        raise Unsupported(f"there is no kernel for groups of {group}")
    has_codebook = int("weight_codebook" in tensors)
    name = f"Grouped<{weight.layout.bits}, {group}, {element_type(scales.dtype)}, {has_codebook}>"
    grouped = replace(reader, type=name, block_scales="weight_s_rel", blocks_in_row=scales.shape[1])
    return _with_row_scales(grouped, weight, "weight_s_channel")


def _with_row_scales(reader: Reader, weight: PackedWeight, suffix: str) -> Reader:
    return replace(reader, row_scales=suffix, row_scale_stride=int(weight.tensors[suffix].numel() > 1))


def stored_values(weight: PackedWeight) -> Reader:
    """Scaled, but still rotated and without pre_quant_scale: a layer can apply those to its input."""
    reader = _row_scaled(stored_codes(weight))
    correction = weight.tensors.get("weight_correction")
    if correction is None:
        return reader
    return reader.wrapped("Corrected", weight.options["group_size"], element_type(correction.dtype))


def true_values(weight: PackedWeight) -> Reader:
    """What `weight.dequantize` gives, by the same steps in the same order."""
    group = rotation_of(weight)
    if "weight_correction" in weight.tensors:
        return stored_values(weight).rotated(group).smoothed(weight)
    codes = stored_codes(weight)
    unrotated = codes.wrapped("RotatedIntegers") if group == STRIP else codes.rotated(group)
    return _row_scaled(unrotated).smoothed(weight)


def _row_scaled(reader: Reader) -> Reader:
    # nvfp4's scale for the tensor is not one of these: its reader folds that into each block's.
    has_row_scales = reader.row_scales in ("weight_scale", "weight_s_channel")
    return reader.wrapped("RowScaled") if has_row_scales else reader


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
