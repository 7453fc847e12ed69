"""The steps of a plan that make tensors without a layer or attention."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ...quant.ops import passes
from .graph import Call, Node, Ref
from .operands import Run, Source, Turning, View
from .trace import Given, make_slice


class Step(Protocol):
    @property
    def makes(self) -> list[Node]: ...

    def views(self) -> Iterator[View]:
        """All that it reads."""

    def run(self, run: Run) -> None: ...


class TorchCall:
    """What has no pattern runs as the block asked."""

    def __init__(self, call: Call) -> None:
        self._call, self.makes = call, call.results
        self._views = {ref: View.of(ref) for ref in call.reads}
        self._args = [self._maker_of(each) for each in call.args]
        self._kwargs = {name: self._maker_of(each) for name, each in call.kwargs.items()}

    def _maker_of(self, argument: Any) -> Callable[[Run], Any]:
        kind = type(argument)
        if kind is Ref:
            return self._views[argument].__call__
        if kind is Given:
            return lambda run: run.given[argument.place]
        if kind not in (tuple, list, slice):
            return lambda _: argument
        items = (argument.start, argument.stop, argument.step) if kind is slice else argument
        makers, make = [self._maker_of(each) for each in items], make_slice if kind is slice else kind
        return lambda run: make([each(run) for each in makers])

    def views(self) -> Iterator[View]:
        return iter(self._views.values())

    def run(self, run: Run) -> None:
        kwargs = self._kwargs and {name: each(run) for name, each in self._kwargs.items()}
        results = self._call.function(*[each(run) for each in self._args], **kwargs)
        if type(results) is Tensor:
            run.keep(self.makes[0], results)
        else:
            for node, tensor in zip(self.makes, results, strict=True):
                run.keep(node, tensor)


@dataclass(eq=False)
class Pass:
    node: Node
    source: Source
    #: An operand that nothing needs afterwards, which the result takes the place of.
    into: View | None = None

    @property
    def makes(self) -> list[Node]:
        return [self.node]

    def views(self) -> Iterator[View]:
        return self.source.views()

    def run(self, run: Run) -> None:
        prologue = self.source(run)
        shape = *prologue.x.shape[:2], prologue.columns
        out = self.into(run) if self.into else prologue.x.new_empty(shape, dtype=prologue.dtype)
        passes.write(prologue, out)
        run.keep(self.node, out)


class Part(NamedTuple):
    """Values that go to one place in a buffer, with their norm and rope if they have a `turning`."""

    place: View
    values: View
    turning: Turning | None = None


@dataclass(eq=False)
class Assemble:
    """Fills a buffer with parts, over a base if they leave gaps."""

    node: Node
    parts: list[Part] = field(default_factory=list)
    base: View | None = None
    #: The base, if nothing needs it afterwards.
    into: View | None = None

    @property
    def makes(self) -> list[Node]:
        return [self.node]

    def views(self) -> Iterator[View]:
        yield from ([self.base] if self.base else ())
        for part in self.parts:
            yield part.values
            yield from (part.turning.views() if part.turning else ())

    def run(self, run: Run) -> None:
        if self.into:
            run.tensors[self.node] = self.into(run)
        elif self.base:
            run.tensors[self.node] = run.empty(self.node).copy_(self.base(run))
        elif self.node not in run.tensors:  # or a layer has written its part already
            run.tensors[self.node] = run.empty(self.node)
        for place, values, turning in self.parts:
            if turning:
                passes.turn_into(turning(values(run), run), place(run))
            else:
                place(run).copy_(values(run))


class WriteBack(NamedTuple):
    """A tensor from outside gets what the block wrote to it, unless that was computed in its memory."""

    outside: View
    contents: View

    @property
    def makes(self) -> list[Node]:
        return []

    def views(self) -> Iterator[View]:
        return iter(self)

    def run(self, run: Run) -> None:
        self.outside(run).copy_(self.contents(run))
