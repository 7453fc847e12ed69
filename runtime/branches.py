"""How the parts of a patch that no kernel takes run around a layer's own operation."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..quant import LowRank
from ..quant.ops.compose import folded
from .adapters import KroneckerBranch

#: operation(x, weight, bias)
Operation = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def with_kroneckers(
    base: Callable[[Tensor], Tensor], branches: list[KroneckerBranch]
) -> Callable[[Tensor], Tensor]:
    def run(x: Tensor) -> Tensor:
        y = base(x)
        for branch in branches:
            groups = x[..., branch.columns].unflatten(-1, (branch.left.shape[1], branch.right.shape[1]))
            mixed = branch.left.to(x.dtype) @ torch.nn.functional.linear(groups, branch.right.to(x.dtype))
            y[..., branch.rows].add_(mixed.flatten(-2))
        return y

    return run


def with_scales(
    base: Callable[[Tensor], Tensor], rows: Tensor | None, columns: Tensor | None, bias: Tensor | None
) -> Callable[[Tensor], Tensor]:
    """`base` has no bias, which must not be scaled. Each product is in f32, and is rounded once."""

    def run(x: Tensor) -> Tensor:
        y = base(x if columns is None else torch.mul(x, columns, out=torch.empty_like(x)))
        if rows is None:
            return y if bias is None else y.add_(bias)
        return y.mul_(rows) if bias is None else torch.addcmul(bias, y, rows, out=y)

    return run


def convolve(
    operation: Operation, x: Tensor, weight: Tensor, bias: Tensor | None, low_rank: LowRank | None
) -> Tensor:
    """A LoRA passes over the input or over the weight, whichever is smaller. In fp16, over the weight."""
    if low_rank is None:
        return operation(x, weight, bias)
    is_plain_batch = x.ndim == weight.ndim and x.shape[1] == weight.shape[1]  # it has no groups
    if weight.numel() <= x.numel() or weight.dtype is torch.float16 or not is_plain_batch:
        return operation(x, folded(weight, low_rank), bias)
    hidden = operation(x, low_rank.down.view(-1, *weight.shape[1:]), None).flatten(2)
    y = operation(x, weight, bias).contiguous()
    up = low_rank.up.to(y.dtype).expand(len(y), -1, -1)  # autocast may have changed the type
    y.flatten(2).baddbmm_(up, hidden)
    return y
