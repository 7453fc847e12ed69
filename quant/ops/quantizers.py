"""Float matrices to packed weights, by our kernels."""

from __future__ import annotations

import contextlib
from dataclasses import replace

import torch
from torch import Tensor

from ..formats.nvfp4 import E2M1_MAX, E4M3_MAX
from ..kernels.card import Card
from ..kernels.errors import Unsupported
from ..kernels.launcher import current_stream
from ..kernels.nest import Reader
from ..kernels.readers import dense
from ..kernels.recoders import BlockQuantizer, Converter, RowQuantizer, ScaleFinder
from ..known_formats import get_layout_class
from ..packed import PackedWeight, Tensors
from ..quantizer import quantize
from ..rotation import rotation_group
from ..swizzle import round_up, swizzled_shape
from .plans import QuantizePlan, QuantizeRequest
from .registry import register_layout_op


class Packer:
    """Packs contiguous matrices of one type and width. It gives the twin's bytes."""

    def __init__(self, format: str, dtype: torch.dtype, columns: int, card: Card) -> None:
        self._layout, self._index = get_layout_class(format), card.device.index
        self._reader = replace(dense(dtype, 0, columns), row_scales="scale")
        self._options: dict[str, int] = {}
        self._find_scale: ScaleFinder | None = None

    def __call__(self, matrix: Tensor, scale: Tensor | None = None) -> PackedWeight:
        """`scale` is for the whole matrix, in the formats that have one. Without it, one is found."""
        reader, stream = replace(self._reader, rows=len(matrix)), current_stream(self._index)
        if scale is None and self._find_scale is not None:
            scale = matrix.new_zeros((), dtype=torch.float32)
            self._find_scale(reader.matrix({"weight": matrix}), reader.rows, scale.data_ptr(), stream)
        source = {"weight": matrix} if scale is None else {"weight": matrix, "scale": scale}
        return PackedWeight(
            self._layout, tuple(matrix.shape), self._pack(reader, source, stream), self._options
        )

    def _pack(self, reader: Reader, source: Tensors, stream: int) -> Tensors:
        raise NotImplementedError


class Fp8Packer(Packer):
    def __init__(self, format: str, dtype: torch.dtype, columns: int, card: Card) -> None:
        super().__init__(format, dtype, columns, card)
        self._codes = getattr(torch, format)
        self._find_scale = ScaleFinder(self._reader, torch.finfo(self._codes).max, card)
        self._convert = Converter(self._reader.wrapped("Divided"), self._codes, card)

    def _pack(self, reader: Reader, source: Tensors, stream: int) -> Tensors:
        codes = torch.empty_like(source["weight"], dtype=self._codes)
        self._convert(reader.matrix(source), reader.rows, codes.data_ptr(), stream)
        return {"weight": codes, "weight_scale": source["scale"]}


class Int8Packer(Packer):
    def __init__(self, format: str, dtype: torch.dtype, columns: int, card: Card) -> None:
        super().__init__(format, dtype, columns, card)
        group = rotation_group(columns)
        self._options = {"convrot": True, "convrot_groupsize": group} if group else {}
        self._quantize = RowQuantizer(self._reader.rotated(group), torch.int8, card)

    def _pack(self, reader: Reader, source: Tensors, stream: int) -> Tensors:
        codes = torch.empty_like(source["weight"], dtype=torch.int8)
        scales = codes.new_empty((reader.rows, 1), dtype=torch.float32)
        self._quantize(reader.matrix(source), reader.rows, codes.data_ptr(), scales.data_ptr(), stream)
        return {"weight": codes, "weight_scale": scales}


class BlockPacker(Packer):
    """nvfp4 and mxfp8: weights, and Blackwell's inputs."""

    def __init__(self, format: str, dtype: torch.dtype, columns: int, card: Card) -> None:
        super().__init__(format, dtype, columns, card)
        if format == "nvfp4":
            self._find_scale = ScaleFinder(self._reader, E4M3_MAX * E2M1_MAX, card)
        self._quantize = BlockQuantizer(self._reader, self._layout.padding, card)

    def _pack(self, reader: Reader, source: Tensors, stream: int) -> Tensors:
        block, new = self._layout.padding, source["weight"].new_empty
        rows, columns = round_up(reader.rows, block), round_up(reader.columns, block)
        scale_shape = swizzled_shape(rows, columns // block)
        if self._layout.name == "nvfp4":
            codes = new((rows, columns // 2), dtype=torch.uint8)
            scales = new(scale_shape, dtype=torch.float8_e4m3fn)
            outer = {"weight_scale_2": source["scale"]}
        else:
            codes = new((rows, columns), dtype=torch.float8_e4m3fn)
            scales = new(scale_shape, dtype=torch.uint8)
            outer = {}
        matrix = replace(reader, blocks_in_row=scale_shape[1]).matrix(source)
        self._quantize(matrix, reader.rows, codes.data_ptr(), scales.data_ptr(), stream)
        return {"weight": codes, "weight_scale": scales, **outer}


_PACKERS: dict[str, type[Packer]] = {
    "float8_e4m3fn": Fp8Packer,
    "float8_e5m2": Fp8Packer,
    "nvfp4": BlockPacker,
    "mxfp8": BlockPacker,
    "int8_convrot": Int8Packer,
}
#: The writable formats that have a kernel. The others are packed by their twins.
KERNEL_FORMATS = tuple(_PACKERS)


@register_layout_op("quantize", KERNEL_FORMATS)
def quantize_weight(request: QuantizeRequest) -> QuantizePlan | None:
    format, card = request.format, request.card
    if not card.is_cuda:
        return None
    packer = _PACKERS[format]
    # The kernel depends on each tensor. Building the usual one tells whether there are any to be had.
    packer(format, torch.bfloat16, 256, card)

    def run(tensor: Tensor) -> PackedWeight:
        tensor = tensor.detach().to(card.device).contiguous()
        is_matrix = tensor.ndim == 2 and 0 < tensor.numel() < 2**31 and tensor.data_ptr() % 16 == 0
        if is_matrix and tensor.dtype in (torch.bfloat16, torch.float16, torch.float32):
            with contextlib.suppress(Unsupported):
                return packer(format, tensor.dtype, tensor.shape[1], card)(tensor)
        return quantize(tensor, format)  # The same bytes, more slowly.

    return QuantizePlan(kernel="quantize", quantize=run)
