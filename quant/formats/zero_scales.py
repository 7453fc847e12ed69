"""Zeros as quantizers write them: they divide by a scale of 0, and store the NaN that results."""

from __future__ import annotations

import torch
from torch import Tensor

# The lowest magnitude that is not a finite number.
_FIRST_INVALID = {torch.float8_e4m3fn: 0x7F, torch.float8_e5m2: 0x7C}


def cleared_of_nan(codes: Tensor, scales: Tensor, width: int | None = None) -> Tensor:
    """fp8 `codes`, with zeros for those whose scale is 0. Any kernel would carry a NaN through that scale.

    `scales` is a matrix with a row for each equal part of the codes. A value serves `width` codes of its
    part, or else all of them. The codes stay in their file unless there is a NaN to clear.
    """
    if scales.all():
        return codes
    parts, is_zero = codes.view(torch.uint8).reshape(len(scales), -1), scales == 0
    affected = is_zero.any(1)
    mask = is_zero[affected]
    if width is not None:
        mask = mask.index_select(1, torch.arange(parts.shape[1]) // width)
    suspects = parts[affected]
    if not (((suspects & 0x7F) >= _FIRST_INVALID[codes.dtype]) & mask).any():
        return codes
    cleared = parts.clone()
    cleared[affected] = suspects.masked_fill_(mask, 0)
    return cleared.view(codes.dtype).view(codes.shape)
