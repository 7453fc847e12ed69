"""What a fused pass computes for each value of a row, as a tree of tuples.

A term is `(operation, *terms)`, or one of three leaves:

    ("operand", 0)       a tensor, by its place among the pass's operands
    ("number", 0)        a float that is given with each call
    ("constant", 1.0)    one that is compiled in

`("mean", term)` is taken over the row. Everything is computed in f32, and rounded only where a term says so.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Term = tuple[Any, ...]

FIRST: Term = ("operand", 0)
ONE: Term = ("constant", 1.0)
LEAVES = ("operand", "number", "constant")
#: The operation that rounds to each type.
ROUNDINGS = {torch.bfloat16: "to_bf16", torch.float16: "to_f16"}


def _finite(x: Tensor, nan: Tensor, high: Tensor, low: Tensor, limit: Tensor) -> Tensor:
    """`nan_to_num`, for a type in which anything from `limit` on would have been infinite."""
    return torch.where(x.isnan(), nan, torch.where(x >= limit, high, torch.where(x <= -limit, low, x)))


#: The twin of each function in cuda/formula.cuh.
OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "max": torch.maximum,
    "min": torch.minimum,
    "neg": torch.neg,
    "abs": torch.abs,
    "exp": torch.exp,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "sin": torch.sin,
    "cos": torch.cos,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "finite": _finite,
    "to_bf16": lambda x: x.bfloat16().float(),
    "to_f16": lambda x: x.half().float(),
    "mean": lambda x: x.mean(-1, keepdim=True),
}


def rms_norm(x: Any, eps: Any) -> Term:
    return "mul", x, ("rsqrt", ("add", ("mean", ("mul", x, x)), eps))


def layer_norm(x: Any, eps: Any) -> Term:
    return rms_norm(("sub", x, ("mean", x)), eps)


def terms_of(term: Term) -> Iterator[Term]:
    """Each once, after those that it is made of."""
    seen: set[Term] = set()

    def visit(own: Term) -> Iterator[Term]:
        if own not in seen:
            seen.add(own)
            for part in () if own[0] in LEAVES else own[1:]:
                yield from visit(part)
            yield own

    return visit(term)


def has_mean(term: Term) -> bool:
    return any(each[0] == "mean" for each in terms_of(term))


def size_of(term: Term) -> int:
    return 1 if term[0] in LEAVES else 1 + sum(map(size_of, term[1:]))


def with_leaves(term: Term, kind: str, terms: Sequence[Term] | dict[int, Term]) -> Term:
    if term[0] in LEAVES:
        return terms[term[1]] if term[0] == kind else term
    return term[0], *(with_leaves(each, kind, terms) for each in term[1:])


def evaluate(term: Term, operands: Sequence[Tensor], numbers: Sequence[float]) -> Tensor:
    """For operands in f32 that broadcast to one shape."""
    values: dict[Term, Tensor] = {}
    for each in terms_of(term):
        kind, first = each[:2]
        if kind == "operand":
            values[each] = operands[first]
        elif kind in LEAVES:
            values[each] = operands[0].new_full((), numbers[first] if kind == "number" else first)
        else:
            values[each] = OPERATIONS[kind](*map(values.__getitem__, each[1:]))
    return values[term]
