"""Fits groups of rotated weights to W4A8's 16 levels. Each step gives the same bits on every device."""

from __future__ import annotations

import torch
from torch import Tensor

from ..rounding import SMALLEST_SCALE, cast_to_fp8, divide

# Rotated weights are close to normal. Lloyd's algorithm gives these for groups of 16 normal values, each
# group with the scale that `fit_groups` picks for it.
_POSITIVE_LEVELS = (0.05, 0.1495, 0.2515, 0.3622, 0.4851, 0.6256, 0.7907, 0.9982)
# Multiples of a group's largest value that are tried as its scale, about one step of e4m3 apart.
_TRIALS = (1.0, 0.91, 1.09)


def levels_on(device: torch.device) -> Tensor:
    return torch.tensor([*(-level for level in _POSITIVE_LEVELS[::-1]), *_POSITIVE_LEVELS], device=device)


def fit_groups(groups: Tensor, seed: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """From f32 [N, groups, size]: uint8 codes of that shape, e4m3 group scales and f32 row scales."""
    levels, largest = levels_on(groups.device), groups.abs().amax(-1, keepdim=True)
    row_scales = divide(largest.amax(1, keepdim=True), 127).clamp_(min=SMALLEST_SCALE)
    # A value that is not finite stays in its row's scale, where the caller sees it.
    targets, largest = (groups / row_scales).nan_to_num_(), (largest / row_scales).nan_to_num_()
    threshold: Tensor | float = 0.5
    if seed is not None:
        generator = torch.Generator(groups.device).manual_seed(seed)
        threshold = torch.rand(groups.shape, generator=generator, device=groups.device)

    def attempt(factor: float) -> tuple[Tensor, Tensor, Tensor]:
        scales = cast_to_fp8(largest * factor, torch.float8_e4m3fn).float()
        # The codes are chosen among the integers that they will be widened to.
        integers = (levels * scales).round_().clamp_(-127, 127)
        upper = torch.searchsorted(integers, targets).clamp_(1, len(levels) - 1)
        below, above = integers.gather(-1, upper - 1), integers.gather(-1, upper)
        down = targets - below <= (above - below) * threshold
        misses = torch.where(down, below, above).sub_(targets)
        return upper.to(torch.uint8) - down.to(torch.uint8), scales, _sum(misses.mul_(misses))

    # Stochastic rounding is unbiased only if no value is clipped, and no draw is picked for its luck.
    first, *others = _TRIALS if seed is None else (max(_TRIALS),)
    codes, scales, error = attempt(first)
    for trial in map(attempt, others):
        better = trial[2] < error
        codes, scales, error = (
            torch.where(better, new, old) for new, old in zip(trial, (codes, scales, error), strict=True)
        )
    return codes, scales.squeeze(-1).to(torch.float8_e4m3fn), row_scales.flatten()


def _sum(values: Tensor) -> Tensor:
    """By halves, since the order of torch's own sum depends on the device."""
    while values.shape[-1] > 1:
        values = torch.add(*values.chunk(2, dim=-1))
    return values
