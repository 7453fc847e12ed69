"""Codes narrower than a byte, packed along the last dimension."""

from __future__ import annotations

import torch
from torch import Tensor


def bit_fields(packed: Tensor, bits: int, dim: int) -> Tensor:
    """Each byte's `bits`-wide fields as uint8, lowest first, stacked along a new dimension `dim`."""
    unsigned = packed.view(torch.uint8)
    return torch.stack([(unsigned >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], dim=dim)


def swap_nibbles(packed: Tensor) -> Tensor:
    unsigned = packed.view(torch.uint8)
    return (unsigned << 4).bitwise_or_(unsigned >> 4)


def unpack_nibbles(packed: Tensor, *, high_first: bool) -> Tensor:
    """Bytes [..., n] to unsigned codes [..., 2n]. `high_first`: even columns are in the high nibble."""
    unsigned = packed.view(torch.uint8)
    low, high = unsigned & 15, unsigned >> 4
    return torch.stack((high, low) if high_first else (low, high), dim=-1).flatten(-2)


def pack_nibbles(codes: Tensor, *, high_first: bool) -> Tensor:
    """The inverse of `unpack_nibbles`, for uint8 codes below 16."""
    even, odd = codes[..., 0::2], codes[..., 1::2]
    return (even << 4) | odd if high_first else (odd << 4) | even
