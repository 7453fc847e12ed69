"""Qwen-Image and its Edit models."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ....quant.fusion import Prologue, Residual
from ....runtime.fused import feed_forward, linear, linears
from .attending import Stream, self_attention
from .family import Family, Samples
from .vocabulary import heads_first_rope, norm_of, with_references

# For each stream: its layers for q, k and v, and its norms for q and k.
_NAMES = {
    "img": (("to_q", "to_k", "to_v"), ("norm_q", "norm_k")),
    "txt": (("add_q_proj", "add_k_proj", "add_v_proj"), ("norm_added_q", "norm_added_k")),
}


def block_forward(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: Tensor,
    transformer_options: dict[str, Any],
    timestep_zero_index: int | None = None,
) -> tuple[Tensor, Tensor]:
    img, txt, attention = hidden_states, encoder_hidden_states, block.attn
    (items, texts, _), tokens = txt.shape, txt.shape[1] + img.shape[1]
    spans = None if timestep_zero_index is None else [(timestep_zero_index, img.shape[1])]
    img_table, img_entries = with_references(block.img_mod(temb), img, spans)
    txt_table, _ = with_references(block.txt_mod(temb if spans is None else temb[:items]), txt, None)
    streams = [
        ("img", img, img_table.chunk(6, dim=2), img_entries, slice(texts, None), attention.to_out[0]),
        ("txt", txt, txt_table.chunk(6, dim=2), None, slice(texts), attention.to_add_out),
    ]
    parts, heads, head = block._modules, attention.heads, attention.dim_head

    qkv = [img.new_empty((items, tokens, heads * head)) for _ in range(3)]
    in_order: list[Stream] = []
    for name, x, (shift, scale, *_), entries, own, _ in streams:
        layers, norms = ([attention._modules[part] for part in names] for names in _NAMES[name])
        source = Prologue(x, norm_of(parts[f"{name}_norm1"], x), scale, shift, entries)
        linears([each.layer for each in layers], source, [tensor[:, own] for tensor in qkv])
        in_order.insert(0, Stream(norms, heads_first_rope(image_rotary_emb, own), own))

    mask = None
    if encoder_hidden_states_mask is not None:
        mask = img.new_zeros((items, 1, tokens))
        mask[:, 0, :texts] = encoder_hidden_states_mask
    host, function = sys.modules["comfy.ldm.qwen_image.model"], "optimized_attention_masked"
    attended = self_attention(host, attention, qkv, head, in_order, transformer_options, function, mask=mask)

    results = []
    for name, x, (_, _, gate1, shift, scale, gate2), entries, own, projection in streams:
        x = linear(projection.layer, Prologue(attended[:, own]), Residual(x, gate1, entries))
        up, _, down = parts[f"{name}_mlp"].net
        source = Prologue(x, norm_of(parts[f"{name}_norm2"], x), scale, shift, entries)
        feed_forward([up.proj.layer], "gelu", down.layer, source, gate2)
        results.append(x)
    return results[1], results[0]


def _samples(block: Any, draw: Samples) -> Iterator[dict[str, Any]]:
    def call(rows: int, mask: Tensor | None) -> dict[str, Any]:
        return {
            "hidden_states": draw.tokens(2, 4, block.dim),
            "encoder_hidden_states": draw.tokens(2, 3, block.dim),
            "encoder_hidden_states_mask": mask,
            "temb": draw.normal(rows, block.dim),
            "image_rotary_emb": draw.rope(2, 1, 7, block.attn.dim_head // 2),
        }

    yield call(2, None)
    yield call(4, draw.normal(2, 3)) | {"timestep_zero_index": 3}


FAMILIES = (
    Family("comfy.ldm.qwen_image.model.QwenImageTransformerBlock", block_forward, _samples, ("img_mlp",)),
)
