"""The step that hands q, k and v to whoever serves attention, with their norm and rope still to come."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...quant.fusion import Heads
from ...quant.ops import passes
from .graph import Node
from .operands import Run, Turning, View
from .products import Product


class Projected(NamedTuple):
    """q, k and v [items, tokens, heads, head]. Those of q and k that have a norm or a rope may be changed."""

    q: Tensor
    k: Tensor
    v: Tensor
    #: q and k in runs of tokens.
    queries: list[Heads]
    keys: list[Heads]

    def turn(self) -> None:
        """Applies the norms and the ropes, in place."""
        queries, keys = (
            [each for each in side if each.norm or each.rope] for side in (self.queries, self.keys)
        )
        for query in queries:
            # One launch for both reads their table once.
            is_pair = (
                bool(keys) and query.values.shape == keys[0].values.shape and _turn_alike(query, keys[0])
            )
            _turn([query, keys.pop(0)] if is_pair else [query])
        for key in keys:
            _turn([key])


def _turn_alike(one: Heads, other: Heads) -> bool:
    first, second = (
        rope and (rope.split, rope.table.data_ptr(), rope.table.shape, rope.table.stride())
        for rope in (one.rope, other.rope)
    )
    return first == second


def _turn(parts: list[Heads]) -> None:
    values, _, rope = parts[0]
    tensors, norms = [each.values for each in parts], [each.norm for each in parts]
    passes.norm_and_rope(tensors, norms, values.shape[3], rope)


class Side(NamedTuple):
    """q or k."""

    values: View
    turnings: list[Turning]

    @property
    def turns(self) -> bool:
        return any(each.norm or each.rope for each in self.turnings)

    def parts(self, values: Tensor, run: Run) -> list[Heads]:
        if len(self.turnings) == 1:
            return [self.turnings[0](values, run)]
        return [each(values[:, each.tokens], run) for each in self.turnings]


@dataclass(eq=False)
class Attention:
    node: Node
    q: Side
    k: Side
    v: View
    mask: View | None
    #: How many times the block has repeated each head of k and v, which here they are not.
    repeats: int
    #: The product that makes q, k and v for this step alone, and so can make them in pieces.
    feeder: Product | None = None
    #: Its readers take the result with any strides.
    is_loose: bool = False

    @property
    def makes(self) -> list[Node]:
        return [self.node]

    def views(self) -> Iterator[View]:
        yield from (self.feeder.views() if self.feeder else (self.q.values, self.k.values, self.v))
        yield from ([self.mask] if self.mask else ())
        for turning in (*self.q.turnings, *self.k.turnings):
            yield from turning.views()

    def run(self, run: Run) -> None:
        result = run.given[self.node.detail.place](Work(self, run))
        if self.is_loose and result.stride(2) == 1:
            run.tensors[self.node] = result
        else:
            run.keep(self.node, result)


class Work:
    """One call of attention, whose q, k and v are made when they are asked for."""

    def __init__(self, step: Attention, run: Run) -> None:
        self._step, self._run = step, run
        self.q_shape, self.k_shape, self.repeats = step.q.values.shape, step.k.values.shape, step.repeats
        self.dtype: torch.dtype = step.node.dtype
        self.device, self.mask = run.context.device, step.mask(run) if step.mask else None
        #: What q, k and v take for each token, or 0 if they cannot be made in pieces.
        self.row_bytes = step.feeder.row_bytes if step.feeder else 0

    def whole(self) -> Projected:
        step, run = self._step, self._run
        if step.feeder:
            step.feeder.run(run)
        q, k, v = step.q.values(run), step.k.values(run), step.v(run)
        for node in step.feeder.makes if step.feeder else ():
            del run.tensors[node]
        return Projected(q, k, v, step.q.parts(q, run), step.k.parts(k, run))

    def piece(self, rows: slice | Tensor) -> tuple[Heads, Heads, Tensor]:
        step, run = self._step, self._run
        assert step.feeder is not None
        run.context.expect_loop(step.feeder.layers(run))
        made = step.feeder.of_piece(run, (slice(None), rows))
        q, k, v = (view.in_piece(made[view.ref.node]) for view in (step.q.values, step.k.values, step.v))
        (query,), (key,) = step.q.parts(q, run), step.k.parts(k, run)
        query, key = (each._replace(rope=each.rope and each.rope.of_tokens(rows)) for each in (query, key))
        return query, key, v


#: Gives [items, queries, heads * head].
Attend = Callable[[Work], Tensor]
