"""Describes strided activations to the kernels (cuda/rows.cuh), and refuses those that they would misread."""

from __future__ import annotations

import torch
from torch import Tensor

from ..fusion import Residual
from .errors import Unsupported

ROWS = "Q2q"
RESIDUAL = f"{ROWS}{ROWS}Qq"

Located = tuple[int, int, int]
NOWHERE: Located = (0, 0, 0)
NO_RESIDUAL = (*NOWHERE, *NOWHERE, 0, 1)


class Frame:
    """The batch of one launch. A kernel sees only addresses, so each operand is held against it."""

    __slots__ = ("device_index", "dtype", "items", "tokens")

    def __init__(self, x: Tensor) -> None:
        self.items, self.tokens, _ = x.shape
        self.dtype, self.device_index = x.dtype, x.get_device()
        if not self.items or not self.tokens:
            raise Unsupported("an input has no tokens")

    def rows(self, tensor: Tensor | None, columns: int, alignment: int = 16) -> Located:
        if tensor is None:
            return NOWHERE
        return self.locate(tensor, self.dtype, self.tokens, columns, alignment)

    def table(self, tensor: Tensor | None, columns: int, entries: Tensor | None) -> Located:
        if tensor is None:
            return NOWHERE
        return self.locate(tensor, self.dtype, 1 if entries is None else tensor.shape[1], columns, 16)

    def vector(self, tensor: Tensor | None, size: int, dtype: torch.dtype | None = None) -> int:
        if tensor is None:
            return 0
        address = tensor.data_ptr()
        # Entries are read one at a time, and the rest in runs.
        aligned = tensor.is_contiguous() and (dtype is not None or address % 16 == 0)
        if tensor.shape != (size,) or not aligned or not self._holds(tensor, dtype or self.dtype):
            raise self._refusal(tensor, dtype or self.dtype, [size])
        return address

    def entries(self, entries: Tensor | None) -> int:
        return 0 if entries is None else self.vector(entries, self.tokens, torch.int32)

    def residual(self, residual: Residual | None, columns: int) -> tuple[int, ...]:
        if residual is None:
            return NO_RESIDUAL
        x, gate, entries = residual
        return *self.rows(x, columns), *self.table(gate, columns, entries), self.entries(entries), self.tokens

    def locate(self, tensor: Tensor, dtype: torch.dtype, rows: int, columns: int, alignment: int) -> Located:
        shape = tensor.shape
        is_shared = shape == (1, rows, columns)
        if (is_shared or shape == (self.items, rows, columns)) and self._holds(tensor, dtype):
            (item_stride, row_stride, column_stride), size = tensor.stride(), dtype.itemsize
            address = tensor.data_ptr()
            item_bytes = 0 if is_shared else item_stride * size
            row_bytes = row_stride * size if rows > 1 else 0
            if (column_stride == 1 or columns == 1) and (address | item_bytes | row_bytes) % alignment == 0:
                return address, item_bytes, row_bytes
        raise self._refusal(tensor, dtype, [self.items, rows, columns])

    def _holds(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        return tensor.dtype is dtype and tensor.get_device() == self.device_index

    def _refusal(self, tensor: Tensor, dtype: torch.dtype, shape: list[int]) -> Unsupported:
        return Unsupported(
            f"a kernel takes aligned {dtype} {shape} on cuda:{self.device_index}, "
            f"not {tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())} on {tensor.device}"
        )
