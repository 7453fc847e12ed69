"""ConvRot: each run of `group` columns times a regular Hadamard matrix, which is its own inverse."""

from __future__ import annotations

import math

import torch
from torch import Tensor

DEFAULT_GROUP = 256


def is_power_of_four(group: int) -> bool:
    return group >= 4 and group.bit_count() == 1 and group.bit_length() % 2 == 1


def rotation_group(columns: int) -> int | None:
    """The group that the quantizer picks for rows of this length; None if they stay unrotated."""
    return next((group for group in (DEFAULT_GROUP, 64, 16) if columns % group == 0), None)


def rotate(values: Tensor, group: int) -> Tensor:
    """Rotates, or rotates back, each run of `group` consecutive values. Returns f32.

    A BLAS matmul would sum in an order that varies by machine. This order is fixed, so that a kernel
    can give the same bits: radix-4 butterflies at strides 1, 4, 16, ..., then one exact scale.
    """
    result = values.float()
    stride = 1
    while stride < group:
        a, b, c, d = result.reshape(values.numel() // (4 * stride), 4, stride).unbind(1)
        ab_sum, ab_difference, cd_sum, cd_difference = a + b, a - b, c + d, c - d
        result = torch.stack(
            (ab_sum + cd_difference, ab_sum - cd_difference, cd_sum + ab_difference, cd_sum - ab_difference),
            dim=1,
        )
        stride *= 4
    return result.mul_(1 / math.isqrt(group)).reshape(values.shape)
