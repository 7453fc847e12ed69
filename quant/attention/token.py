"""Exact attention for one new token of a language model. No shape depends on the length of the text."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels.card import describe
from ..kernels.token_attention import TokenAttention


class CachedAttention:
    """One layer's cache, each half [items, heads of keys, capacity, head] with any strides."""

    def __init__(
        self, keys: Tensor, values: Tensor, lengths: Tensor, mask: Tensor | None, window: int | None
    ) -> None:
        """`lengths` is int32 [items] and counts the new token. Beyond the capacity, the cache is a ring.

        `mask` is a contiguous bool [items, capacity]. Only the last `window` tokens are seen.
        """
        self._cache, self._lengths, self._mask = (keys, values), lengths, mask
        self._window = window or keys.shape[2]
        self._kernel: TokenAttention | None = None

    def __call__(self, q: Tensor, new: tuple[Tensor, Tensor] | None, scale: float | None = None) -> Tensor:
        """From q [items, heads, 1, head] to [items, 1, heads * head]. On a GPU it may raise `Unsupported`.

        The `new` key and value are appended. They must be in a ring already.
        """
        keys = self._cache[0]
        wanted = (*keys.shape[:2], 1, keys.shape[3])
        fits = q.shape[::3] == wanted[::3] and q.shape[2] == 1 and not q.shape[1] % wanted[1]
        if (
            not fits
            or q.dtype is not keys.dtype
            or any(x.shape != wanted or x.dtype is not q.dtype for x in new or ())
        ):
            raise ValueError(
                f"A {keys.dtype} cache {list(keys.shape)} does not suit {q.dtype} {list(q.shape)}."
            )
        arguments = self._cache, self._lengths, self._mask, self._window
        scale = q.shape[3] ** -0.5 if scale is None else scale
        if not q.is_cuda:
            return twin(q, new, *arguments, scale)
        self._kernel = self._kernel or TokenAttention(q.shape[1], keys, describe(q.device))
        return self._kernel(q, new, *arguments, scale)


def twin(
    q: Tensor,
    new: tuple[Tensor, Tensor] | None,
    cache: tuple[Tensor, Tensor],
    lengths: Tensor,
    mask: Tensor | None,
    window: int,
    scale: float,
) -> Tensor:
    results = []
    for item, stop in enumerate(lengths.clamp(max=cache[0].shape[2]).tolist()):
        for half, fresh in zip(cache, new or (), strict=False):
            half[item, :, stop - 1] = fresh[item, :, 0]
        seen = slice(max(stop - window, 0), stop)
        keys, values = (half[item, :, seen].float() for half in cache)
        logits = q[item].reshape(len(keys), -1, q.shape[3]).float() @ keys.mT * scale
        if mask is not None:
            logits = logits.masked_fill(~mask[item, seen], -torch.inf)
        results.append((logits.softmax(2) @ values).view(1, -1))
    return torch.stack(results).to(q.dtype)
