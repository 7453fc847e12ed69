"""Chooses the kernel for a kind of head, and takes q, k and v through it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..fusion import Heads
from ..kernels import sparse_attention
from ..kernels.attention import MMA, AttentionKernels
from ..kernels.card import Card, describe
from ..kernels.errors import Unsupported
from ..ops import passes
from ..sparsity import Sparsity
from .codes import Codes, Problem
from .twin import TwinCodes

HEAD_SIZES = (64, 128)
NOT_SPARSE = "sparse attention takes no mask, and as many keys as queries"
_SAMPLED_TOKENS = 128

#: A tensor [items, tokens, heads, head], or its tokens in consecutive runs.
Parts = Tensor | Sequence[Heads]


@dataclass(frozen=True)
class Int8Attention:
    """Its methods raise `Unsupported` for what the kernel does not take.

    They change no input, except that `Heads` with a norm get it and their rope in place.
    """

    kernel: str
    head: int
    dtype: torch.dtype
    _make_codes: Callable[[Problem], Codes]

    def __call__(
        self,
        q: Parts,
        k: Parts,
        v: Tensor,
        scale: float | None = None,
        bias: Tensor | None = None,
        sparsity: Sparsity | None = None,
    ) -> Tensor:
        """[items, tokens, heads * head]. k and v may have fewer heads. `bias` is f32 [items or 1, keys]."""
        queries, keys = ([Heads(each)] if isinstance(each, Tensor) else each for each in (q, k))
        tokens = sum(map(_length, queries))
        if sum(map(_length, keys)) != v.shape[1]:
            raise Unsupported("k and v differ in length")
        codes = self.start(_sample(queries), _sample(keys), tokens, v.shape[1], scale, bias, sparsity)
        for add, parts in ((codes.add_queries, queries), (codes.add_keys, keys)):
            first = 0
            for part in filter(_length, parts):
                add(part, first)
                first += _length(part)
        codes.add_values(v)
        return codes.attend()

    def start(
        self,
        some_queries: Heads,
        some_keys: Heads,
        tokens: int,
        keys: int,
        scale: float | None = None,
        bias: Tensor | None = None,
        sparsity: Sparsity | None = None,
    ) -> Codes:
        """Empty codes, for a caller that makes q and k in pieces. It takes their `sampled_tokens` first."""
        q, k = some_queries.values, some_keys.values
        if not q.numel() or not k.numel() or len(q) != len(k) or q.shape[2] % k.shape[2]:
            raise Unsupported(f"queries {list(q.shape)} do not go with keys {list(k.shape)}")
        if {(each.shape[3], each.dtype) for each in (q, k)} != {(self.head, self.dtype)}:
            raise Unsupported(f"this attention is for heads of {self.head} in {self.dtype}")
        if bias is not None and (
            bias.shape not in ((1, keys), (len(q), keys)) or bias.dtype != torch.float32
        ):
            raise Unsupported(f"a key mask is f32 [1 or {len(q)}, {keys}]")
        if sparsity and (bias is not None or tokens != keys):
            raise Unsupported(NOT_SPARSE)
        to_logits = (self.head**-0.5 if scale is None else scale) * math.log2(math.e)
        return self._make_codes(
            Problem(_turned(some_queries), _turned(some_keys), tokens, keys, to_logits, bias, sparsity)
        )


def plan_attention(
    head: int,
    dtype: torch.dtype,
    device: torch.device | str | int,
    kernels: str = "auto",
    capability: tuple[int, int] | None = None,
) -> Int8Attention:
    """Raises `Unsupported`. With `capability`, the device computes as that card would."""
    return plan_for_card(head, dtype, describe(device, capability), kernels)


@functools.cache
def plan_for_card(head: int, dtype: torch.dtype, card: Card, kernels: str) -> Int8Attention:
    if head not in HEAD_SIZES:
        raise Unsupported(f"there is no int8 attention for heads of {head}")
    if card.device.type == "cpu" or kernels == "torch":
        return Int8Attention("int8 twin", head, dtype, functools.partial(TwinCodes, tile_keys=MMA.keys))
    if kernels == "kitchen":
        raise Unsupported("kernels is kitchen")
    loaded = AttentionKernels(head, dtype, card)
    return Int8Attention(
        f"int8 {loaded.name}", head, dtype, functools.partial(sparse_attention.start, loaded)
    )


def sampled_tokens(tokens: int) -> slice:
    """The step is odd, so that the sample does not keep to one column of a picture."""
    return slice(None, None, tokens // _SAMPLED_TOKENS | 1)


def _length(part: Heads) -> int:
    return part.values.shape[1]


def _sample(parts: Sequence[Heads]) -> Heads:
    """The same rows, with the same values, as if the parts had been turned and joined first."""
    step, samples, first = sampled_tokens(sum(map(_length, parts))).step, [], 0
    for values, norm, rope in parts:
        chosen = slice(-first % step, None, step)
        first += values.shape[1]
        if chosen.start < values.shape[1]:
            samples.append(_turned(Heads(values[:, chosen], norm, rope and rope.of_tokens(chosen))))
    if not samples:
        raise Unsupported("an input has no tokens")
    return Heads(samples[0] if len(samples) == 1 else torch.cat(samples, dim=1))


def _turned(part: Heads) -> Tensor:
    values, norm, rope = part
    if norm is None:
        if rope is not None:
            raise Unsupported("there is no fused kernel for a rope without a norm")
        return values
    values = values.clone(memory_format=torch.contiguous_format)
    passes.norm_and_rope([values.flatten(2)], [norm], values.shape[3], rope)
    return values
