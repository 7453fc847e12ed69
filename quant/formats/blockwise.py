"""fp8 or int8 codes times a scale for each tile: DeepSeek's, compressed-tensors' and convert_to_quant's."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor

from ..errors import LayoutError
from ..kernels.errors import Unsupported
from ..kernels.nest import RUN, Reader
from ..kernels.readers import element_type
from ..packed import Layout, Options, PackedWeight, Tensors, as_matrix
from .checks import FP8_DTYPES, bulk_floats, count, describe, packed_matrix, reshaped
from .zero_scales import cleared_of_nan

Tile = tuple[int, int]

# Files that declare no size have one of these, and nearly always the first.
_USUAL_SIDES = (128, 64, 32, 256, 16, 512)


class BlockwiseLayout(Layout):
    """weight: [N, K]. weight_scale: floats [N / rows, K / columns], rounded up, in row order.

    Option: block_size, a tile's [rows, columns].
    """

    dtype: ClassVar[torch.dtype]
    read_by_expert = True

    @classmethod
    def read(cls, tensors: Tensors, options: Options) -> PackedWeight:
        stored = tensors["weight"].dtype
        is_other_fp8 = stored in FP8_DTYPES and cls.dtype in FP8_DTYPES
        layout = BLOCKWISE_LAYOUTS[stored] if is_other_fp8 else cls
        codes, scales = packed_matrix(tensors, layout.dtype), bulk_floats(tensors, "weight_scale")
        tile = _declared_tile(options) or find_tile(codes, scales)
        if tile is None:
            raise LayoutError(f"weight_scale is {describe(scales)}, which fits no tiles of {describe(codes)}")
        scales = reshaped(scales, "weight_scale", _grid(codes, tile))
        if codes.dtype in FP8_DTYPES and not scales.all():
            by_rows = scales.index_select(-2, torch.arange(codes.shape[-2]) // tile[0])
            codes = cleared_of_nan(codes, by_rows.flatten(0, -2), tile[1])
        canonical = {"weight": codes, "weight_scale": scales}
        return PackedWeight(layout, tuple(codes.shape), canonical, {"block_size": tile})

    @classmethod
    def decode(cls, weight: PackedWeight) -> Tensor:
        codes, steps = weight.tensors["weight"], weight.tensors["weight_scale"].float()
        for dim, side in zip((-2, -1), weight.options["block_size"], strict=True):
            steps = steps.index_select(dim, torch.arange(codes.shape[dim], device=codes.device) // side)
        return codes.float().mul_(steps)

    @classmethod
    def reader(cls, weight: PackedWeight) -> Reader:
        (rows, columns), (tile_rows, tile_columns) = as_matrix(weight.shape), weight.options["block_size"]
        if columns % RUN or tile_columns % RUN:
            raise Unsupported(f"there is no kernel for rows or tiles that are not a multiple of {RUN} wide")
        scales = weight.tensors["weight_scale"]
        name = f"Tiled<{element_type(cls.dtype)}, {tile_rows}, {tile_columns}, {element_type(scales.dtype)}>"
        return Reader(
            name, rows, columns, columns, block_scales="weight_scale", blocks_in_row=scales.shape[1]
        )

    @classmethod
    def row_granule(cls, weight: PackedWeight) -> int:
        return int(weight.options["block_size"][0])

    @classmethod
    def row_axis(cls, weight: PackedWeight, suffix: str) -> tuple[int, int]:
        return 0, cls.row_granule(weight) if suffix == "weight_scale" else 1


class BlockwiseE4M3Layout(BlockwiseLayout):
    name = "float8_e4m3fn_blockwise"
    dtype = code_dtype = torch.float8_e4m3fn
    aliases = {alias: {} for alias in ("fp8_block", "fp8_blockwise", "fp8_pb_wo", "float8_e4m3fn_block3d")}


class BlockwiseE5M2Layout(BlockwiseLayout):
    name = "float8_e5m2_blockwise"
    dtype = code_dtype = torch.float8_e5m2


class BlockwiseInt8Layout(BlockwiseLayout):
    name = "int8_blockwise"
    dtype = code_dtype = torch.int8


BLOCKWISE_LAYOUTS: dict[torch.dtype, type[BlockwiseLayout]] = {
    layout.dtype: layout for layout in (BlockwiseE4M3Layout, BlockwiseE5M2Layout, BlockwiseInt8Layout)
}


def find_tile(codes: Tensor, scales: Tensor) -> Tile | None:
    """The square, or the run of one row, that gives scales of this shape. Any other would be a guess."""
    if codes.ndim not in (2, 3) or scales.ndim < codes.ndim or not scales.is_floating_point():
        return None
    # Some writers keep a dimension of size 1 for the inside of a tile.
    shapes = (scales.shape, scales.shape[:-1] if scales.shape[-1] == 1 else None, scales.shape[::2])
    tiles = [(rows, side) for side in _USUAL_SIDES for rows in (side, 1)]
    return next((tile for tile in tiles if _grid(codes, tile) in shapes), None)


def _grid(codes: Tensor, tile: Tile) -> tuple[int, ...]:
    *experts, rows, columns = codes.shape
    return (*experts, -(-rows // tile[0]), -(-columns // tile[1]))


def _declared_tile(options: Options) -> Tile | None:
    size = options.get("block_size") or options.get("group_size")
    if size is None:
        return None
    sides = size if isinstance(size, (list, tuple)) and len(size) == 2 else (size, size)
    rows, columns = (count({"block_size": side}, "block_size", 1) for side in sides)
    return rows, columns
