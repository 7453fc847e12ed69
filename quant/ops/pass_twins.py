"""The fused passes in plain torch, in f32 with one rounding: what a CPU runs, and the kernels' reference."""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.nn import functional

from ..fusion import Norm, Prologue, Residual, Rope

_ACTIVATIONS = {
    "gelu": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}
_FP16_LIMIT = torch.finfo(torch.float16).max


def values_of(prologue: Prologue) -> Tensor:
    x, norm, scale, shift, entries, activation, times, lead, saturate, logits = prologue
    values = x.float() if norm is None else _normalized(x.float(), norm)
    if scale is not None:
        values = values * (1 + _per_token(scale, entries))
    if shift is not None:
        values = values + _per_token(shift, entries)
    if activation is not None:
        values = _ACTIVATIONS[activation](values)  # type: ignore[operator]
    if times is not None:
        times = 2 * times.float().sigmoid() if logits else times
        values = (values.unflatten(2, (times.shape[2], -1)) * times.unsqueeze(3)).flatten(2)
    if saturate:
        values = values.nan_to_num().clamp(-_FP16_LIMIT, _FP16_LIMIT)
    return values if lead is None else torch.cat((lead.float(), values), dim=2)


def add_residual(values: Tensor, residual: Residual) -> Tensor:
    x, gate, entries = residual
    return x + (values if gate is None else values * _per_token(gate, entries))


def norm_and_rope(x: Tensor, norm: Norm, head: int, rope: Rope | None) -> Tensor:
    span = x.shape[2] if norm.weight is None else len(norm.weight)
    values = _normalized(x.float().unflatten(2, (-1, span)), norm).flatten(2)
    if rope is None:
        return values
    heads, table = values.unflatten(2, (-1, head)), rope.table.float()
    width, side = 2 * table.shape[3], -2 if rope.split else -1
    first, second = heads[..., :width].unflatten(3, (2, -1) if rope.split else (-1, 2)).unbind(side)
    turned = [table[..., row, 0] * first + table[..., row, 1] * second for row in range(2)]
    return torch.cat((torch.stack(turned, side).flatten(3), heads[..., width:]), dim=3).flatten(2)


def _normalized(values: Tensor, norm: Norm) -> Tensor:
    if norm.centered:
        values = values - values.mean(-1, keepdim=True)
    values = values * (values.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    if norm.weight is not None:
        values = values * (norm.weight.float() + norm.plus_one)
    return values if norm.bias is None else values + norm.bias


def _per_token(table: Tensor, entries: Tensor | None) -> Tensor:
    return (table if entries is None else table.index_select(1, entries)).float()
