"""Launchers of the fused passes: a matmul's prologue (cuda/prepare.cu), and q and k's (cuda/rope.cu)."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..fusion import Form, Norm, Prepared, Prologue, Residual, Rope
from ..swizzle import round_up
from .card import Card
from .compiler import Source
from .errors import Unsupported
from .launcher import current_stream, load
from .nest import RUN, STRIP, address_of
from .readers import element_type
from .rows import NOWHERE, RESIDUAL, ROWS, Frame, Located

_PREPARE = struct.Struct(f"{ROWS * 5}3Q{RESIDUAL}4QIf")
_ROPE = struct.Struct(f"{ROWS * 2}2Q{ROWS}2If4x")
_ACTIVATIONS = {None: 0, "gelu": 1, "silu": 2, "sigmoid": 3}
_NO_NORM = Norm(0.0)
_VALUES_PER_THREAD = 4 * RUN
_MOST_THREADS = 1024
_REGISTERS = 1 << 16


class PrepareKind(NamedTuple):
    """All that the kernel is compiled for."""

    dtype: torch.dtype
    form: Form | None
    columns: int
    lead_columns: int = 0
    #: 0 for none, 1 for an RMS norm and 2 for a layer norm.
    norm: int = 0
    weight: bool = False
    plus_one: bool = False
    bias: bool = False
    scale: bool = False
    shift: bool = False
    activation: str | None = None
    #: How many columns one of `times` serves, or 0.
    times_span: int = 0
    logits: bool = False
    saturate: bool = False
    residual: bool = False
    #: Beside the codes, if there is a form.
    floats: bool = False
    #: The form's columns have factors, which `form` here leaves out.
    factors: bool = False

    def source(self) -> Source:
        group = (self.form and self.form.group) or 1
        if self.lead_columns % RUN or self.columns % group or group > STRIP:
            raise Unsupported(f"there is no fused kernel for rows of {self.columns} in groups of {group}")
        if (self.times_span > 1 and self.times_span % RUN) or (self.norm and self.lead_columns):
            raise Unsupported("there is no fused kernel for this prologue")
        return Source.of(
            "prepare",
            _PREPARE,
            IN=element_type(self.dtype),
            CODES=element_type(self.form.codes if self.form else torch.int8),
            WRITES_CODES=self.form is not None,
            WRITES_FLOATS=self.floats or self.form is None,
            ROTATION=group,
            LEAD_COLUMNS=self.lead_columns,
            NORM_KIND=self.norm,
            HAS_WEIGHT=self.weight,
            WEIGHT_PLUS_ONE=self.plus_one,
            HAS_BIAS=self.bias,
            HAS_SCALE=self.scale,
            HAS_SHIFT=self.shift,
            ACTIVATION=_ACTIVATIONS[self.activation],
            TIMES_SPAN=self.times_span,
            LOGITS=self.logits,
            SATURATE=self.saturate,
            RESIDUAL=self.residual,
            HAS_FACTORS=self.factors,
            **_block_for(self.columns, 64 if self.norm or self.times_span or self.residual else 56),
        )


class RopeKind(NamedTuple):
    dtype: torch.dtype
    columns: int
    head: int
    norm_span: int
    plus_one: bool = False
    table_dtype: torch.dtype = torch.float32
    pairs: int = 0
    split: bool = False
    table_per_head: bool = False

    def macros(self) -> dict[str, str | int]:
        """Those of cuda/turn.cuh."""
        head, pairs = self.head, self.pairs
        if STRIP % head or head % RUN or self.columns % head or self.norm_span not in (0, head, self.columns):
            raise Unsupported(f"there is no fused kernel for heads of {head}")
        if 2 * pairs > head or pairs % (RUN if self.split else RUN // 2):
            raise Unsupported(f"there is no fused kernel for a rope of {pairs} pairs")
        return {
            "IN": element_type(self.dtype),
            "TABLE": element_type(self.table_dtype),
            "HEAD": head,
            "NORM_SPAN": self.norm_span,
            "WEIGHT_PLUS_ONE": self.plus_one,
            "PAIRS": pairs,
            "SPLIT": self.split,
            "TABLE_PER_HEAD": self.table_per_head,
            **_block_for(self.columns),
        }

    def source(self) -> Source:
        return Source.of("rope", _ROPE, **self.macros())


def _block_for(columns: int, registers: int = 64) -> dict[str, int]:
    threads = round_up(-(-columns // _VALUES_PER_THREAD), 32)
    if columns % RUN or not 0 < threads <= _MOST_THREADS:
        raise Unsupported(f"there is no fused kernel for rows of {columns} values")
    # Holding a thread to so few registers leaves room for other rows to load while this one is worked on.
    return {"COLUMNS": columns, "THREADS": threads, "BLOCKS": min(_REGISTERS // (registers * threads), 12)}


@functools.cache
def kernel_of(kind: Any, fields: tuple[Any, ...], card: Card) -> tuple[Callable[..., None], int]:
    source = kind(*fields).source()
    return load(source, card).launch, source.number("THREADS")


def prepare(
    prologue: Prologue,
    residual: Residual | None,
    floats: Tensor | None,
    form: Form | None,
    quantized: Prepared | None,
    card: Card,
) -> None:
    """Fills the contiguous `floats`, or `quantized` in `form`, or both."""
    x, norm, scale, shift, entries, _, times, lead, _, _ = prologue
    frame, own, columns = Frame(x), x.shape[2], prologue.columns
    codes, scales = quantized or (None, None)
    factors = form and form.factors
    eps, weight, bias, _, _ = norm or _NO_NORM
    span = 0 if times is None else own // times.shape[2]
    params = _PREPARE.pack(
        *frame.rows(x, own),
        *(NOWHERE if times is None else frame.rows(times, own // span, 16 if span == 1 else 1)),
        *frame.rows(lead, columns - own),
        *frame.table(scale, own, entries),
        *frame.table(shift, own, entries),
        frame.entries(entries),
        frame.vector(weight, own),
        frame.vector(bias, own),
        *frame.residual(residual, own),
        address_of(floats),
        address_of(codes),
        address_of(scales),
        frame.vector(factors.values if factors else None, columns, torch.float32),
        frame.tokens,
        eps,
    )
    kind = describe_prepare(prologue, residual is not None, floats is not None, form)
    launch, threads = kernel_of(PrepareKind, kind, card)
    launch(frame.items * frame.tokens, threads, 0, current_stream(frame.device_index), params)


def describe_prepare(prologue: Prologue, residual: bool, floats: bool, form: Form | None) -> tuple[Any, ...]:
    """The fields of a `PrepareKind`."""
    x, norm, scale, shift, _, activation, times, lead, saturate, logits = prologue
    own, lead_columns = x.shape[2], 0 if lead is None else lead.shape[2]
    _, weight, bias, centered, plus_one = norm or _NO_NORM
    span = 0 if times is None else own // times.shape[2]
    normalizing = 0 if norm is None else 1 + centered, weight is not None, plus_one, bias is not None
    rest = scale is not None, shift is not None, activation, span, logits, saturate, residual, floats
    bare, has_factors = form and Form(form.codes, form.group), bool(form and form.factors)
    return x.dtype, bare, own + lead_columns, lead_columns, *normalizing, *rest, has_factors


def describe_rope(
    dtype: torch.dtype, columns: int, head: int, norm: Norm | None, rope: Rope | None
) -> tuple[Any, ...]:
    """The fields of a `RopeKind`."""
    kind: tuple[Any, ...] = dtype, columns, head, 0, False
    if norm is not None:
        if norm.weight is None or norm.centered or norm.bias is not None:
            raise Unsupported("there is no fused kernel for this norm of q and k")
        kind = dtype, columns, head, len(norm.weight), norm.plus_one
    if rope is None:
        return kind
    heads, pairs = rope.table.shape[2:4]
    if heads not in (1, columns // head):
        raise Unsupported(f"the rope is for {heads} heads, not {columns // head}")
    return *kind, rope.table.dtype, pairs, rope.split, heads > 1


def describe_turn(
    frame: Frame, columns: int, head: int, norm: Norm | None, rope: Rope | None
) -> tuple[tuple[Any, ...], Located]:
    """The same, and where the rope's table lies."""
    kind = describe_rope(frame.dtype, columns, head, norm, rope)
    if rope is None:
        return kind, NOWHERE
    table = rope.table.flatten(2)
    return kind, frame.locate(table, table.dtype, frame.tokens, 4 * rope.table.shape[2:4].numel(), 16)


def norm_and_rope(
    tensors: Sequence[Tensor], norms: Sequence[Norm], head: int, rope: Rope | None, card: Card
) -> None:
    """For one tensor, or for two whose shapes and kinds of norm are the same."""
    frame, columns, norm = Frame(tensors[0]), tensors[0].shape[2], norms[0]
    kind, table = describe_turn(frame, columns, head, norm, rope)
    span = kind[3]
    params = _ROPE.pack(
        *frame.rows(tensors[0], columns),
        *frame.rows(tensors[-1], columns),
        frame.vector(norm.weight, span),
        frame.vector(norms[-1].weight, span),
        *table,
        len(tensors),
        frame.tokens,
        norm.eps,
    )
    launch, threads = kernel_of(RopeKind, kind, card)
    launch(frame.items * frame.tokens * len(tensors), threads, 0, current_stream(frame.device_index), params)
