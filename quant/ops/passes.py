"""The passes around a matmul: our kernels on a GPU, and their twins on a CPU.

Where a kernel cannot serve, these raise `Unsupported`. On a GPU a twin would be slower than unfused code.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..fusion import Form, Norm, Prepared, Prologue, Residual, Rope
from ..kernels import passes as kernels
from ..kernels.card import Card, describe
from . import pass_twins
from .twins import quantize_rows


def prepare(prologue: Prologue, form: Form | None, card: Card | None = None) -> Prepared:
    """The prologue's values as a matmul takes them: in `form`, or as floats of x's type."""
    x, lead = prologue.x, prologue.lead
    if form is None and prologue.is_plain:
        return Prepared(x)
    if not x.is_cuda:
        values = pass_twins.values_of(prologue)
        if form is None:
            return Prepared(values.to(x.dtype))
        codes, row_scales = quantize_rows(values.flatten(0, 1), *form)
        return Prepared(codes.view(values.shape), row_scales.view(values.shape[:2]))
    items, tokens, columns = x.shape
    columns += 0 if lead is None else lead.shape[2]
    out = x.new_empty((items, tokens, columns), dtype=form.codes if form else x.dtype)
    scales = x.new_empty((items, tokens), dtype=torch.float32) if form else None
    kernels.prepare(prologue, form, None, out, scales, card or describe(x.device))
    return Prepared(out, scales)


def add_residual(prologue: Prologue, residual: Residual, out: Tensor, card: Card | None = None) -> None:
    """Adds the prologue's values to the residual, into the contiguous `out`, which may be either's x."""
    if out.is_cuda:
        kernels.prepare(prologue, None, residual, out, None, card or describe(out.device))
    else:
        out.copy_(pass_twins.add_residual(pass_twins.values_of(prologue), residual))


def norm_and_rope(
    tensors: Sequence[Tensor], norms: Sequence[Norm], head: int, rope: Rope | None, card: Card | None = None
) -> None:
    """Changes q, k or both in place. A norm spans as many columns as its weight has."""
    if not tensors[0].is_cuda:
        for tensor, norm in zip(tensors, norms, strict=True):
            tensor.copy_(pass_twins.norm_and_rope(tensor, norm, head, rope))
        return
    card = card or describe(tensors[0].device)
    first, last = norms[0], norms[-1]
    if tensors[0].shape == tensors[-1].shape and (first.eps, first.plus_one) == (last.eps, last.plus_one):
        kernels.norm_and_rope(tensors, norms, head, rope, card)
    else:
        for tensor, norm in zip(tensors, norms, strict=True):
            kernels.norm_and_rope([tensor], [norm], head, rope, card)
