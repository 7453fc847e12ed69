"""Float matrices to packed weights, by our kernels."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..formats.fp8 import Fp8Layout
from ..formats.nvfp4 import E2M1_MAX, E4M3_MAX
from ..kernels.card import Card
from ..kernels.convert import BlockQuantizer, Converter, RowQuantizer
from ..kernels.errors import Unsupported
from ..kernels.launcher import current_stream
from ..kernels.readers import dense
from ..layout import get_layout_class
from ..packed import PackedWeight
from ..quantizer import WRITABLE_FORMATS, quantize
from ..rotation import rotation_group
from ..rounding import choose_scale
from ..swizzle import round_up, swizzled_shape
from .plans import QuantizePlan, QuantizeRequest
from .registry import register_layout_op


class BlockPacker:
    """Packs contiguous matrices of one width as nvfp4 or mxfp8: weights, and Blackwell's activations."""

    def __init__(self, format: str, dtype: torch.dtype, columns: int, card: Card) -> None:
        self._is_nvfp4 = format == "nvfp4"
        self._block = get_layout_class(format).padding
        self._reader = replace(dense(dtype, 0, columns), row_scales="scale")
        self._quantize = BlockQuantizer(self._reader, self._block, card)

    def __call__(self, matrix: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """The codes and the block scales. `scale` is nvfp4's, for the whole matrix."""
        rows, columns = (round_up(size, self._block) for size in matrix.shape)
        scale_shape = swizzled_shape(rows, columns // self._block)
        if self._is_nvfp4:
            codes = matrix.new_empty((rows, columns // 2), dtype=torch.uint8)
            scales = matrix.new_empty(scale_shape, dtype=torch.float8_e4m3fn)
        else:
            codes = matrix.new_empty((rows, columns), dtype=torch.float8_e4m3fn)
            scales = matrix.new_empty(scale_shape, dtype=torch.uint8)
        reader = replace(self._reader, rows=len(matrix), blocks_in_row=scale_shape[1])
        source = reader.matrix({"weight": matrix} | ({} if scale is None else {"scale": scale}))
        self._quantize(source, len(matrix), codes.data_ptr(), scales.data_ptr(), _stream_of(matrix))
        return codes, scales


def _stream_of(tensor: Tensor) -> int:
    return current_stream(tensor.get_device())


def _pack_blocks(matrix: Tensor, format: str, card: Card) -> PackedWeight:
    pack = BlockPacker(format, matrix.dtype, matrix.shape[1], card)
    scale = choose_scale(matrix, E4M3_MAX * E2M1_MAX, "recalculate") if format == "nvfp4" else None
    codes, scales = pack(matrix, scale)
    tensors = {"weight": codes, "weight_scale": scales} | ({} if scale is None else {"weight_scale_2": scale})
    return PackedWeight(get_layout_class(format), tuple(matrix.shape), tensors)


def _pack_fp8(matrix: Tensor, format: str, card: Card) -> PackedWeight:
    layout = get_layout_class(format)
    assert issubclass(layout, Fp8Layout)
    reader = replace(dense(matrix.dtype, *matrix.shape).wrapped("Divided"), row_scales="scale")
    convert = Converter(reader, layout.dtype, card)
    scale = choose_scale(matrix, torch.finfo(layout.dtype).max, "recalculate")
    codes = torch.empty_like(matrix, dtype=layout.dtype)
    convert(
        reader.matrix({"weight": matrix, "scale": scale}), len(matrix), codes.data_ptr(), _stream_of(matrix)
    )
    return PackedWeight(layout, tuple(matrix.shape), {"weight": codes, "weight_scale": scale})


def _pack_int8(matrix: Tensor, format: str, card: Card) -> PackedWeight:
    rows, group = len(matrix), rotation_group(matrix.shape[1])
    reader = dense(matrix.dtype, *matrix.shape).rotated(group)
    quantize_rows = RowQuantizer(reader, torch.int8, card)
    codes, scales = (
        torch.empty_like(matrix, dtype=torch.int8),
        matrix.new_empty((rows, 1), dtype=torch.float32),
    )
    quantize_rows(
        reader.matrix({"weight": matrix}), rows, codes.data_ptr(), scales.data_ptr(), _stream_of(matrix)
    )
    options = {"convrot": True, "convrot_groupsize": group} if group else {}
    tensors = {"weight": codes, "weight_scale": scales}
    return PackedWeight(get_layout_class(format), tuple(matrix.shape), tensors, options)


_PACKERS = {"nvfp4": _pack_blocks, "mxfp8": _pack_blocks, "int8_convrot": _pack_int8}


@register_layout_op("quantize", WRITABLE_FORMATS)
def quantize_weight(request: QuantizeRequest) -> QuantizePlan | None:
    format, card = request.format, request.card
    if not card.is_cuda:
        return None
    pack = _PACKERS.get(format, _pack_fp8)
    # Kernels depend on each tensor's type and width. This builds the usual one, so that the plan can say
    # whether there are any.
    pack(torch.ones((16, 256), dtype=torch.bfloat16, device=card.device), format, card)

    def run(tensor: Tensor) -> PackedWeight:
        tensor = tensor.detach().to(card.device).contiguous()
        is_matrix = tensor.ndim == 2 and 0 < tensor.numel() < 2**31 and tensor.data_ptr() % 16 == 0
        if is_matrix and tensor.dtype in (torch.bfloat16, torch.float16, torch.float32):
            try:
                return pack(tensor, format, card)
            except Unsupported:
                pass
        return quantize(tensor, format)  # The same bytes, more slowly.

    return QuantizePlan(kernel="quantize", quantize=run)
