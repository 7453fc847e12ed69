"""The host's modules and conventions, in the terms of the fused operations."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn

from ....quant.fusion import Norm, Rope
from ....quant.ops import Unsupported, passes


def on(x: Tensor, parameter: Tensor) -> Tensor:
    """One of the small weights that stay with the host, in the type and on the device of `x`."""
    if parameter.dtype is x.dtype and parameter.device == x.device:
        return parameter
    moved: Tensor = comfy.model_management.cast_to(parameter, dtype=x.dtype, device=x.device)
    return moved


def norm_of(module: Any, x: Tensor) -> Norm:
    if isinstance(module, Norm):
        return module
    centered = isinstance(module, nn.LayerNorm)
    require(centered or isinstance(module, nn.RMSNorm), "it has a kind of norm that is not fused")
    weight, bias = module.weight, module.bias if centered else None
    return Norm(
        torch.finfo(torch.float32).eps if module.eps is None else module.eps,
        None if weight is None else on(x, weight),
        None if bias is None else on(x, bias),
        centered,
    )


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


def entries_of(x: Tensor, table: Tensor, spans: Iterable[tuple[int, int | None, int | Tensor]]) -> Tensor:
    """Each token's row in `table`, from spans of tokens (start, stop, row) that cover x once."""
    entries, covered = torch.empty(x.shape[1], dtype=torch.int32, device=x.device), 0
    for start, stop, row in sorted(spans, key=lambda span: (span[0], span[1] != span[0])):
        require(start == covered, "its modulations overlap or leave a gap")
        covered = len(entries) if stop is None else stop
        if isinstance(row, Tensor):
            entries[start:stop].copy_(row)
        else:
            require(0 <= row < table.shape[1], "a modulation that it names is not there")
            entries[start:stop].fill_(row)
    require(covered == len(entries), "its modulations do not cover its tokens")
    return entries


def entries_in_runs(x: Tensor, run: int) -> Tensor | None:
    """For a table with a row for every `run` tokens, such as those of a frame."""
    tokens = x.shape[1]
    if run >= tokens:
        return None
    return torch.arange(tokens, dtype=torch.int32, device=x.device).div_(run, rounding_mode="trunc")


def with_references(
    modulations: Tensor, x: Tensor, spans: Sequence[tuple[int, int]] | None
) -> tuple[Any, Any]:
    """A table and its entries, from a row for each item.

    With `spans` of reference tokens, which are at timestep zero, a second batch of rows follows for them.
    """
    if spans is None:
        return modulations.view(len(modulations), 1, -1), None
    entries = torch.zeros(x.shape[1], dtype=torch.int32, device=x.device)
    for start, stop in spans:
        entries[start:stop].fill_(1)
    return modulations.view(2, len(modulations) // 2, -1).transpose(0, 1), entries


def turn(tensors: Sequence[Tensor], norms: Sequence[Any], head: int, rope: Rope | None) -> None:
    """The norm and the rope of q, k or both, in place."""
    passes.norm_and_rope(tensors, [norm_of(norm, tensors[0]) for norm in norms], head, rope)


def heads_first_rope(table: Tensor | None, tokens: slice = slice(None)) -> Rope | None:
    """From a table [items, 1, tokens, pairs, 2, 2]."""
    return None if table is None else Rope(table.transpose(1, 2)[:, tokens])
