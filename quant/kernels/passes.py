"""Launchers of the fused passes: a matmul's prologue (cuda/prepare.cu), and q and k's (cuda/rope.cu)."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula import Term, has_mean
from ..fusion import Form, Norm, Prepared, Prologue, Rope
from ..swizzle import round_up
from .card import Card
from .compiler import Source
from .errors import Unsupported
from .formulas import OperandKind, code_of
from .launcher import current_stream, load
from .nest import RUN, STRIP, address_of
from .readers import element_type
from .rows import NOWHERE, ROWS, Frame, Located

MOST_NUMBERS = 8
_ROPE = struct.Struct(f"{ROWS * 2}2Q{ROWS * 2}2q2If4x")
_NO_NUMBERS = (0.0,) * MOST_NUMBERS
_VALUES_PER_THREAD = 4 * RUN
_MOST_THREADS = 1024
_REGISTERS = 1 << 16
MOST_COLUMNS = _MOST_THREADS * _VALUES_PER_THREAD


@functools.cache
def _prepare_params(operands: int) -> struct.Struct:
    return struct.Struct(f"{f'{ROWS}Q' * operands}{ROWS}4Q{MOST_NUMBERS}fQ")


class PrepareKind(NamedTuple):
    """All that the kernel is compiled for."""

    formula: Term
    operands: tuple[OperandKind, ...]
    dtype: torch.dtype
    columns: int
    lead_columns: int = 0
    form: Form | None = None
    #: Beside the codes, if there is a form.
    floats: bool = False
    #: The form's columns have factors, which `form` here leaves out.
    factors: bool = False

    def source(self) -> Source:
        group = (self.form and self.form.group) or 1
        if self.lead_columns % RUN or self.columns % group or group > STRIP:
            raise Unsupported(f"there is no fused kernel for rows of {self.columns} in groups of {group}")
        spans = [span for _, span, _ in self.operands if span > 1]
        if any(span % RUN for span in spans) or (self.lead_columns and has_mean(self.formula)):
            raise Unsupported("there is no fused kernel for this prologue")
        # What is loaded ahead waits in registers, beside the 32 values that a mean holds there.
        held = sum(4 * RUN * dtype.itemsize // 4 for dtype, _, is_streamed in self.operands if is_streamed)
        registers = 56 if held <= 16 and not has_mean(self.formula) else max(64, held + 32)
        return Source.of(
            "prepare",
            _prepare_params(len(self.operands)),
            OPERANDS=len(self.operands),
            NUMBERS=MOST_NUMBERS,
            FORMULA=code_of(self.formula, self.operands),
            OUT=element_type(self.dtype),
            CODES=element_type(self.form.codes if self.form else torch.int8),
            WRITES_CODES=self.form is not None,
            WRITES_FLOATS=self.floats or self.form is None,
            ROTATION=group,
            LEAD_COLUMNS=self.lead_columns,
            HAS_FACTORS=self.factors,
            **_block_for(self.columns, registers),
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
    blocks = _REGISTERS // (registers * threads)
    return {"COLUMNS": columns, "THREADS": threads, "BLOCKS": min(max(blocks, 1), 12)}


@functools.cache
def kernel_of(kind: Any, fields: tuple[Any, ...], card: Card) -> tuple[Callable[..., None], int]:
    source = kind(*fields).source()
    return load(source, card).launch, source.number("THREADS")


def prepare(
    prologue: Prologue, floats: Tensor | None, form: Form | None, quantized: Prepared | None, card: Card
) -> None:
    """Fills the contiguous `floats`, or `quantized` in `form`, or both."""
    x, formula, others, numbers, lead, cast = prologue
    frame, own, columns = Frame(x), x.shape[2], prologue.columns
    located, kinds = [*frame.rows(x, own), 0], [(frame.dtype, 1, True)]
    for values, entries in others:
        _, rows, width = values.shape
        if own % width or (entries is None and rows not in (1, frame.tokens)):
            raise Unsupported(f"an operand {list(values.shape)} does not go with {list(x.shape)}")
        located += frame.locate(values, values.dtype, rows, width, 16 if width == own else 1)
        located.append(frame.entries(entries))
        kinds.append((values.dtype, own // width, entries is None and rows > 1 and width == own))
    codes, scales = quantized or (None, None)
    factors = form and form.factors
    params = _prepare_params(len(kinds)).pack(
        *located,
        *frame.rows(lead, columns - own),
        address_of(floats),
        address_of(codes),
        address_of(scales),
        frame.vector(factors.values if factors else None, columns, torch.float32),
        *numbers,
        *_NO_NUMBERS[len(numbers) :],
        frame.tokens,
    )
    writes = form and Form(form.codes, form.group), form is not None and floats is not None, bool(factors)
    kind = formula, tuple(kinds), cast or frame.dtype, columns, columns - own, *writes
    launch, threads = kernel_of(PrepareKind, kind, card)
    launch(frame.items * frame.tokens, threads, 0, current_stream(frame.device_index), params)


def describe_rope(
    dtype: torch.dtype, columns: int, head: int, norm: Norm | None, rope: Rope | None
) -> tuple[Any, ...]:
    """The fields of a `RopeKind`."""
    kind: tuple[Any, ...] = dtype, columns, head, 0, False
    if norm is not None:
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
    tensors: Sequence[Tensor],
    norms: Sequence[Norm | None],
    head: int,
    rope: Rope | None,
    card: Card,
    out: Tensor | None = None,
) -> None:
    """For two tensors whose heads and kinds of norm are alike, or for one, which may have an `out`."""
    q, k = (each.view(*each.shape[:2], -1, head) for each in (tensors[0], tensors[-1]))
    start = q[:, :, 0]
    frame, columns, first, last = Frame(start), q.shape[2] * head, norms[0], norms[-1]
    steps = [each.stride(2) * frame.dtype.itemsize for each in (q, k, q if out is None else out)]
    if q.shape != k.shape or steps[0] != steps[1] or any(step % 16 for step in steps):
        raise Unsupported(f"there is no fused kernel for heads that lie {steps} bytes apart")
    kind, table = describe_turn(frame, columns, head, first, rope)
    span = kind[3]
    params = _ROPE.pack(
        *frame.rows(start, head),
        *frame.rows(k[:, :, 0], head),
        frame.vector(first.weight if first else None, span),
        frame.vector(last.weight if last else None, span),
        *table,
        *(NOWHERE if out is None else frame.rows(out[:, :, 0], head)),
        *steps[1:],
        len(tensors),
        frame.tokens,
        first.eps if first else 0.0,
    )
    launch, threads = kernel_of(RopeKind, kind, card)
    launch(frame.items * frame.tokens * len(tensors), threads, 0, current_stream(frame.device_index), params)
