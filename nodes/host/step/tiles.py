"""Takes several of H3's tiles through its decoder at once, so that a streamed weight is copied once for all.

The host's own loop asks for the tiles and blends them. They are only worked out ahead of it, and one that it
asks for unexpectedly is decoded alone.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ....runtime.modules import wrap_method

log = logging.getLogger("paged_quant")

# Five tiles of a clip, whose feed-forward is still one piece. It depends on no card, so neither do the bits.
MOST_TOKENS = 9216

_METHODS = "tiled_decode", "split_tiles", "_decode_pixels"
_SIZES = "vae_ratio", "vae_ratio_t", "tokens_chunk_size", "token_overlap"
_COLOURS = 3


def are_decoded_by(model: Any) -> bool:
    return all(hasattr(type(model), name) for name in _METHODS) and all(hasattr(model, n) for n in _SIZES)


def wrap(model: Any) -> None:
    if are_decoded_by(model):
        wrap_method(model, "tiled_decode", _tiled_decode)


def estimate(model: Any, latent: Tensor) -> int:
    """The activations of a decode: those of the largest batch, and the frames of one chunk of the clip."""
    items, _, length, height, width = latent.shape
    length = 1 if length == 1 else model.tokens_chunk_size + model.token_overlap
    chunk = torch.empty(items, 1, length, height, width, device="meta")
    tokens = sum(map(_tokens_of, _batches(_tiles_of(model, chunk))[0]))
    widest = max(layer.shape[0] for layer in model.paging.paged.paged_layers)
    # The widest result, and as much again for the next layer's input and the stream beside them.
    of_tokens = tokens * 2 * widest * latent.itemsize
    # The chunk, its copy that is blended with the last, and that in f32.
    values = _tokens_of(chunk) * model.vae_ratio_t * model.vae_ratio**2 * _COLOURS
    return int(of_tokens + values * (2 * latent.itemsize + 4))


def _tiled_decode(model: Any, method: Callable[..., Any], /, z: Tensor, *args: Any, **kwargs: Any) -> Any:
    with _decoding_ahead(model, _batches(_tiles_of(model, z))):
        return method(z, *args, **kwargs)


def _tiles_of(model: Any, z: Tensor) -> list[Tensor]:
    """Row by row, where the model itself says that it cuts."""
    scale = model.vae_ratio

    def spans(cells: int) -> Iterator[tuple[int, int]]:
        starts, sizes, *_ = model.split_tiles(cells * scale)
        return ((start // scale, size // scale) for start, size in zip(starts, sizes, strict=True))

    return [z.narrow(3, *y).narrow(4, *x) for y, x in itertools.product(*map(spans, z.shape[3:]))]


def _batches(tiles: Sequence[Tensor]) -> list[list[Tensor]]:
    """The fewest of about equal size, with the largest first."""
    batches = []
    for _, run in itertools.groupby(tiles, lambda tile: tile.shape):
        alike = list(run)
        count = math.ceil(len(alike) / max(MOST_TOKENS // _tokens_of(alike[0]), 1))
        borders = [math.ceil(len(alike) * place / count) for place in range(count + 1)]
        batches += [alike[start:stop] for start, stop in itertools.pairwise(borders)]
    return batches


def _tokens_of(latent: Tensor) -> int:
    return latent.numel() // latent.shape[1]


@contextlib.contextmanager
def _decoding_ahead(model: Any, batches: list[list[Tensor]]) -> Iterator[None]:
    """Another pack's method on the instance may count on getting one tile at a time, so it is left alone."""
    if "_decode_pixels" in vars(model):
        yield
        return
    vars(model)["_decode_pixels"] = _Ahead(model._decode_pixels, batches)
    try:
        yield
    finally:
        del vars(model)["_decode_pixels"]


class _Ahead:
    def __init__(self, decode: Callable[..., Tensor], batches: list[list[Tensor]]) -> None:
        self._decode, self._batches = decode, deque(batches)
        #: Tiles with their pixels.
        self._ready = deque[tuple[Tensor, Tensor]]()

    def __call__(self, z: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        expected = self._ready[0][0] if self._ready else self._batches[0][0] if self._batches else None
        if args or kwargs or expected is None or _place_of(z) != _place_of(expected):
            log.debug("PagedQuant did not expect this tile, and decodes it alone.")
            return self._decode(z, *args, **kwargs)
        if not self._ready:
            tiles = self._batches.popleft()
            self._ready += zip(tiles, self._decode(torch.cat(tiles)).split(len(z)), strict=True)
        return self._ready.popleft()[1]


def _place_of(tile: Tensor) -> tuple[Any, ...]:
    return tile.data_ptr(), tile.dtype, tile.shape, tile.stride()
