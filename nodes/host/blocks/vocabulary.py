"""The host's modules and conventions, in the terms of the fused operations."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn

from ....quant.fusion import Norm, Rope
from ....quant.ops import Unsupported, passes
from ..attention.calls import is_exact
from ..attention.override import HOOK, OWNER, attention_of


def on(x: Tensor, parameter: Tensor) -> Tensor:
    """One of the small weights that stay with the host, in the type and on the device of `x`."""
    if parameter.dtype is x.dtype and parameter.device == x.device:
        return parameter
    moved: Tensor = comfy.model_management.cast_to(parameter, dtype=x.dtype, device=x.device)
    return moved


def norm_of(module: Any, x: Tensor) -> Norm:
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
    own = [norm if isinstance(norm, Norm) else norm_of(norm, tensors[0]) for norm in norms]
    passes.norm_and_rope(tensors, own, head, rope)


def heads_first_rope(table: Tensor | None, tokens: slice = slice(None)) -> Rope | None:
    """From a table [items, 1, tokens, pairs, 2, 2]."""
    return None if table is None else Rope(table.transpose(1, 2)[:, tokens])


def by_heads(tensors: Iterable[Tensor], heads: int, head: int) -> list[Tensor]:
    """q, k and v as [items, heads, tokens, head]. Those with fewer heads have each repeated."""
    result = []
    for tensor in tensors:
        split = tensor.unflatten(2, (-1, head))
        if split.shape[2] != heads:
            # Torch copies an element at a time, so the elements are made as wide as they can be.
            wide = split.view(torch.complex128).unsqueeze(3).expand(-1, -1, -1, heads // split.shape[2], -1)
            split = wide.contiguous().flatten(2, 3).view(tensor.dtype)
        result.append(split.transpose(1, 2))
    return result


def preference_of(owner: nn.Module) -> dict[str, Any]:
    """In newer hosts, a file can choose a block's attention."""
    preferred = owner._modules.get("comfy_attention")
    return {} if preferred is None else {"preferred_attention": preferred}


def attends_row_by_row(
    host: ModuleType, owner: nn.Module, qkv: list[Tensor], options: dict[str, Any]
) -> bool:
    """Whether queries may go in pieces. A sparse kernel needs their places; an 8-bit one redoes k and v."""
    if ours := attention_of(options):
        q, k = (each.transpose(1, 2).shape for each in qkv[:2])
        return ours.takes_pieces(owner, q, k, qkv[0].dtype)
    chosen = getattr(owner._modules.get("comfy_attention"), "function", bool(preference_of(owner)))
    return is_exact(host.optimized_attention) and not chosen and HOOK not in options


def attend(
    host: ModuleType,
    owner: nn.Module,
    qkv: list[Any],
    heads: int,
    options: dict[str, Any],
    name: str = "optimized_attention",
    **more: Any,
) -> Tensor:
    """The attention that the host's file for this model would call, so that every override of it applies.

    `qkv` is emptied, so that a kernel which quantizes them can free them before it makes its result.
    """
    container = getattr(host, "AttentionTensorContainer", None)
    if qkv[0].ndim == 4:
        more["skip_reshape"] = True
    more |= preference_of(owner) | ({OWNER: owner} if attention_of(options) else {})
    arguments = [container(tensor) for tensor in qkv] if container else qkv[:]
    qkv.clear()
    result: Tensor = operator.attrgetter(name)(host)(*arguments, heads, transformer_options=options, **more)
    return result if result.stride(2) == 1 else result.contiguous()
