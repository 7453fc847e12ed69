"""The passes around a matmul: our kernels on a GPU, and their twins on a CPU.

Where a kernel cannot serve, these raise `Unsupported`. On a GPU a twin would be slower than unfused code.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ..fusion import Form, Heads, Norm, Prepared, Prologue, Rope
from ..kernels import passes as kernels
from ..kernels.card import describe
from . import pass_twins
from .twins import quantize_rows


def prepare(prologue: Prologue, form: Form | None) -> Prepared:
    """The prologue's values as a matmul takes them: in `form`, or as floats."""
    return prepare_for(prologue, (form,))[form]


def prepare_for(prologue: Prologue, forms: Collection[Form | None]) -> dict[Form | None, Prepared]:
    """The same for sibling layers. The floats come from the same pass as the first codes."""
    x = prologue.x
    prepared: dict[Form | None, Prepared] = {}
    if None in forms and prologue.is_plain:
        prepared[None] = Prepared(x)
        if len(forms) == 1:
            return prepared
    wanted = [form for form in dict.fromkeys(forms) if form not in prepared]
    if not x.is_cuda:
        values = pass_twins.values_of(prologue) if wanted else x
        return prepared | {form: _twin(values, form, prologue.dtype) for form in wanted}

    shape, card, floats = (*x.shape[:2], prologue.columns), describe(x.device), None
    if None in wanted:
        floats = x.new_empty(shape, dtype=prologue.dtype)
        prepared[None] = Prepared(floats)
    for form in filter(None, wanted):
        scales = x.new_empty(shape[:2], dtype=torch.float32)
        prepared[form] = Prepared(x.new_empty(shape, dtype=form.codes), scales)
        kernels.prepare(prologue, floats, form, prepared[form], card)
        floats = None
    if floats is not None:
        kernels.prepare(prologue, floats, None, None, card)
    return prepared


def _twin(values: Tensor, form: Form | None, dtype: torch.dtype) -> Prepared:
    if form is None:
        return Prepared(values.to(dtype).contiguous())
    values = values * form.factors.values if form.factors else values
    codes, scales = quantize_rows(values.flatten(0, 1), form.codes, form.group)
    return Prepared(codes.view(values.shape), scales.view(values.shape[:2]))


def write(prologue: Prologue, out: Tensor) -> None:
    """The prologue's values into the contiguous `out`, which may be one of its operands."""
    if out.is_cuda:
        kernels.prepare(prologue, out, None, None, describe(out.device))
    else:
        out.copy_(pass_twins.values_of(prologue))


def norm_and_rope(
    tensors: Sequence[Tensor], norms: Sequence[Norm | None], head: int, rope: Rope | None
) -> None:
    """Changes q, k or both in place. With an axis for the heads, those may lie apart."""
    if not tensors[0].is_cuda:
        for tensor, norm in zip(tensors, norms, strict=True):
            tensor.copy_(pass_twins.norm_and_rope(tensor.flatten(2), norm, head, rope).view(tensor.shape))
        return
    card = describe(tensors[0].device)
    first, last = (norm and (norm.eps, norm.plus_one, len(norm.weight)) for norm in (norms[0], norms[-1]))
    q, k = tensors[0], tensors[-1]
    if (q.shape, q.stride(2), first) == (k.shape, k.stride(2), last):
        kernels.norm_and_rope(tensors, norms, head, rope, card)
    else:
        for tensor, norm in zip(tensors, norms, strict=True):
            kernels.norm_and_rope([tensor], [norm], head, rope, card)


def turn_into(heads: Heads, out: Tensor) -> None:
    """The same into `out`, whose heads may lie apart. It may be the heads' own values."""
    values, norm, rope = heads
    head = values.shape[3]
    if out.is_cuda:
        kernels.norm_and_rope([values], [norm], head, rope, describe(out.device), out)
    else:
        out.copy_(pass_twins.norm_and_rope(values.flatten(2), norm, head, rope).view(values.shape))
