"""Writes a formula as the lines that cuda/prepare.cu and cuda/frames.cu compile."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch

from ..formula import LEAVES, Term, terms_of
from .readers import element_type

#: An operand's type, how many columns one of its values serves, and whether each token has a row of its own.
OperandKind = tuple[torch.dtype, int, bool]


def code_of(formula: Term, operands: Sequence[OperandKind]) -> str:
    """For a pass over rows."""
    readers = []
    for place, (dtype, span, is_streamed) in enumerate(operands):
        element = element_type(dtype)
        reader = f"Streamed<{element}, {int(place == 0)}>" if is_streamed else f"Cached<{element}, {span}>"
        readers.append(f"{reader}(p.operands[{place}], p.lead, token)")
    return code_with(formula, readers)


def code_with(formula: Term, readers: Sequence[str]) -> str:
    """Each term becomes a function of a thread's run. The compiler works out once what several use."""
    lines, names = [], dict[Term, str]()
    for place, reader in enumerate(readers):
        name = names["operand", place] = f"operand{place}" if place else "first"
        lines.append(f"const auto {name} = {reader};")

    def call(operation: str, *terms: Term) -> str:
        return f"{operation}({', '.join(f'{names[term]}(run)' for term in terms)})"

    means = 0
    for term in terms_of(formula):
        kind, first, name = term[0], term[1], f"term{len(names)}"
        if kind == "operand":
            continue
        if kind in LEAVES:
            value = f"p.numbers[{first}]" if kind == "number" else f"__uint_as_float({_bits_of(first)}u)"
        elif kind == "mean":
            is_square = first[0] == "mul" and first[1] == first[2]
            total = call("sum_of_squares", first[1]) if is_square else call("sum_of", first)
            lines.append(f"const float mean{means} = mean_of<{means}>([&](int run) {{ return {total}; }});")
            value, means = f"mean{means}", means + 1
        elif kind == "add" and (product := next((each for each in term[1:] if each[0] == "mul"), None)):
            value = call("fma_of", *product[1:], term[2] if product is first else first)
        else:
            value = call(f"{kind}_of", *term[1:])
        lines.append(f"const auto {name} = [&](int run) {{ return {value}; }};")
        names[term] = name
    # A formula may come to one value for the whole row.
    lines.append(f"const auto result = [&](int run) {{ return whole_run({names[formula]}(run)); }};")
    return " ".join(lines)


def _bits_of(value: float) -> int:
    """C++ has no literal for an infinity."""
    return ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value
