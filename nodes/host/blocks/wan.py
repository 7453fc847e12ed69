"""Wan 2.1 and 2.2, from text or from a picture."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ....quant.fusion import Prologue, Residual, Rope
from ....runtime.fused import feed_forward, linear, linears
from .attending import Stream, attend, self_attention
from .family import Family, Samples
from .vocabulary import entries_in_runs, norm_of, on, turn

_HOST = "comfy.ldm.wan.model"


def block_forward(
    block: Any,
    x: Tensor,
    e: Tensor,
    freqs: Tensor,
    context: Tensor,
    transformer_options: dict[str, Any],
    context_img_len: int | None = 257,
) -> Tensor:
    x, attention = x.contiguous(), block.self_attn
    table = on(x, block.modulation) + (e if e.ndim == 4 else e.unsqueeze(1))
    shift1, scale1, gate1, shift2, scale2, gate2 = table.unbind(2)
    entries = entries_in_runs(x, -(-x.shape[1] // table.shape[1]))

    source = Prologue(x, norm_of(block.norm1, x), scale1, shift1, entries)
    qkv = linears([attention.q.layer, attention.k.layer, attention.v.layer], source)
    host, head = sys.modules[_HOST], attention.head_dim
    streams = [Stream((attention.norm_q, attention.norm_k), Rope(freqs))]
    attended = self_attention(host, attention, qkv, head, streams, transformer_options, heads_first=False)
    x = linear(attention.o.layer, Prologue(attended), Residual(x, gate1, entries))
    del attended

    _add_cross_attention(block, x, context, context_img_len, transformer_options)
    up, _, down = block.ffn
    source = Prologue(x, norm_of(block.norm2, x), scale2, shift2, entries)
    feed_forward([up.layer], "gelu", down.layer, source, gate2)
    return x


def _add_cross_attention(
    block: Any, x: Tensor, context: Tensor, picture_tokens: int | None, options: dict[str, Any]
) -> None:
    attention = block.cross_attn
    norm = None if isinstance(block.norm3, torch.nn.Identity) else norm_of(block.norm3, x)
    q = linear(attention.q.layer, Prologue(x, norm))
    turn([q], [attention.norm_q], attention.head_dim, None)

    def attend_to(tokens: Tensor, to_k: Any, to_v: Any, k_norm: Any, **more: Any) -> Tensor:
        k, v = linears([to_k.layer, to_v.layer], Prologue(tokens))
        turn([k], [k_norm], attention.head_dim, None)
        return attend(sys.modules[_HOST], attention, [q, k, v], attention.num_heads, options, **more)

    for_text = attention.k, attention.v, attention.norm_k
    if "k_img" in attention._modules:
        for_picture = attention.k_img, attention.v_img, attention.norm_k_img
        attended = attend_to(context[:, :picture_tokens], *for_picture, low_precision_attention=False)
        attended = attended + attend_to(context[:, picture_tokens:], *for_text)
    else:
        attended = attend_to(context, *for_text)
    linear(attention.o.layer, Prologue(attended), Residual(x), x)


def _samples(block: Any, draw: Samples) -> Iterator[dict[str, Any]]:
    width = block.dim
    for tokens, timesteps in ((4, ()), (4, (1,)), (6, (3,)), (5, (2,))):
        yield {
            "x": draw.tokens(2, tokens, width),
            "e": draw.normal(2, *timesteps, 6, width),
            "freqs": draw.rope(1, tokens, 1, block.self_attn.head_dim // 2),
            "context": draw.tokens(2, 5, width),
            "context_img_len": 2,
        }


FAMILIES = (Family(f"{_HOST}.WanAttentionBlock", block_forward, _samples, ("ffn",)),)
