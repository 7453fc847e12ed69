"""What a step reads: worked out once as layouts, and made into tensors on each call."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...quant.formula import FIRST, Term
from ...quant.fusion import Heads, Norm, Operand, Prologue, Rope
from .graph import Node, Ref
from .layouts import Axis, Layout

#: The alignment that a kernel's widest loads need.
_BYTES = 16


@dataclass
class Context:
    """What plans need of the model that they run for."""

    device: torch.device
    #: The model. Another's layers run at once.
    owner: object = None
    #: Told of layers that are about to run several times in turn.
    expect_loop: Callable[[Sequence[Any]], None] = lambda _: None
    #: Told why a pass ran in plain torch.
    on_refusal: Callable[[str], None] = lambda _: None
    #: Told of a plan's steps, and of what it is given, before they first run.
    on_plan: Callable[[Sequence[Any], Sequence[Any]], None] = lambda *_: None
    #: Called before each convolution, since one plan may be a whole clip's. It may raise to end the plan.
    on_convolution: Callable[[], None] = lambda: None
    #: What is allocated under this may outlive its block.
    lasting: Callable[[], AbstractContextManager[object]] = nullcontext
    #: Makes frames from their shape, strides and type, and the bytes that they should leave free on the card.
    allocate: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype, int], Tensor] | None = None
    #: Plans are only made, and their results have no values.
    is_a_rehearsal: bool = False
    #: Tensors that depend on a plan alone. Whoever owns the context empties this at the end of a step.
    entries: dict[Entries | Ones, Tensor] = field(default_factory=dict)


class Run(NamedTuple):
    """One call of a plan."""

    #: Each has its node's layout.
    tensors: dict[Node, Tensor]
    given: Sequence[Any]
    context: Context
    #: For frames, the bytes that the plan needs on the card beside them.
    spared: Mapping[Node, int]

    def frames(self, node: Node) -> Tensor:
        """`empty` for a node that may be too large for the card."""
        if self.context.allocate is None:
            return self.empty(node)
        return self.context.allocate(node.shape, node.strides, node.dtype, self.spared[node])

    def empty(self, node: Node) -> Tensor:
        return torch.empty_strided(node.shape, node.strides, dtype=node.dtype, device=self.context.device)

    def keep(self, node: Node, tensor: Tensor) -> None:
        """`tensor` has the node's values in their order, in its shape or with axes merged."""
        if tensor.shape != node.shape:
            tensor = tensor.reshape(node.shape)
        is_laid_out = tensor.stride() == node.strides or Layout.of(node.shape, tensor.stride()) == node.layout
        self.tensors[node] = (
            tensor if is_laid_out and tensor.dtype is node.dtype else self.empty(node).copy_(tensor)
        )

    def number(self, leaf: Term) -> float:
        return ctypes.c_float(self.given[leaf[1]]).value if leaf[0] == "number" else float(leaf[1])


def is_aligned(ref: Ref) -> bool:
    """Whether each of its rows begins where a kernel can load it."""
    node, (offset, axes) = ref
    steps = math.gcd(offset, *(stride for axis in axes[:-1] for _, stride in axis))
    return steps * node.dtype.itemsize % _BYTES == 0 and (node.kind != "given" or node.detail.traits)


class View(NamedTuple):
    ref: Ref
    shape: tuple[int, ...]
    #: For `as_strided`, or None for the node's tensor as it is.
    geometry: tuple[tuple[int, ...], tuple[int, ...], int] | None
    #: It is copied into a contiguous tensor of its own.
    gathered: bool

    @classmethod
    def of(cls, ref: Ref, gathered: bool = False) -> View:
        layout = ref.layout
        flat = Layout(layout.offset, tuple((pair,) for axis in layout.axes for pair in axis))
        own = layout if layout.is_strided else flat
        geometry = None if layout == ref.node.layout else (own.shape, own.strides, own.offset)
        return cls(ref, layout.shape, geometry, gathered or not layout.is_strided)

    def __call__(self, run: Run) -> Tensor:
        ref, shape, geometry, gathered = self
        tensor = run.tensors[ref.node]
        if geometry:
            sizes, strides, offset = geometry
            tensor = tensor.as_strided(sizes, strides, tensor.storage_offset() + offset)
        return tensor.clone(memory_format=torch.contiguous_format).view(shape) if gathered else tensor

    @property
    def is_in_rows(self) -> bool:
        """Whether it is some columns of each of its node's rows, in their order. Its axes may be 3 or 4."""
        (node, layout), width = self.ref, self.ref.node.shape[-1]
        own = layout.merged(1, 1, len(layout.axes) - 2)
        items, tokens, columns = own.shape
        expected = Layout.of(own.shape, (tokens * width, width, 1), own.offset)
        return (
            own == expected and own.offset + columns <= width and items * tokens * width == node.layout.count
        )

    def in_piece(self, piece: Tensor) -> Tensor:
        """For one that `is_in_rows`, from some of the rows [items, tokens, columns]."""
        offset, shape = self.ref.layout.offset, self.shape[2:]
        return piece[..., offset : offset + math.prod(shape)].unflatten(2, shape)


class EntryRun(NamedTuple):
    """The tokens from a start to a stop take a table's rows from `row` on, by `steps` or as `picks` says."""

    start: int
    stop: int
    row: int
    steps: Axis
    picks: View | None

    def write(self, entries: Tensor, run: Run) -> None:
        own = entries[self.start : self.stop]
        if self.picks:
            size, step = self.steps[0] if self.steps else (1, 0)
            own.copy_(self.picks(run).remainder(size) * step + self.row)  # an index may count from the end
            return
        own = own.fill_(self.row).view([size for size, _ in self.steps] or [1])
        for axis, (size, step) in enumerate(self.steps):
            if step:
                rows = torch.arange(0, size * step, step, dtype=own.dtype, device=own.device)
                own.movedim(axis, -1).add_(rows)


class Entries(NamedTuple):
    runs: tuple[EntryRun, ...]

    def __call__(self, run: Run) -> Tensor:
        entries = run.context.entries.get(self)
        if entries is None:
            with run.context.lasting():
                entries = torch.empty(self.runs[-1].stop, dtype=torch.int32, device=run.context.device)
            for each in self.runs:
                each.write(entries, run)
            if not any(each.picks for each in self.runs):
                run.context.entries[self] = entries
        return entries


class Table(NamedTuple):
    view: View
    entries: Entries | None = None

    def __call__(self, run: Run) -> Operand:
        return Operand(self.view(run), self.entries(run) if self.entries else None)

    def views(self) -> Iterator[View]:
        yield self.view
        yield from (each.picks for each in (self.entries.runs if self.entries else ()) if each.picks)


#: Some items, and some of their tokens.
Piece = tuple[slice, Any]


class Source(NamedTuple):
    """A `Prologue`."""

    x: View
    formula: Term = FIRST
    others: tuple[Table, ...] = ()
    #: Their places among what is given.
    numbers: tuple[int, ...] = ()
    lead: View | None = None
    cast: torch.dtype | None = None

    def __call__(self, run: Run) -> Prologue:
        x, formula, tables, places, lead, cast = self
        others = tuple([each(run) for each in tables]) if tables else ()
        numbers = self._numbers(run) if places else ()
        return Prologue(x(run), formula, others, numbers, lead(run) if lead else None, cast)

    def of_piece(self, run: Run, piece: Piece, made: Mapping[Node, Tensor]) -> Prologue:
        """`made` has this piece of the nodes that are never whole."""

        def operand(table: Table) -> Operand:
            own = made.get(table.view.ref.node)
            return table(run).of(*piece) if own is None else Operand(table.view.in_piece(own))

        x, lead = operand(Table(self.x)).values, operand(Table(self.lead)).values if self.lead else None
        return Prologue(
            x, self.formula, tuple(map(operand, self.others)), self._numbers(run), lead, self.cast
        )

    @property
    def is_plain(self) -> bool:
        return self.formula == FIRST and not self.lead and not self.cast

    def tables(self) -> Iterator[Table]:
        yield from (Table(self.x), *self.others, *([Table(self.lead)] if self.lead else ()))

    def views(self) -> Iterator[View]:
        return (view for table in self.tables() for view in table.views())

    def _numbers(self, run: Run) -> tuple[float, ...]:
        return tuple([run.number(("number", place)) for place in self.numbers])


class Ones(NamedTuple):
    """The weight of a norm that has none."""

    shape: tuple[int]
    dtype: torch.dtype

    def __call__(self, run: Run) -> Tensor:
        context = run.context
        if self not in context.entries:
            with context.lasting():
                context.entries[self] = torch.ones(self.shape, dtype=self.dtype, device=context.device)
        return context.entries[self]


class Turning(NamedTuple):
    """The norm and the rope of a run of q's or k's tokens."""

    tokens: slice
    #: The norm's eps as a term's leaf, its weight, and whether that is stored as its distance from one.
    norm: tuple[Term, View | Ones, bool] | None = None
    #: The table, and whether its pairs are split.
    rope: tuple[View, bool] | None = None

    def __call__(self, values: Tensor, run: Run) -> Heads:
        """`values` are those of its own tokens."""
        norm = self.norm and Norm(run.number(self.norm[0]), self.norm[1](run).to(values.dtype), self.norm[2])
        return Heads(values, norm, self.rope and Rope(self.rope[0](run), self.rope[1]))

    def views(self) -> Iterator[View]:
        yield from ([self.norm[1]] if self.norm and isinstance(self.norm[1], View) else ())
        yield from ([self.rope[0]] if self.rope else ())
