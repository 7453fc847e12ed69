"""The passes around a matmul: our kernels on a GPU, and their twins on a CPU.

Where a kernel cannot serve, these raise `Unsupported`. On a GPU a twin would be slower than unfused code.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar

import torch
from torch import Tensor

from ..fusion import Form, Norm, Prepared, Prologue, Residual, Rope
from ..kernels import passes as kernels
from ..kernels.card import describe
from . import pass_twins
from .twins import quantize_rows

#: A pass before or after a matmul, or the turns of the tensors that went to `norm_and_rope` together.
Noted = kernels.PrepareKind | tuple[kernels.RopeKind, ...]
_noted: ContextVar[list[Noted] | None] = ContextVar("noted", default=None)


@contextlib.contextmanager
def noting() -> Iterator[list[Noted]]:
    """Collects the kernels that a card would take for the passes that this thread makes on the CPU."""
    noted: list[Noted] = []
    token = _noted.set(noted)
    try:
        yield noted
    finally:
        _noted.reset(token)


def _note(prologue: Prologue, residual: bool, floats: bool, form: Form | None) -> None:
    if (noted := _noted.get()) is not None:
        noted.append(kernels.PrepareKind(*kernels.describe_prepare(prologue, residual, floats, form)))


def prepare(prologue: Prologue, form: Form | None) -> Prepared:
    """The prologue's values as a matmul takes them: in `form`, or as floats of x's type."""
    return prepare_for(prologue, (form,))[form]


def prepare_for(prologue: Prologue, forms: Collection[Form | None]) -> dict[Form | None, Prepared]:
    """The same for sibling layers. The floats come from the same pass as the first codes."""
    x = prologue.x
    prepared: dict[Form | None, Prepared] = {}
    if None in forms and prologue.is_plain:
        prepared[None] = Prepared(x)
    wanted = [form for form in dict.fromkeys(forms) if form not in prepared]
    if not x.is_cuda:
        for place, form in enumerate([*filter(None, wanted)] or wanted):
            _note(prologue, False, None in wanted and not place, form)
        values = pass_twins.values_of(prologue) if wanted else x
        return prepared | {form: _twin(values, form, x.dtype) for form in wanted}

    shape, card, floats = (*x.shape[:2], prologue.columns), describe(x.device), None
    if None in wanted:
        floats = x.new_empty(shape)
        prepared[None] = Prepared(floats)
    for form in filter(None, wanted):
        scales = x.new_empty(shape[:2], dtype=torch.float32)
        prepared[form] = Prepared(x.new_empty(shape, dtype=form.codes), scales)
        kernels.prepare(prologue, None, floats, form, prepared[form], card)
        floats = None
    if floats is not None:
        kernels.prepare(prologue, None, floats, None, None, card)
    return prepared


def _twin(values: Tensor, form: Form | None, dtype: torch.dtype) -> Prepared:
    if form is None:
        return Prepared(values.to(dtype))
    values = values * form.factors.values if form.factors else values
    codes, scales = quantize_rows(values.flatten(0, 1), form.codes, form.group)
    return Prepared(codes.view(values.shape), scales.view(values.shape[:2]))


def add_residual(prologue: Prologue, residual: Residual, out: Tensor) -> None:
    """Adds the prologue's values to the residual, into the contiguous `out`, which may be either's x."""
    if out.is_cuda:
        kernels.prepare(prologue, residual, out, None, None, describe(out.device))
    else:
        _note(prologue, True, True, None)
        out.copy_(pass_twins.add_residual(pass_twins.values_of(prologue), residual))


def norm_and_rope(tensors: Sequence[Tensor], norms: Sequence[Norm], head: int, rope: Rope | None) -> None:
    """Changes q, k or both in place. A norm spans as many columns as its weight has."""
    if not tensors[0].is_cuda:
        if (noted := _noted.get()) is not None:
            turns = (
                kernels.describe_rope(x.dtype, x.shape[2], head, norm, rope)
                for x, norm in zip(tensors, norms, strict=True)
            )
            noted.append(tuple(kernels.RopeKind(*turn) for turn in turns))
        for tensor, norm in zip(tensors, norms, strict=True):
            tensor.copy_(pass_twins.norm_and_rope(tensor, norm, head, rope))
        return
    card = describe(tensors[0].device)
    first, last = norms[0], norms[-1]
    if tensors[0].shape == tensors[-1].shape and (first.eps, first.plus_one) == (last.eps, last.plus_one):
        kernels.norm_and_rope(tensors, norms, head, rope, card)
    else:
        for tensor, norm in zip(tensors, norms, strict=True):
            kernels.norm_and_rope([tensor], [norm], head, rope, card)
