"""MiniMax H3: text, audio and video in one sequence, with no batch."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ....quant.fusion import Prologue, Residual, Rope
from ....runtime.fused import feed_forward, linear, linear_of_pieces, runs_of_tokens
from .family import Family, Samples
from .vocabulary import attend, attends_row_by_row, by_heads, entries_of, norm_of, turn

_HOST = "comfy.ldm.minimax.model"
# Two halves and their codes take as much as the whole.
_FEWEST_PIECES = 3


def block_forward(
    block: Any,
    x: Tensor,
    t_emb: Tensor,
    mod_segments: list[tuple[int, int, int | Tensor]],
    rope_freqs: Tensor | None,
    transformer_options: dict[str, Any],
) -> Tensor:
    x, attention, mlp = x.contiguous().unsqueeze(0), block.attn, block.mlp
    shift1, scale1, gate1, shift2, scale2, gate2 = (
        table.to(x.dtype)[None] for table in block.adaln_proj(t_emb)
    )
    entries, heads, head = entries_of(x, scale1, mod_segments), attention.heads, attention.head_dim

    source = Prologue(x, norm_of(block.norm1, x), scale1, shift1, entries)
    qkv = list(linear(attention.qkv_proj.layer, source).chunk(3, dim=2))
    rope = None if rope_freqs is None else Rope(rope_freqs, split=True)
    turn(qkv[:2], (attention.q_norm, attention.k_norm), head, rope)
    qkv = by_heads(qkv, heads, head)
    attended = _attend(attention, qkv, transformer_options)
    middle = linear_of_pieces(attention.out_proj.layer, attended, Residual(x, gate1, entries))

    # The result goes into x, as in the host. A new tensor would come to lie in the gap that q, k and v left,
    # and the next block's would need as much memory again.
    source = Prologue(middle, norm_of(block.norm2, x), scale2, shift2, entries)
    feed_forward([mlp.fc1.layer], "silu", mlp.fc2.layer, source, gate2, out=x)
    return x[0]


def _attend(attention: Any, qkv: list[Tensor], options: dict[str, Any]) -> Iterator[tuple[slice, Tensor]]:
    """A long clip's peak is here, so its queries go in pieces. `qkv` is emptied."""
    host, (_, heads, tokens, head) = sys.modules[_HOST], qkv[0].shape
    # Twice a row's result, so that the pieces are small beside the codes that they become.
    runs = runs_of_tokens(tokens, 2 * heads * head * qkv[0].itemsize)
    if len(runs) < _FEWEST_PIECES or not attends_row_by_row(host, attention, options):
        yield slice(None), attend(host, attention, qkv, heads, options, mask=None)
        return
    for rows in runs:
        yield rows, attend(host, attention, [qkv[0][:, :, rows], *qkv[1:]], heads, options, mask=None)
    qkv.clear()


def _samples(block: Any, draw: Samples) -> Iterator[dict[str, Any]]:
    for rope in (draw.rope(1, 7, 1, block.attn.head_dim * 3 // 8), None):
        yield {
            "x": draw.tokens(7, block.attn.qkv_proj.in_features),
            "t_emb": draw.normal(2, block.adaln_proj.linear.in_features),
            "mod_segments": [(0, 2, 1), (2, 4, 5), (4, 7, draw.indices(6, 3))],
            "rope_freqs": rope,
        }


FAMILIES = (Family(f"{_HOST}.DiTBlock", block_forward, _samples, ("mlp", "attn.out_proj")),)
