"""The fused passes in plain torch, in f32 with one rounding: what a CPU runs, and the kernels' reference."""

from __future__ import annotations

import torch
from torch import Tensor

from ..formula import evaluate
from ..fusion import Norm, Operand, Prologue, Rope


def values_of(prologue: Prologue) -> Tensor:
    x, formula, others, numbers, lead, _ = prologue
    operands = [x.float(), *(_for_each_value(operand, x.shape[2]) for operand in others)]
    values = evaluate(formula, operands, numbers).expand(x.shape)
    return values if lead is None else torch.cat((lead.float(), values), dim=2)


def norm_and_rope(x: Tensor, norm: Norm | None, head: int, rope: Rope | None) -> Tensor:
    values = x.float()
    if norm is not None:
        spans = values.unflatten(2, (-1, len(norm.weight)))
        spans = spans * (spans.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
        values = (spans * (norm.weight.float() + norm.plus_one)).flatten(2)
    if rope is None:
        return values
    heads, table = values.unflatten(2, (-1, head)), rope.table.float()
    width, side = 2 * table.shape[3], -2 if rope.split else -1
    first, second = heads[..., :width].unflatten(3, (2, -1) if rope.split else (-1, 2)).unbind(side)
    turned = [table[..., row, 0] * first + table[..., row, 1] * second for row in range(2)]
    return torch.cat((torch.stack(turned, side).flatten(3), heads[..., width:]), dim=3).flatten(2)


def _for_each_value(operand: Operand, columns: int) -> Tensor:
    values, entries = operand
    values = (values if entries is None else values.index_select(1, entries)).float()
    return (
        values if values.shape[2] == columns else values.repeat_interleave(columns // values.shape[2], dim=2)
    )
