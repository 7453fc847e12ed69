"""Descriptions of the work that is fused around a matmul. They know no model and no kernel.

Activations are [items, tokens, columns]. A table of modulations is [items or 1, entries, columns], and comes
with `entries`, an int32 [tokens] that gives each token's row in it, or None if the table has one row.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .formula import FIRST, Term

#: A residual as a formula over y, x and the gate.
SUM: Term = "add", FIRST, ("operand", 1)
GATED_SUM: Term = "add", ("mul", FIRST, ("operand", 2)), ("operand", 1)


class Norm(NamedTuple):
    """The RMS norm of q or k. It spans as many columns as its weight has."""

    eps: float
    weight: Tensor
    #: The weight is stored as its distance from one.
    plus_one: bool = False


class Operand(NamedTuple):
    """[items or 1, tokens or 1, columns], or a table. With fewer columns, each serves a span of them."""

    values: Tensor
    entries: Tensor | None = None

    def of(self, items: slice, tokens: slice | Tensor) -> Operand:
        values = self.values if len(self.values) == 1 else self.values[items]
        if self.entries is not None:
            return Operand(values, self.entries[tokens].contiguous())
        return Operand(values if values.shape[1] == 1 else values[:, tokens])


class Prologue(NamedTuple):
    """Stands for `cat(lead, formula(x, *others))`. A formula with a mean has no lead."""

    x: Tensor
    formula: Term = FIRST
    others: tuple[Operand, ...] = ()
    numbers: tuple[float, ...] = ()
    lead: Tensor | None = None
    #: That of its values as floats, if it is not x's.
    cast: torch.dtype | None = None

    @property
    def columns(self) -> int:
        return self.x.shape[2] + (0 if self.lead is None else self.lead.shape[2])

    @property
    def dtype(self) -> torch.dtype:
        return self.cast or self.x.dtype

    @property
    def is_plain(self) -> bool:
        return self.formula == FIRST and self.lead is None and self.cast is None

    def of(self, items: slice, tokens: slice | Tensor) -> Prologue:
        others = tuple(operand.of(items, tokens) for operand in self.others)
        lead = None if self.lead is None else self.lead[items, tokens]
        return self._replace(x=self.x[items, tokens], others=others, lead=lead)

    def of_tokens(self, tokens: slice | Tensor) -> Prologue:
        return self.of(slice(None), tokens)


class Residual(NamedTuple):
    """Turns a result y into `x + gate * y`."""

    x: Tensor
    gate: Tensor | None = None
    entries: Tensor | None = None

    def of(self, items: slice, tokens: slice) -> Residual:
        gate = () if self.gate is None else Operand(self.gate, self.entries).of(items, tokens)
        return Residual(self.x[items, tokens], *gate)

    def around(self, y: Tensor) -> Prologue:
        """The same as a pass of its own."""
        if self.gate is None:
            return Prologue(y, SUM, (Operand(self.x),))
        return Prologue(y, GATED_SUM, (Operand(self.x), Operand(self.gate, self.entries)))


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
