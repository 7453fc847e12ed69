"""Krea 2, with the blocks that fuse its text encoder's layers."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ....quant.fusion import Norm, Prologue, Residual
from ....runtime.fused import feed_forward, linear, linears
from .attending import Stream, self_attention
from .family import Family, Samples
from .vocabulary import heads_first_rope, on, with_references


def block_forward(
    block: Any,
    x: Tensor,
    vec: Tensor,
    freqs: Tensor | None,
    transformer_options: dict[str, Any],
    mask: Tensor | None = None,
    timestep_zero_index: int | None = None,
) -> Tensor:
    spans = None if timestep_zero_index is None else [(timestep_zero_index, x.shape[1])]
    table, entries = with_references(vec + on(vec, block.mod.lin), x, spans)
    return _forward(block, x, table.chunk(6, dim=2), entries, freqs, mask, transformer_options)


def text_block_forward(
    block: Any, x: Tensor, transformer_options: dict[str, Any], mask: Tensor | None = None
) -> Tensor:
    return _forward(block, x.contiguous(), [None] * 6, None, None, mask, transformer_options)


def _forward(
    block: Any,
    x: Tensor,
    modulations: Any,
    entries: Tensor | None,
    freqs: Tensor | None,
    mask: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    scale1, shift1, gate1, scale2, shift2, gate2 = modulations
    attention, mlp = block.attn, block.mlp

    layers = [attention.wq.layer, attention.wk.layer, attention.wv.layer, attention.gate.layer]
    *qkv, gates = linears(layers, Prologue(x, _norm(block.prenorm, x), scale1, shift1, entries))
    norms = _norm(attention.qknorm.qnorm, x), _norm(attention.qknorm.knorm, x)
    host, function = sys.modules["comfy.ldm.krea2.model"], "optimized_attention_masked"
    streams = [Stream(norms, heads_first_rope(freqs))]
    attended = self_attention(host, attention, qkv, attention.headdim, streams, options, function, mask=mask)
    source = Prologue(gates, activation="sigmoid", times=attended)
    x = linear(attention.wo.layer, source, Residual(x, gate1, entries))
    del attended, gates

    source = Prologue(x, _norm(block.postnorm, x), scale2, shift2, entries)
    feed_forward([mlp.gate.layer, mlp.up.layer], "silu", mlp.down.layer, source, gate2)
    return x


def _norm(module: Any, x: Tensor) -> Norm:
    return Norm(module.eps, on(x, module.scale), plus_one=True)


def _samples(block: Any, draw: Samples) -> Iterator[dict[str, Any]]:
    width = block.attn.wq.in_features

    def call(rows: int) -> dict[str, Any]:
        rope = draw.rope(2, 1, 5, block.attn.headdim // 2)
        return {"x": draw.tokens(2, 5, width), "vec": draw.normal(rows, 1, 6 * width), "freqs": rope}

    yield call(2)
    yield call(4) | {"timestep_zero_index": 3, "mask": draw.normal(2, 1, 1, 5)}


def _text_samples(block: Any, draw: Samples) -> Iterator[dict[str, Any]]:
    for mask in (None, draw.normal(2, 1, 1, 4)):
        yield {"x": draw.tokens(2, 4, block.attn.wq.in_features), "mask": mask}


FAMILIES = (
    Family("comfy.ldm.krea2.model.SingleStreamBlock", block_forward, _samples, ("mlp",)),
    Family("comfy.ldm.krea2.model.TextFusionBlock", text_block_forward, _text_samples),
)
