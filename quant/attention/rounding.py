"""How the twins make and multiply the codes of queries and keys."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

SMALLEST = 1e-30
_ROTATED = 64


def rotated(rows: Tensor) -> Tensor:
    """It is its own inverse."""
    return (rows.unflatten(-1, (-1, _ROTATED)) @ _hadamard().to(rows.device)).flatten(-2)


def quantized(rows: Tensor) -> tuple[Tensor, Tensor]:
    scales = (rows.abs().amax(-1, keepdim=True) / 127).clamp(min=SMALLEST)
    return (rows / scales).round(), scales


def logits_of(queries: Tensor, keys: Tensor) -> Tensor:
    """The last column is a row's scale, and a key's has its bias before that."""
    return (queries[:, :-1] @ keys[:, :-2].T) * keys[:, -1] * queries[:, -1:] + keys[:, -2]


@functools.cache
def _hadamard() -> Tensor:
    """The product of three 4 x 4 reflections. Each acts on a bit of the channel and the one three above."""
    channels = torch.arange(_ROTATED, device="cpu")
    differing = channels[:, None] ^ channels
    signs = [torch.where(differing & (9 << bit) == 0, -0.5, 0.5) for bit in range(3)]
    return (signs[0] * signs[1] * signs[2]).float()
