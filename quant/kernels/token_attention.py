"""Launcher of one new token's attention over a cache."""

from __future__ import annotations

import math
import struct

import torch
from torch import Tensor

from .card import Card
from .compiler import Source
from .errors import Unsupported
from .launcher import current_stream, load
from .nest import address_of
from .readers import element_type

_THREADS = 256
_SPLITS = 16
_HEAD_SIZES = (32, 64, 128, 256, 512)
_PARAMS = struct.Struct(f"{'Q3q' * 5}5Q4if4x")


def source(head: int, group: int, dtype: torch.dtype) -> Source:
    return Source.of("attend_token", _PARAMS, HEAD=head, GROUP=group, IN=element_type(dtype), SPLITS=_SPLITS)


class TokenAttention:
    """For one layer. `attention/token.py` describes the arguments."""

    def __init__(self, heads: int, keys: Tensor, card: Card) -> None:
        items, key_heads, _, head = keys.shape
        if head not in _HEAD_SIZES:
            raise Unsupported(f"there is no kernel for heads of {head}")
        # Models with wide heads have one or two of keys, and would leave a few blocks with all the work.
        shared, most = heads // key_heads, 8 if head <= 128 else 512 // head
        group = max(size for size in range(1, most + 1) if shared % size == 0)
        self._groups = heads // group, shared // group
        self._launch, self._index = load(source(head, group, keys.dtype), card).launch, card.device.index
        self._finished = keys.new_zeros(items * heads // group, dtype=torch.int32)
        self._part_floats = items * heads * _SPLITS * (head + 2)

    def __call__(
        self,
        q: Tensor,
        new: tuple[Tensor, Tensor] | None,
        cache: tuple[Tensor, Tensor],
        lengths: Tensor,
        mask: Tensor | None,
        window: int,
        scale: float,
    ) -> Tensor:
        if not all(map(_is_aligned, cache)):
            raise Unsupported("the cache is not aligned")
        q, *fresh = (
            x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format) for x in (q, *(new or ()))
        )
        parts = q.new_empty(self._part_floats, dtype=torch.float32)
        out = q.new_empty((len(q), 1, q.shape[1] * q.shape[3]))
        params = _PARAMS.pack(
            *(field for x in (q, *cache, *fresh) for field in _heads(x)),
            *([] if new else [0] * 8),
            *map(address_of, (lengths, mask, parts, self._finished, out)),
            *self._groups,
            cache[0].shape[2],
            window,
            scale * math.log2(math.e),
        )
        self._launch(len(self._finished) * _SPLITS, _THREADS, 0, current_stream(self._index), params)
        return out


def _heads(x: Tensor) -> tuple[int, ...]:
    return x.data_ptr(), *(stride * x.itemsize for stride in x.stride()[:3])


def _is_aligned(x: Tensor) -> bool:
    return x.stride(3) == 1 and not any(field % 16 for field in _heads(x))
