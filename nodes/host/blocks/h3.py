"""MiniMax H3: text, audio and video in one sequence, with no batch."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....quant.attention import Codes, Heads, Int8Attention, sampled_tokens
from ....quant.fusion import Norm, Prologue, Residual, Rope
from ....runtime.attention_check import ExactInPieces
from ....runtime.fused import feed_forward, linear, linear_of_pieces, runs_of_tokens
from ..attention.override import attention_of
from .attending import Stream, attend, attends_row_by_row, by_heads, self_attention
from .family import Family, Samples
from .vocabulary import entries_of, norm_of, require, turn

_HOST = "comfy.ldm.minimax.model"
# Two halves and their codes take as much as the whole.
_FEWEST_PIECES = 3
#: Tokens from a start to a stop, with their row in the modulations, or with a row for each.
Span = tuple[int, int, int | Tensor]


def block_forward(
    block: Any,
    x: Tensor,
    t_emb: Tensor,
    mod_segments: list[Span],
    rope_freqs: Tensor | None,
    transformer_options: dict[str, Any],
) -> Tensor:
    x, attention, mlp = x.contiguous().unsqueeze(0), block.attn, block.mlp
    shift1, scale1, gate1, shift2, scale2, gate2 = (
        table.to(x.dtype)[None] for table in block.adaln_proj(t_emb)
    )
    entries = entries_of(x, scale1, mod_segments)

    source = Prologue(x, norm_of(block.norm1, x), scale1, shift1, entries)
    rope = None if rope_freqs is None else Rope(rope_freqs, split=True)
    attended = _attend(attention, source, rope, transformer_options)
    middle = linear_of_pieces(attention.out_proj.layer, attended, Residual(x, gate1, entries))

    # The result goes into x, as in the host. A new tensor would come to lie in the gap that q, k and v left,
    # and the next block's would need as much memory again.
    source = Prologue(middle, norm_of(block.norm2, x), scale2, shift2, entries)
    feed_forward([mlp.fc1.layer], "silu", mlp.fc2.layer, source, gate2, out=x)
    return x[0]


def _attend(
    attention: Any, source: Prologue, rope: Rope | None, options: dict[str, Any]
) -> Iterator[tuple[slice, Tensor]]:
    """A long clip's peak is here. So its int8 codes are made in pieces, or its exact queries go in pieces."""
    host, heads, head, x = sys.modules[_HOST], attention.heads, attention.head_dim, source.x
    norms, shape = (attention.q_norm, attention.k_norm), (*x.shape[:2], heads, head)
    # Twice a row's result, so that the pieces are small beside the codes that they become.
    runs, ours = runs_of_tokens(shape[1], 2 * heads * head * x.itemsize), attention_of(options)
    is_long = len(runs) >= _FEWEST_PIECES

    if is_long and ours:
        pieces = _Pieces(attention, source, rope, norm_of(norms[0], x), norm_of(norms[1], x))
        result = ours.attend_in_pieces(attention, shape, x.dtype, options, pieces)
        if result is not None:
            yield slice(None), result
            return

    qkv = list(linear(attention.qkv_proj.layer, source).chunk(3, dim=2))
    if not is_long or not attends_row_by_row(host, attention, by_heads(qkv, heads, head), options):
        yield (
            slice(None),
            self_attention(host, attention, qkv, head, [Stream(norms, rope)], options, mask=None),
        )
        return
    turn(qkv[:2], norms, head, rope)
    qkv = by_heads(qkv, heads, head)
    for rows in runs:
        yield rows, attend(host, attention, [qkv[0][:, :, rows], *qkv[1:]], heads, options, mask=None)
    qkv.clear()


class _Pieces(NamedTuple):
    """Int8 attention in which only v is ever whole in floats, until its ranges are known."""

    attention: Any
    source: Prologue
    rope: Rope | None
    q_norm: Norm
    k_norm: Norm

    def in_int8(self, plan: Int8Attention, rows: Tensor) -> tuple[Tensor, Tensor]:
        exact = self._begin_exact(rows)
        return self._codes(plan, exact).attend(), exact.rows

    def exact(self, rows: Tensor) -> Tensor:
        exact = self._begin_exact(rows)
        for run in self._runs():
            k, v = self._project(run)[1:]
            exact.add(_turned(k), v[0])
            del k, v  # or the next piece would be made beside them
        return exact.rows

    def _begin_exact(self, rows: Tensor) -> ExactInPieces:
        return ExactInPieces(_turned(self._project(rows.to(self.source.x.device))[0]))

    def _codes(self, plan: Int8Attention, exact: ExactInPieces) -> Codes:
        x = self.source.x
        tokens = x.shape[1]
        codes = plan.start(*self._project(sampled_tokens(tokens))[:2], tokens, tokens)
        values = x.new_empty((1, tokens, self.attention.heads, self.attention.head_dim))
        for run in self._runs():
            q, k, values[:, run] = self._project(run)
            codes.add_queries(q, run.start)
            codes.add_keys(k, run.start)
            exact.add(k.values[0], values[0, run])
            del q, k  # or the next piece would be made beside them
        codes.add_values(values)
        return codes

    def _runs(self) -> list[slice]:
        x = self.source.x
        return runs_of_tokens(x.shape[1], self.attention.qkv_proj.layer.shape[0] * x.itemsize)

    def _project(self, rows: slice | Tensor) -> tuple[Heads, Heads, Tensor]:
        attention, source, rope, q_norm, k_norm = self
        x, entries, layer = source.x, source.entries, attention.qkv_proj.layer
        piece = source._replace(x=x[:, rows], entries=None if entries is None else entries[rows].contiguous())
        layer.expect_repeats()
        q, k, v = linear(layer, piece).unflatten(2, (3, attention.heads, attention.head_dim)).unbind(2)
        own = rope and rope.of_tokens(rows)
        return Heads(q, q_norm, own), Heads(k, k_norm, own), v


def _turned(part: Heads) -> Tensor:
    """[tokens, heads, head], after the norm and the rope, which are applied in place."""
    turn([part.values.flatten(2)], [part.norm], part.values.shape[3], part.rope)
    return part.values[0]


def final_forward(
    layer: Any,
    x: Tensor,
    t_emb: Tensor,
    video_seg: Span,
    audio_seg: Span,
    sigma: Any = None,
    sample_sigmas: Any = None,
    shifts: Any = None,
) -> tuple[Tensor, Tensor]:
    """The host holds the whole clip twice in f32 here. The last three arguments serve a bank of heads."""
    shift, scale = (table.float()[None] for table in layer.adaln_proj(t_emb))

    def project(head: Any, start: int, stop: int, row: int | Tensor) -> Tensor:
        require(head.layer.shape[0] == head.out_features and start < stop, "its heads are of another kind")
        stream, results = x[None, start:stop], []
        entries = entries_of(stream, scale, [(0, None, row)])
        for rows in runs_of_tokens(stop - start, 8 * x.shape[1]):
            piece = stream[:, rows].float()
            source = Prologue(piece, norm_of(layer.norm, piece), scale, shift, entries[rows])
            results.append(linear(head.layer, source)[0])
        return torch.cat(results)

    return project(layer.video_out, *video_seg), project(layer.audio_out, *audio_seg)


def _final_samples(layer: Any, draw: Samples) -> Iterator[dict[str, Any]]:
    call = {
        "x": draw.tokens(7, layer.video_out.in_features),
        "t_emb": draw.normal(3, layer.adaln_proj.linear.in_features),
        "video_seg": (4, 7, draw.indices(3, 3)),
        "audio_seg": (1, 4, 2),
    }
    yield call
    yield call | {"sigma": 0.5, "sample_sigmas": None, "shifts": (12.0, 3.0)}


def _samples(block: Any, draw: Samples) -> Iterator[dict[str, Any]]:
    for rope in (draw.rope(1, 7, 1, block.attn.head_dim * 3 // 8), None):
        yield {
            "x": draw.tokens(7, block.attn.qkv_proj.in_features),
            "t_emb": draw.normal(2, block.adaln_proj.linear.in_features),
            "mod_segments": [(0, 2, 1), (2, 4, 5), (4, 7, draw.indices(6, 3))],
            "rope_freqs": rope,
        }


FAMILIES = (
    Family(f"{_HOST}.DiTBlock", block_forward, _samples, ("mlp", "attn.qkv_proj", "attn.out_proj")),
    Family(f"{_HOST}.FinalLayer", final_forward, _final_samples, ("video_out",)),
)
