"""Descriptions of the work that is fused around a matmul. They know no model and no kernel.

Activations are [items, tokens, columns]. A table of modulations is [items or 1, entries, columns], and comes
with `entries`, an int32 [tokens] that gives each token's row in it, or None if the table has one row.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Activation = Literal["gelu", "silu", "sigmoid"]


class Norm(NamedTuple):
    """An RMS norm, or a layer norm if it is `centered`."""

    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None
    centered: bool = False
    #: The weight is stored as its distance from one.
    plus_one: bool = False


class Prologue(NamedTuple):
    """Stands for `cat(lead, activation(norm(x) * (1 + scale) + shift) * times)`. GELU is the tanh form."""

    x: Tensor
    norm: Norm | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    entries: Tensor | None = None
    activation: Activation | None = None
    #: As wide as x, or with one factor for each head.
    times: Tensor | None = None
    lead: Tensor | None = None
    #: Brings the values into fp16's range, and makes a NaN zero.
    saturate: bool = False
    #: `times` holds logits, and each factor is twice their sigmoid.
    logits: bool = False

    @property
    def columns(self) -> int:
        return self.x.shape[2] + (0 if self.lead is None else self.lead.shape[2])

    @property
    def is_plain(self) -> bool:
        parts = self.norm, self.scale, self.shift, self.activation, self.times, self.lead
        return all(part is None for part in parts) and not self.saturate

    def of_tokens(self, tokens: slice | Tensor) -> Prologue:
        times, lead = (None if part is None else part[:, tokens] for part in (self.times, self.lead))
        entries = None if self.entries is None else self.entries[tokens].contiguous()
        return self._replace(x=self.x[:, tokens], entries=entries, times=times, lead=lead)


class Residual(NamedTuple):
    """Turns a result y into `x + gate * y`."""

    x: Tensor
    gate: Tensor | None = None
    entries: Tensor | None = None


@dataclass(frozen=True)
class Factors:
    """One for each column of an input, in f32. Those with the same origin have the same values."""

    origin: object
    values: Tensor = field(compare=False)


class Form(NamedTuple):
    """How a matmul takes its input: times factors, rotated, then as 8-bit codes with a scale a row."""

    codes: torch.dtype
    group: int | None = None
    factors: Factors | None = None


class Prepared(NamedTuple):
    """An input in a matmul's form: contiguous codes with their scales [items, tokens], or floats."""

    values: Tensor
    scales: Tensor | None = None


class Rope(NamedTuple):
    """A 2 x 2 matrix for each pair of a head's values. Those beyond the table's pairs are left alone."""

    #: [items or 1, tokens, heads or 1, pairs, 2, 2]
    table: Tensor
    #: A pair is a value from each half, rather than two neighbours.
    split: bool = False

    def of_tokens(self, tokens: slice | Tensor) -> Rope:
        return Rope(self.table[:, tokens], self.split)


class Heads(NamedTuple):
    """Queries or keys [items, tokens, heads, head], with the norm and the rope that they still need."""

    values: Tensor
    norm: Norm | None = None
    rope: Rope | None = None
