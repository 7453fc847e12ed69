"""What an implementation of attention is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.card import Card
from ..ops.plans import Plan
from ..sparsity import Sparsity, blocks_of
from .plan import Int8Attention


class CallForm(NamedTuple):
    """All of a call that the choice of a kernel may depend on."""

    queries: int
    heads: int
    head: int
    keys: int
    shared_heads: int
    dtype: torch.dtype
    #: None, "keys" for one that is the same for every query and head, or "dense".
    mask: str | None
    low_precision: bool


def pairs_of_blocks(form: CallForm) -> int:
    """Of one item. A sparse call's density is its `kept` over this."""
    return form.heads * blocks_of(form.queries) * blocks_of(form.keys)


class Operands(NamedTuple):
    q: Tensor  # [items, queries, heads, head]
    k: Tensor  # [items, keys, kv heads, head]
    v: Tensor
    #: As torch takes it: [items, heads, queries, keys], where any but the last may be 1.
    mask: Tensor | None = None
    scale: float | None = None
    sparsity: Sparsity | None = None

    def of_items(self, items: slice) -> Operands:
        mask = self.mask if self.mask is None or len(self.mask) == 1 else self.mask[items]
        sparsity = self.sparsity and self.sparsity.of_items(items)
        return Operands(self.q[items], self.k[items], self.v[items], mask, self.scale, sparsity)

    def of_heads(self, start: int, stop: int) -> Operands:
        """By the heads of k and v."""
        group = self.q.shape[2] // self.k.shape[2]
        own, shared = slice(start * group, stop * group), slice(start, stop)
        mask = self.mask if self.mask is None or self.mask.shape[1] == 1 else self.mask[:, own]
        return self._replace(q=self.q[:, :, own], k=self.k[:, :, shared], v=self.v[:, :, shared], mask=mask)


class AttentionRequest(NamedTuple):
    form: CallForm
    card: Card
    #: The loader's input.
    kernels: str = "auto"
    #: Somebody has asked for this method, and so accepts a kernel that would not be taken unasked.
    is_wanted: bool = False


@dataclass(frozen=True, kw_only=True)
class AttentionPlan(Plan):
    #: For the statistics. `kernel` is the same with its family.
    name: str
    #: Gives [items, queries, heads * head].
    attend: Callable[[Operands], Tensor]
    #: Set if a fused block can make the kernel's codes itself, and so in pieces.
    codes: Int8Attention | None = None
