"""The tiled order in which cuBLAS wants block scales, and in which nvfp4 and mxfp8 files hold them.

Entry (r, c) of a matrix padded to [R, C] sits at flat index
((r / 128) * (C / 4) + c / 4) * 512 + (r % 32) * 16 + ((r % 128) / 32) * 4 + c % 4.
"""

from __future__ import annotations

import torch
from torch import Tensor

TILE_ROWS = 128
TILE_COLUMNS = 4


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    return round_up(rows, TILE_ROWS), round_up(columns, TILE_COLUMNS)


def pad_to(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Zero-pads the last two dimensions; the same tensor if they already fit."""
    extra_rows, extra_columns = rows - matrix.shape[-2], columns - matrix.shape[-1]
    if not extra_rows and not extra_columns:
        return matrix
    return torch.nn.functional.pad(matrix, (0, extra_columns, 0, extra_rows))


def swizzle(scales: Tensor) -> Tensor:
    """One-byte scales [..., rows, columns] in row order, to the padded and tiled [..., R, C]."""
    rows, columns = swizzled_shape(*scales.shape[-2:])
    padded = pad_to(scales.view(torch.uint8), rows, columns)
    tiles = padded.reshape(-1, 4, 32, columns // TILE_COLUMNS, TILE_COLUMNS)
    return tiles.transpose(1, 3).reshape(padded.shape).view(scales.dtype)


def unswizzle(scales: Tensor, rows: int, columns: int) -> Tensor:
    """Tiled [R, C] back to [rows, columns] in row order."""
    tiles = scales.view(torch.uint8).reshape(-1, scales.shape[1] // TILE_COLUMNS, 32, 4, TILE_COLUMNS)
    return tiles.transpose(1, 3).reshape(scales.shape)[:rows, :columns].view(scales.dtype)
