"""A fused block's attention: straight into our int8 kernel where that has passed, or through the host."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....quant.attention import Heads
from ....quant.fusion import Rope
from ....runtime.attention_check import Operands
from ..attention.calls import is_exact
from ..attention.file_choice import CHOICE
from ..attention.override import HOOK, OWNER, REPEATS, attention_of
from .vocabulary import norm_of, turn


class Stream(NamedTuple):
    """A run of the tokens, with the norms for its q and k, and its rope."""

    norms: Sequence[Any]
    rope: Rope | None
    tokens: slice = slice(None)


def self_attention(
    host: ModuleType,
    owner: nn.Module,
    qkv: list[Tensor],
    head: int,
    streams: Sequence[Stream],
    options: dict[str, Any],
    name: str = "optimized_attention",
    heads_first: bool = True,
    **more: Any,
) -> Tensor:
    """From q, k and v [items, tokens, width] as their layers gave them. `qkv` is emptied.

    The streams are in the order of their tokens. `heads_first` is how the host's own block hands them over.
    """
    ours, heads, repeats = attention_of(options), qkv[0].shape[2] // head, qkv[0].shape[2] // qkv[1].shape[2]
    if ours:
        operands = Operands(*(x.unflatten(2, (-1, head)) for x in qkv))
        q, k = (
            [Heads(x[:, own], norm_of(norms[side], x), rope) for norms, rope, own in streams]
            for side, x in enumerate(operands[:2])
        )
        result = ours.attend_directly(owner, operands, q, k, options, **more)
        del operands, q, k
        if result is not None:
            qkv.clear()
            return result

    for norms, rope, own in streams:
        turn([x[:, own] for x in qkv[:2]], norms, head, rope)
    if heads_first:
        qkv[:] = by_heads(qkv, heads, head)
    return attend(host, owner, qkv, heads, options, name, **more, **{REPEATS: repeats} if ours else {})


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
    preferred = owner._modules.get(CHOICE)
    return {} if preferred is None else {"preferred_attention": preferred}


def attends_row_by_row(
    host: ModuleType, owner: nn.Module, qkv: list[Tensor], options: dict[str, Any]
) -> bool:
    """Whether queries may go in pieces. A sparse kernel needs their places; an 8-bit one redoes k and v."""
    if ours := attention_of(options):
        q, k = (each.transpose(1, 2).shape for each in qkv[:2])
        return ours.takes_pieces(owner, q, k, qkv[0].dtype, options)
    chosen = getattr(owner._modules.get(CHOICE), "function", bool(preference_of(owner)))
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
