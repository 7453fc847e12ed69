"""A layer as a language model uses it for each token: a few rows, bound by reading the weight."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.card import describe
from ..kernels.errors import Unsupported
from ..kernels.gemv import Gemv, Pending
from ..kernels.project import bind_projection
from ..packed import PackedWeight, Tensors
from .plans import LowRank

BindFewRows = Callable[[Tensors, Tensor | None, LowRank | None], Callable[[Tensor], Pending]]


def plan_few_rows(
    weight: PackedWeight, dtype: torch.dtype, device: torch.device, kernels: str, tokens: int
) -> BindFewRows | None:
    """None where our kernel does not serve. `tokens` is from `gemv.tokens_for`."""
    card = describe(device)
    if kernels not in ("auto", "native") or not card.is_cuda:
        return None
    try:
        gemv = Gemv(weight, dtype, card, tokens)
    except Unsupported:
        return None

    def bind(tensors: Tensors, bias: Tensor | None, low_rank: LowRank | None) -> Callable[[Tensor], Pending]:
        pending = gemv.bind_pending(tensors, bias, low_rank.up if low_rank else None)
        if low_rank is None:
            return pending
        project = bind_projection(low_rank.down, card)
        return lambda x: pending(x, project(x))

    return bind
