"""Flux.1 and Flux.2, and the models that borrow their blocks, such as Chroma and HunyuanVideo."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ....quant.fusion import Prologue, Residual
from ....runtime.fused import feed_forward, linear, linears
from .attending import Stream, self_attention
from .family import Family, Samples
from .vocabulary import entries_of, heads_first_rope, norm_of, require

Spans = list[tuple[int, int | None, int]] | None


def double_block(
    block: Any,
    img: Tensor,
    txt: Tensor,
    vec: Any,
    pe: Tensor | None,
    transformer_options: dict[str, Any],
    attn_mask: Tensor | None = None,
    modulation_dims_img: Spans = None,
    modulation_dims_txt: Spans = None,
) -> tuple[Tensor, Tensor]:
    img_mods, txt_mods = (block.img_mod(vec), block.txt_mod(vec)) if block.modulation else vec
    img, txt = img.contiguous(), txt.contiguous()  # some models hand over a convolution's result, transposed
    items, texts, width = txt.shape
    streams = [
        ("img", img, img_mods, _entries(img, img_mods[0], modulation_dims_img), slice(texts, None)),
        ("txt", txt, txt_mods, _entries(txt, txt_mods[0], modulation_dims_txt), slice(texts)),
    ]
    parts = block._modules

    joint, in_order = img.new_empty((items, texts + img.shape[1], 3 * width)), list[Stream]()
    for name, x, (mod, _), entries, tokens in streams:
        attention = parts[f"{name}_attn"]
        source = Prologue(x, norm_of(parts[f"{name}_norm1"], x), mod.scale, mod.shift, entries)
        linear(attention.qkv.layer, source, out=joint[:, tokens])
        norms = attention.norm.query_norm, attention.norm.key_norm
        in_order.insert(0, Stream(norms, heads_first_rope(pe, tokens), tokens))
    qkv = list(joint.chunk(3, dim=2))
    del joint
    attended = _attend(block, qkv, in_order, attn_mask, transformer_options)

    results = []
    for name, x, (first, second), entries, tokens in streams:
        projection = parts[f"{name}_attn"].proj.layer
        x = linear(projection, Prologue(attended[:, tokens]), Residual(x, first.gate, entries))
        source = Prologue(x, norm_of(parts[f"{name}_norm2"], x), second.scale, second.shift, entries)
        mlp = parts[f"{name}_mlp"]
        if "gate_proj" in mlp._modules:
            ups = [mlp.gate_proj.layer, mlp.up_proj.layer]
            feed_forward(ups, "silu", mlp.down_proj.layer, source, second.gate)
        else:
            up, activation, down = mlp
            is_gelu = isinstance(activation, torch.nn.GELU)
            feed_forward([up.layer], "gelu" if is_gelu else "silu", down.layer, source, second.gate)
        results.append(x)
    return results[0], _finite(results[1])


def single_block(
    block: Any,
    x: Tensor,
    vec: Any,
    pe: Tensor | None,
    transformer_options: dict[str, Any],
    attn_mask: Tensor | None = None,
    modulation_dims: Spans = None,
) -> Tensor:
    x = x.contiguous()
    mod = block.modulation(vec)[0] if block.modulation else vec
    width, entries = x.shape[2], _entries(x, mod, modulation_dims)
    source = Prologue(x, norm_of(block.pre_norm, x), mod.scale, mod.shift, entries)
    (both,) = linears([block.linear1.layer], source)
    qkv, hidden = list(both[..., : 3 * width].chunk(3, dim=2)), both[..., 3 * width :]
    norms = block.norm.query_norm, block.norm.key_norm
    attended = _attend(block, qkv, [Stream(norms, heads_first_rope(pe))], attn_mask, transformer_options)

    if isinstance(block.mlp_act, torch.nn.GELU):
        source = Prologue(hidden, activation="gelu", lead=attended)
    else:
        gates, values = hidden.chunk(2, dim=2)[:: -1 if block.yak_mlp else 1]
        source = Prologue(gates, activation="silu", times=values, lead=attended)
    return _finite(linear(block.linear2.layer, source, Residual(x, mod.gate, entries)))


def _attend(
    block: Any, qkv: list[Tensor], streams: list[Stream], mask: Tensor | None, options: dict[str, Any]
) -> Tensor:
    host, head = sys.modules["comfy.ldm.flux.math"], block.hidden_size // block.num_heads
    return self_attention(host, block, qkv, head, streams, options, mask=mask)


def _entries(x: Tensor, mod: Any, spans: Spans) -> Tensor | None:
    require(x.ndim == mod.scale.ndim == 3, "its input is not a batch of tokens")
    return None if spans is None else entries_of(x, mod.scale, spans)


def _finite(x: Tensor) -> Tensor:
    return x.nan_to_num_() if x.dtype is torch.float16 else x


def _modulation(draw: Samples, rows: int, width: int) -> Any:
    return SimpleNamespace(**{name: draw.normal(2, rows, width) for name in ("shift", "scale", "gate")})


def _double_samples(block: Any, draw: Samples) -> Iterator[dict[str, Any]]:
    width = block.hidden_size

    def call(rows: int) -> dict[str, Any]:
        given = [[_modulation(draw, rows, width) for _ in range(2)] for _ in range(2)]
        return {
            "img": draw.tokens(2, 4, width),
            "txt": draw.tokens(2, 3, width),
            "vec": draw.normal(2, rows, width) if block.modulation else given,
            "pe": draw.rope(2, 1, 7, width // block.num_heads // 2),
        }

    yield call(1)
    spans = {"modulation_dims_img": [(3, 4, 0), (0, 3, 1)], "modulation_dims_txt": [(0, 3, 1)]}
    yield call(2) | spans | {"attn_mask": draw.normal(2, 1, 7, 7), "pe": None}


def _single_samples(block: Any, draw: Samples) -> Iterator[dict[str, Any]]:
    width = block.hidden_size

    def call(rows: int) -> dict[str, Any]:
        return {
            "x": draw.tokens(2, 5, width),
            "vec": draw.normal(2, rows, width) if block.modulation else _modulation(draw, rows, width),
            "pe": draw.rope(2, 1, 5, width // block.num_heads // 2),
        }

    yield call(1)
    yield call(2) | {
        "modulation_dims": [(0, 3, 0), (3, None, 1)],
        "attn_mask": draw.normal(2, 1, 5, 5),
        "pe": None,
    }


FAMILIES = (
    Family(
        "comfy.ldm.flux.layers.DoubleStreamBlock",
        double_block,
        _double_samples,
        ("img_mlp",),
        guards_fp16=True,
    ),
    Family("comfy.ldm.flux.layers.SingleStreamBlock", single_block, _single_samples, guards_fp16=True),
)
