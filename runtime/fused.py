"""The vocabulary that fused blocks are written in. It knows layers, but no model.

Nothing here writes to a tensor that it was not given as `out`, so a block that has to give up midway leaves
its inputs as they came. `quant/fusion.py` describes the arguments.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..quant.fusion import Activation, Form, Norm, Prepared, Prologue, Residual
from ..quant.ops import passes

# A feed-forward's hidden values take at most this much at a time. It depends on no card, so neither do the
# bits, and a picture of a megapixel is one piece in every model.
PIECE_BYTES = 320 << 20
# Pieces end where the matmuls' tiles do.
_PIECE_ROWS = 256


class OpenLayer(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def form(self, dtype: torch.dtype) -> Form | None: ...

    def multiply(
        self, x: Prepared, dtype: torch.dtype, out: Tensor | None, residual: Residual | None
    ) -> Tensor: ...

    def expect_repeats(self) -> None: ...


def linears(
    layers: Sequence[OpenLayer], source: Prologue, outs: Sequence[Tensor] | None = None
) -> list[Tensor]:
    """Sibling layers of one input, which is prepared once for each form that they take it in."""
    dtype = source.x.dtype
    forms = [layer.form(dtype) for layer in layers]
    prepared = passes.prepare_for(source, forms)
    places = [None] * len(layers) if outs is None else outs
    return [
        layer.multiply(prepared[form], dtype, out, None)
        for layer, form, out in zip(layers, forms, places, strict=True)
    ]


def linear(
    layer: OpenLayer,
    source: Prologue,
    residual: Residual | None = None,
    out: Tensor | None = None,
    post_norm: Norm | None = None,
) -> Tensor:
    """`x + gate * post_norm(layer(source))`. If the source saturates, so does the input of `post_norm`."""
    dtype = source.x.dtype
    x = passes.prepare(source, layer.form(dtype))
    if post_norm is None or residual is None:
        return layer.multiply(x, dtype, out, residual)
    y = layer.multiply(x, dtype, None, None).contiguous()
    if source.saturate:
        y.nan_to_num_()
    out = y if out is None else out
    passes.add_residual(Prologue(y, post_norm), residual, out)
    return out


def feed_forward(
    ups: Sequence[OpenLayer],
    activation: Activation,
    down: OpenLayer,
    source: Prologue,
    gate: Tensor | None,
    post_norm: Norm | None = None,
    saturate: bool = False,
) -> None:
    """Adds `gate * down(activation(up(source)))` to the source's contiguous x, in place and in pieces.

    The activation is gated where there are two `ups`, or one that is twice as wide as `down` takes.
    """
    x, entries = source.x, source.entries
    row_bytes = sum(layer.shape[0] for layer in ups) * x.itemsize
    for piece, own_gate in _pieces(source, gate, row_bytes):
        if piece is not source:
            down.expect_repeats()
            entries = piece.entries
        hidden = linears(ups, piece)
        if hidden[0].shape[2] != down.shape[1]:
            hidden = list(hidden[0].chunk(2, dim=2))
        times = hidden[1] if len(hidden) > 1 else None
        activated = Prologue(hidden[0], activation=activation, times=times, saturate=saturate)
        linear(down, activated, Residual(piece.x, own_gate, entries), piece.x, post_norm)
        del hidden, times, activated  # or the next piece's would be made beside them


def _pieces(
    source: Prologue, gate: Tensor | None, row_bytes: int
) -> Iterator[tuple[Prologue, Tensor | None]]:
    items, tokens, _ = source.x.shape
    most_rows = max(PIECE_BYTES // row_bytes // _PIECE_ROWS, 1) * _PIECE_ROWS
    if items * tokens <= most_rows:
        yield source, gate
        return
    count = -(-tokens // most_rows)
    step = -(-tokens // (count * _PIECE_ROWS)) * _PIECE_ROWS
    items_at_once = max(most_rows // tokens, 1)
    for first in range(0, items, items_at_once):
        chosen = slice(first, first + items_at_once)
        scale, shift, own_gate = (
            table if table is None or len(table) == 1 else table[chosen]
            for table in (source.scale, source.shift, gate)
        )
        for start in range(0, tokens, step):
            rows = slice(start, start + step)
            entries = None if source.entries is None else source.entries[rows]
            yield (
                source._replace(x=source.x[chosen, rows], scale=scale, shift=shift, entries=entries),
                own_gate,
            )
