"""Serves a language model's attention from the host's own caches, with their length kept on the device.

The host slices a cache by a Python number, which a graph would freeze. So its attention is given no cache,
and a function of ours that has one. The host's caches stay as the host would have left them.
"""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ....quant.attention.token import CachedAttention
from ....quant.ops import Unsupported
from .shadows import shadowed


def mixers_of(model: Any) -> list[Any]:
    """Each block's attention, or the recurrent layer in its place."""
    mixers = [block._modules.get("self_attn") or block._modules.get("linear_attn") for block in model.layers]
    if None in mixers:
        raise Unsupported("it has a kind of block that is not known")
    return mixers


def recurrent_state(model: Any, past: Sequence[Any]) -> list[Tensor]:
    """What a token changes for good. A key or a value is merely written again."""
    pairs = zip(model.layers, past, strict=True)
    caches = [cache for block, cache in pairs if "self_attn" not in block._modules]
    if not all(isinstance(cache, tuple) for cache in caches):
        raise Unsupported("it has a kind of recurrent state that is not known")
    return [tensor for cache in caches for tensor in cache[:2]]


def _is_fixed(cache: Any) -> bool:
    return hasattr(cache, "advance")


class Caches:
    def __init__(self, model: Any, past: Sequence[Any], mask: Tensor | None) -> None:
        """`past` is what the host has just given back for a token, and `mask` what it was given."""
        self._model, self._mixers, self._past = model, mixers_of(model), list(past)
        #: Gemma 4 writes to its caches at a position on the device, and shares them between blocks.
        self._writes_itself = hasattr(self._mixers[0], "_decode_attention")
        pairs = zip(model.layers, past, strict=True)
        self._attends = ["self_attn" in block._modules and cache != () for block, cache in pairs]
        first = past[self._attends.index(True)]
        keys = self._halves(first, self._mixers[self._attends.index(True)])[0]
        self.length: int = model.get_past_len(past)
        self._capacity = keys.shape[2]
        self._counters = list(
            {
                id(each): each
                for each in (getattr(cache, "seqlen", None) for cache in past)
                if each is not None
            }.values()
        )
        # A cache with tokens first has dropped each item's padding, so each has its own length.
        is_packed = _is_fixed(first) and keys is not first.key
        self._lengths = (
            first.seqlen.clone() if is_packed else keys.new_full((len(keys),), self.length, dtype=torch.int32)
        )
        self._mask = None
        if mask is not None and not is_packed:
            if self._writes_itself:
                raise Unsupported("it is given a mask")
            self._mask = keys.new_zeros((len(keys), self._capacity), dtype=torch.bool)
            self._mask[:, : self.length] = mask
        self._attentions: dict[int, CachedAttention] = {}

    def follow(self, past: Sequence[Any]) -> bool:
        """Whether these are the same caches, as the last token left them, with room for another."""
        return (
            len(past) == len(self._past)
            and all(map(lambda given, own: given is own, past, self._past))
            and self._model.get_past_len(past) == self.length
            and (self._writes_itself or self.length < self._capacity)
        )

    def advance(self, mask: Tensor | None) -> list[Any]:
        """Before a token's step. Gives what the host would give back after it."""
        self.length += 1
        torch._foreach_add_([self._lengths, *self._counters], 1)
        if self._mask is not None:
            self._mask[:, : self.length] = True if mask is None else mask
        for place, cache in enumerate(self._past):
            if _is_fixed(cache):
                cache.advance(1)
            elif cache:
                self._past[place] = *cache[:2], cache[2] + 1
        return list(self._past)

    @contextlib.contextmanager
    def serving(self) -> Iterator[list[Any] | None]:
        """Around a token's step. Gives the caches to call the host with."""
        with contextlib.ExitStack() as stack:
            for place, mixer in enumerate(self._mixers):
                if self._writes_itself:
                    stack.enter_context(shadowed(mixer, _decode_attention=self._attend_to_written))
                else:
                    forward = functools.partial(self._mix, place, mixer.forward)
                    stack.enter_context(shadowed(mixer, forward=forward))
            yield self._stand_ins() if self._writes_itself else None

    def _mix(self, place: int, forward: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        if not self._attends[place]:
            return forward(*args, **keywords | {"past_key_value": self._past[place]})
        if place not in self._attentions:
            halves = self._halves(self._past[place], self._mixers[place])
            window = keywords.get("sliding_window")
            self._attentions[place] = CachedAttention(*halves, self._lengths, self._mask, window)

        def attend(
            q: Tensor, k: Tensor, v: Tensor, _heads: int, scale: float | None = None, **_: Any
        ) -> Tensor:
            return self._attentions[place](q, (k, v), scale)

        return forward(*args, **keywords | {"optimized_attention": attend})

    def _stand_ins(self) -> list[Any]:
        position = functools.cache(lambda capacity: ((self._lengths - 1) % capacity).long())
        stand_ins = list(map(copy.copy, self._past))
        for cache in filter(_is_fixed, stand_ins):
            cache.position = position(cache.key.shape[2])
            cache.prepare = cache.advance = lambda _: None
        return stand_ins

    def _attend_to_written(self, q: Tensor, cache: Any, _bias: None) -> Tensor:
        if id(cache.key) not in self._attentions:
            self._attentions[id(cache.key)] = CachedAttention(
                cache.key, cache.value, self._lengths, None, None
            )
        return self._attentions[id(cache.key)](q, None, 1.0)

    def _halves(self, cache: Any, mixer: Any) -> tuple[Tensor, Tensor]:
        """The keys and the values, with heads before tokens."""
        keys, values = (cache.key, cache.value) if _is_fixed(cache) else cache[:2]
        if _is_fixed(cache) and not self._writes_itself and keys.shape[2] == mixer.num_kv_heads:
            return keys.transpose(1, 2), values.transpose(1, 2)
        return keys, values
