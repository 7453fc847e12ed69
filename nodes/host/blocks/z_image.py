"""Z-Image, and Lumina 2 whose block it is."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ....quant.fusion import Prologue, Residual, Rope
from ....runtime.fused import feed_forward, linear
from .attending import Stream, self_attention
from .family import Family, Samples
from .vocabulary import norm_of, with_references


def block_forward(
    block: Any,
    x: Tensor,
    x_mask: Tensor | None,
    freqs_cis: Tensor,
    transformer_options: dict[str, Any],
    adaln_input: Tensor | None = None,
    timestep_zero_index: list[tuple[int, int]] | None = None,
) -> Tensor:
    scale1 = gate1 = scale2 = gate2 = entries = None
    if block.modulation:
        table, entries = with_references(block.adaLN_modulation(adaln_input), x, timestep_zero_index)
        scale1, gate1, scale2, gate2 = table.chunk(4, dim=2)
        gate1, gate2 = gate1.tanh(), gate2.tanh()
    attention, mlp = block.attention, block.feed_forward
    # Its branches overflow fp16, and the norms after them bring them back.
    overflows = x.dtype is torch.float16
    heads, head = attention.n_local_heads, attention.head_dim

    source = Prologue(x, norm_of(block.attention_norm1, x), scale1, None, entries)
    widths = [heads * head, *[attention.n_local_kv_heads * head] * 2]
    qkv = list(linear(attention.qkv.layer, source).split(widths, dim=2))
    host, function = sys.modules["comfy.ldm.lumina.model"], "optimized_attention_masked"
    streams = [Stream((attention.q_norm, attention.k_norm), Rope(freqs_cis))]
    attended = self_attention(host, attention, qkv, head, streams, transformer_options, function, mask=x_mask)
    source, after = Prologue(attended, saturate=overflows), norm_of(block.attention_norm2, x)
    x = linear(attention.out.layer, source, Residual(x, gate1, entries), post_norm=after)

    source, after = (
        Prologue(x, norm_of(block.ffn_norm1, x), scale2, None, entries),
        norm_of(block.ffn_norm2, x),
    )
    feed_forward([mlp.w1.layer, mlp.w3.layer], "silu", mlp.w2.layer, source, gate2, after, overflows)
    return x


def _samples(block: Any, draw: Samples) -> Iterator[dict[str, Any]]:
    def call(rows: int) -> dict[str, Any]:
        timestep = draw.normal(rows, block.adaLN_modulation[-1].in_features) if block.modulation else None
        rope = draw.rope(2, 6, 1, block.head_dim // 2)
        return {"x": draw.tokens(2, 6, block.dim), "x_mask": None, "freqs_cis": rope, "adaln_input": timestep}

    yield call(2)
    yield call(4) | {"timestep_zero_index": [(4, 6), (1, 2)], "x_mask": draw.normal(2, 1, 1, 6)}


FAMILIES = (
    Family(
        "comfy.ldm.lumina.model.JointTransformerBlock",
        block_forward,
        _samples,
        ("feed_forward",),
        guards_fp16=True,
    ),
)
