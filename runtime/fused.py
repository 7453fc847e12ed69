"""The vocabulary that fused blocks are written in. It knows layers, but no model.

A block writes to its inputs last or never, so one that has to give up midway leaves them as they came.
`quant/fusion.py` describes the arguments.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..quant.fusion import Activation, Form, Norm, Prologue, Residual
from ..quant.ops import passes
from .shared_input import Input

# A piece's values take at most this much. It depends on no card, so neither do the bits, and a picture of a
# megapixel is one piece in every model.
PIECE_BYTES = 320 << 20
# Pieces end where the matmuls' tiles do.
_PIECE_ROWS = 256


class OpenLayer(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def takes_floats(self, dtype: torch.dtype) -> bool: ...

    def multiply(self, x: Input, out: Tensor | None, residual: Residual | None) -> Tensor: ...

    def form(self, x: Input) -> Form | None: ...

    def expect_repeats(self) -> None: ...


def linears(
    layers: Sequence[OpenLayer], source: Prologue, outs: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """Sibling layers of one input, which is prepared once for each form that they take it in."""
    x = Input(source, any(layer.takes_floats(source.x.dtype) for layer in layers[1:]), layers)
    places = [None] * len(layers) if outs is None else outs
    return [layer.multiply(x, out, None) for layer, out in zip(layers, places, strict=True)]


def linear(
    layer: OpenLayer,
    source: Prologue,
    residual: Residual | None = None,
    out: Tensor | None = None,
    post_norm: Norm | None = None,
) -> Tensor:
    """`x + gate * post_norm(layer(source))`. If the source saturates, so does the input of `post_norm`."""
    if post_norm is None or residual is None:
        return layer.multiply(Input(source), out, residual)
    y = layer.multiply(Input(source), None, None).contiguous()
    if source.saturate:
        y.nan_to_num_()
    out = y if out is None else out
    passes.add_residual(Prologue(y, post_norm), residual, out)
    return out


def linear_of_pieces(layer: OpenLayer, pieces: Iterable[tuple[slice, Tensor]], residual: Residual) -> Tensor:
    """`linear` for a batch of one whose input comes in runs of tokens, of which only the codes are kept."""
    (x, gate, entries), prepared = residual, []
    for rows, values in pieces:
        piece = Input(Prologue(values))
        piece.keep_only(layer.form(piece))
        prepared.append((rows, piece))
        del values  # or the next piece would be made beside it
    if len(prepared) > 1:
        layer.expect_repeats()
    out = x.new_empty(x.shape)
    for rows, piece in prepared:
        own = Residual(x[:, rows], gate, None if entries is None else entries[rows])
        layer.multiply(piece, out[:, rows], own)
    return out


def feed_forward(
    ups: Sequence[OpenLayer],
    activation: Activation,
    down: OpenLayer,
    source: Prologue,
    gate: Tensor | None,
    post_norm: Norm | None = None,
    saturate: bool = False,
    out: Tensor | None = None,
) -> None:
    """Adds `gate * down(activation(up(source)))` to the source's x, in pieces: in place, or into `out`.

    The activation is gated where there are two `ups`, or one that is twice as wide as `down` takes.
    """

    def add(piece: Prologue, own_gate: Tensor | None, own_out: Tensor) -> None:
        hidden = linears(ups, piece)
        if hidden[0].shape[2] != down.shape[1]:
            hidden = list(hidden[0].chunk(2, dim=2))
        times = hidden[1] if len(hidden) > 1 else None
        activated = Prologue(hidden[0], activation=activation, times=times, saturate=saturate)
        linear(down, activated, Residual(piece.x, own_gate, piece.entries), own_out, post_norm)

    x, entries = source.x, source.entries
    out, (items, tokens, _) = x if out is None else out, x.shape
    row_bytes = sum(layer.shape[0] for layer in ups) * x.itemsize
    if items * tokens <= _most_rows(row_bytes):
        add(source, gate, out)
        return
    down.expect_repeats()
    items_at_once = max(_most_rows(row_bytes) // tokens, 1)
    for first in range(0, items, items_at_once):
        chosen = slice(first, first + items_at_once)
        scale, shift, own_gate = (
            table if table is None or len(table) == 1 else table[chosen]
            for table in (source.scale, source.shift, gate)
        )
        for rows in runs_of_tokens(tokens, row_bytes):
            own_entries = None if entries is None else entries[rows]
            piece = source._replace(x=x[chosen, rows], scale=scale, shift=shift, entries=own_entries)
            add(piece, own_gate, out[chosen, rows])


def runs_of_tokens(tokens: int, row_bytes: int) -> list[slice]:
    """The fewest pieces of about equal size, for work that needs `row_bytes` for each token."""
    count = -(-tokens // _most_rows(row_bytes))
    step = -(-tokens // (count * _PIECE_ROWS)) * _PIECE_ROWS
    return [slice(start, start + step) for start in range(0, tokens, step)]


def _most_rows(row_bytes: int) -> int:
    return max(PIECE_BYTES // row_bytes // _PIECE_ROWS, 1) * _PIECE_ROWS
