"""The step that multiplies: layers that share an input, with the pass before and the residual after."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...quant.fusion import Prologue, Residual
from ...quant.ops import Unsupported, pass_twins
from ...quant.ops.products import finish
from ..shared_input import Input
from .graph import Node
from .operands import Piece, Run, Source, Table, View

# A piece's values take at most this much. It depends on no card, so neither do the bits, and a picture of a
# megapixel is one piece in every model.
PIECE_BYTES = 320 << 20
# Pieces end where the matmuls' tiles do.
_PIECE_ROWS = 256


@dataclass(eq=False)
class PlainLayer:
    """For the few rows of a timestep, which a layer does not round, and for sizes that no pass takes."""

    node: Node

    def __post_init__(self) -> None:
        self.makes, self._x = [self.node], View.of(self.node.operands[0])

    def views(self) -> Iterator[View]:
        yield self._x

    def run(self, run: Run) -> None:
        run.keep(self.node, run.given[self.node.detail.place].linear(self._x(run)))


@dataclass(eq=False)
class Product:
    source: Source
    #: The layers' own results.
    linears: list[Node]
    #: The same, or the one result with its residual.
    makes: list[Node]
    #: x and the gate.
    residual: tuple[View, Table | None] | None = None
    #: The residual's x, if nothing needs it afterwards.
    into: View | None = None
    #: Where results go that only a concatenation reads.
    places: dict[Node, View] = field(default_factory=dict)
    #: A product that only this one reads, row by row. Long inputs go through both in pieces.
    feeder: Product | None = None

    def views(self) -> Iterator[View]:
        fed = self.feeder.makes if self.feeder else ()
        yield from (view for view in self.source.views() if view.ref.node not in fed)
        yield from (self.feeder.views() if self.feeder else ())
        if self.residual:
            x, gate = self.residual
            yield from (x, *(gate.views() if gate else ()))

    def layers(self, run: Run) -> list[Any]:
        return [run.given[node.detail.place] for node in self.linears]

    @property
    def row_bytes(self) -> int:
        return sum(node.shape[-1] * node.dtype.itemsize for node in self.linears)

    def of_piece(self, run: Run, piece: Piece) -> dict[Node, Tensor]:
        """For one without a residual or a feeder."""
        results = _multiply(self.layers(run), self.source.of_piece(run, piece, {}), None, None, run)
        return dict(zip(self.linears, results, strict=True))

    def run(self, run: Run) -> None:
        layers, residual = self.layers(run), self._residual(run)
        outs = [self._out(node, run) for node in self.makes] if self.places or self.into else None
        if pieces := self._pieces(layers):
            results = [self._in_pieces(run, pieces, residual, outs and outs[0])]  # type: ignore[arg-type]
        else:
            if self.feeder:
                self.feeder.run(run)
            source = self.source(run)
            for node in self.feeder.makes if self.feeder else ():
                del run.tensors[node]
            results = _multiply(layers, source, outs, residual, run)
        for node, result in zip(self.makes, results, strict=True):
            if node not in self.places:
                run.keep(node, result)

    def _residual(self, run: Run) -> Residual | None:
        if not self.residual:
            return None
        x, gate = self.residual[0](run), self.residual[1] and self.residual[1](run)
        return Residual(x, gate.values.to(x.dtype), gate.entries) if gate else Residual(x)

    def _out(self, node: Node, run: Run) -> Tensor | None:
        if not (place := self.places.get(node)):
            return self.into(run) if self.into else None
        if place.ref.node not in run.tensors:
            run.tensors[place.ref.node] = run.empty(place.ref.node)
        return place(run)

    def _pieces(self, layers: Sequence[Any]) -> list[Piece]:
        """Empty if all the rows fit in one."""
        (items, tokens, columns), result = self.source.x.shape, self.linears[0]
        if self.feeder:
            row_bytes = self.feeder.row_bytes
        elif len(layers) == 1 and columns > result.shape[-1] and not self.source.is_plain:
            row_bytes = columns * result.dtype.itemsize
        else:
            return []
        most = _most_rows(row_bytes)
        # Without a feeder, all that would be large is the input as floats.
        if items * tokens <= most or not (self.feeder or layers[0].takes_floats(result.dtype)):
            return []
        at_once = max(most // tokens, 1)
        runs = runs_of_tokens(tokens, row_bytes)
        return [(slice(first, first + at_once), rows) for first in range(0, items, at_once) for rows in runs]

    def _in_pieces(
        self, run: Run, pieces: list[Piece], residual: Residual | None, out: Tensor | None
    ) -> Tensor:
        layers, feeder, result = self.layers(run), self.feeder, self.linears[0]
        run.context.expect_loop([*(feeder.layers(run) if feeder else ()), *layers])
        if out is None:
            out = run.empty(result).view(*self.source.x.shape[:2], -1)
        for piece in pieces:
            source = self.source.of_piece(run, piece, feeder.of_piece(run, piece) if feeder else {})
            _multiply(layers, source, [out[piece]], residual and residual.of(*piece), run)
            del source  # or the next piece would be made beside it
        return out


def _multiply(
    layers: Sequence[Any],
    source: Prologue,
    outs: Sequence[Tensor | None] | None,
    residual: Residual | None,
    run: Run,
) -> list[Tensor]:
    """The input is prepared once for each form that the layers take it in."""
    with_floats = len(layers) > 1 and any(layer.takes_floats(source.dtype) for layer in layers[1:])
    x, results = Input(source, with_floats, layers), []
    for layer, out in zip(layers, outs or [None] * len(layers), strict=True):
        try:
            results.append(layer.multiply(x, out, residual))
        except Unsupported as refusal:
            run.context.on_refusal(str(refusal))
            results.append(finish(layer.linear(pass_twins.values_of(source).to(source.dtype)), out, residual))
    return results


def runs_of_tokens(tokens: int, row_bytes: int) -> list[slice]:
    """The fewest pieces of about equal size, for work that needs `row_bytes` for each token."""
    count = -(-tokens // _most_rows(row_bytes))
    step = -(-tokens // (count * _PIECE_ROWS)) * _PIECE_ROWS
    return [slice(start, start + step) for start in range(0, tokens, step)]


def _most_rows(row_bytes: int) -> int:
    return max(PIECE_BYTES // row_bytes // _PIECE_ROWS, 1) * _PIECE_ROWS
