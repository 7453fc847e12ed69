"""The f32 steps that quantizers share. Each gives the same bits on every device and never syncs."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

Scale = Tensor | float | Literal["recalculate"]

# Keeps an all-zero tensor from dividing by zero.
SMALLEST_SCALE = 1e-30


def divide(values: Tensor, constant: float) -> Tensor:
    """A true division. Given a Python number, torch's CUDA kernel multiplies by its reciprocal."""
    return values / values.new_full((), constant)


def choose_scale(matrix: Tensor, limit: float, scale: Scale, *, per_row: bool = False) -> Tensor:
    """max(amax / limit, 1e-30), or the given scale: an f32 scalar, or [N, 1] with `per_row`."""
    if not isinstance(scale, str):
        given = torch.as_tensor(scale, dtype=torch.float32, device=matrix.device)
        return given.reshape(-1, 1).expand(len(matrix), 1).clone() if per_row else given.reshape(()).clone()
    dims = (1,) if per_row else ()
    amax = torch.maximum(matrix.amax(dims, keepdim=per_row), -matrix.amin(dims, keepdim=per_row))
    return divide(amax.float(), limit).clamp_(min=SMALLEST_SCALE)


def round_to_integer(values: Tensor, seed: int | None) -> Tensor:
    """Half to even; with a seed, up with a probability equal to the fraction."""
    if seed is None:
        return values.round()
    generator = torch.Generator(values.device).manual_seed(seed)
    below = values.floor()
    return below + (torch.rand(values.shape, generator=generator, device=values.device) < values - below)


def round_to_minifloat(values: Tensor, epsilon: float, smallest_normal: float, seed: int | None) -> Tensor:
    """Rounds f32 values onto the grid of a narrower float whose spacing just above 1 is `epsilon`."""
    power_of_two = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
    spacing = power_of_two.clamp_(min=smallest_normal).mul_(epsilon)
    return round_to_integer(values / spacing, seed).mul_(spacing)


def cast_to_fp8(values: Tensor, dtype: torch.dtype, seed: int | None = None) -> Tensor:
    """Saturates, where a bare cast would overflow."""
    info = torch.finfo(dtype)
    clamped = values.clamp(info.min, info.max)
    if seed is not None:
        clamped = round_to_minifloat(clamped, info.eps, info.smallest_normal, seed)
    return clamped.to(dtype)


def divide_blocks(blocks: Tensor, steps: Tensor) -> Tensor:
    """blocks [N, B, size] over steps [N, B], as [N, B * size]. A block whose step is 0 becomes +0."""
    steps = steps.unsqueeze(-1)
    return torch.where(steps == 0, 0.0, blocks / steps).flatten(1)
