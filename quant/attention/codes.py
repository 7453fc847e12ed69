"""What the kernels and their twin both offer."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from torch import Tensor

from ..fusion import Heads
from ..sparsity import Sparsity


class Problem(NamedTuple):
    #: Some rows of q and of k, after their norm and rope. They decide the accuracy, but not what is computed.
    sampled_queries: Tensor
    sampled_keys: Tensor
    tokens: int
    keys: int
    #: Takes a product of q and k to a logit in base 2.
    to_logits: float
    #: Added to the logits of each key: f32 [items or 1, keys].
    bias: Tensor | None
    sparsity: Sparsity | None = None


class Codes(Protocol):
    """q, k and v in eight bits. Queries and keys may come in runs of any length, and values come last.

    A run that comes with a norm is left with that and its rope applied, since the check reads it afterwards.
    """

    def add_queries(self, part: Heads, first_token: int) -> None: ...

    def add_keys(self, part: Heads, first_token: int) -> None: ...

    def add_values(self, values: Tensor) -> None: ...

    def attend(self) -> Tensor:
        """[items, tokens, heads * head]"""
