"""LTX-2 and its successors: a video stream and an audio stream that attend to the text and to each other."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ....quant.fusion import Norm, Prologue, Residual, Rope
from ....runtime.fused import feed_forward, linear, linears
from .attending import Stream, attend, preference_of, self_attention
from .family import Family, Samples
from .vocabulary import entries_in_runs, on, turn

_BASE, _FUNCTION = "comfy.ldm.lightricks.model", "comfy.ldm.modules.attention.optimized_attention"
_NORM = Norm(1e-6)
_MOST_SUMMED = 512
#: The host's table of rotations, and whether it is split.
Pe = tuple[Tensor, bool] | None


class _Modulations:
    """A block's own rows plus a timestep's. Those of a frame are never repeated for its tokens."""

    def __init__(self, own: Tensor, timestep: Any, x: Tensor) -> None:
        values, run = (
            (timestep, 1) if isinstance(timestep, Tensor) else (timestep.data, timestep.patches_per_frame)
        )
        self._own, self._values = on(x, own), values.reshape(len(x), values.shape[1], len(own), -1)
        # One sum serves all the rows, unless it would be as long as the clip.
        self._sums = self._own + self._values if values.shape[1] <= _MOST_SUMMED else None
        self.entries = None if values.shape[1] == 1 else entries_in_runs(x, run)

    def rows(self, start: int, stop: int) -> tuple[Tensor, ...]:
        if self._sums is not None:
            return self._sums[:, :, start:stop].unbind(2)
        return (self._own[start:stop] + self._values[:, :, start:stop]).unbind(2)


def block_forward(
    block: Any,
    x: tuple[Tensor, Tensor],
    transformer_options: dict[str, Any],
    v_context: Any = None,
    a_context: Any = None,
    attention_mask: Tensor | None = None,
    v_timestep: Any = None,
    a_timestep: Any = None,
    v_pe: Pe = None,
    a_pe: Pe = None,
    v_cross_pe: Pe = None,
    a_cross_pe: Pe = None,
    v_cross_scale_shift_timestep: Any = None,
    a_cross_scale_shift_timestep: Any = None,
    v_cross_gate_timestep: Any = None,
    a_cross_gate_timestep: Any = None,
    self_attention_mask: Any = None,
    v_prompt_timestep: Tensor | None = None,
    a_prompt_timestep: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    (video, audio), options = x, transformer_options
    has_audio = audio.numel() > 0
    runs_video, runs_audio = options.get("run_vx", True), options.get("run_ax", True) and has_audio
    video_hears = runs_video and has_audio and options.get("a2v_cross_attn", True)
    audio_sees = runs_audio and options.get("v2a_cross_attn", True)

    if runs_video:
        for_video = _Modulations(block.scale_shift_table, v_timestep, video)
        video = _self_attention(block.attn1, video, for_video, v_pe, self_attention_mask, options)
        _text_attention(block, "", video, for_video, v_context, v_prompt_timestep, attention_mask, options)
    if runs_audio:
        for_audio = _Modulations(block.audio_scale_shift_table, a_timestep, audio)
        audio = _self_attention(block.audio_attn1, audio, for_audio, a_pe, None, options)
        _text_attention(
            block, "audio_", audio, for_audio, a_context, a_prompt_timestep, attention_mask, options
        )

    if video_hears or audio_sees:
        video_table, audio_table = block.scale_shift_table_a2v_ca_video, block.scale_shift_table_a2v_ca_audio
        of_video = _Modulations(video_table[:4], v_cross_scale_shift_timestep, video)
        of_audio = _Modulations(audio_table[:4], a_cross_scale_shift_timestep, audio)

        def sources(first: int) -> Iterator[Prologue]:
            for stream, own in ((video, of_video), (audio, of_audio)):
                scale, shift = own.rows(first, first + 2)
                yield Prologue(stream, _NORM, scale, shift, own.entries)

        if video_hears:
            gates, (queries, keys) = _Modulations(video_table[4:], v_cross_gate_timestep, video), sources(0)
            residual = Residual(video, gates.rows(0, 1)[0], gates.entries)
            _attention(
                block.audio_to_video_attn, queries, keys, v_cross_pe, a_cross_pe, None, options, residual
            )
        if audio_sees:
            gates, (keys, queries) = _Modulations(audio_table[4:], a_cross_gate_timestep, audio), sources(2)
            residual = Residual(audio, gates.rows(0, 1)[0], gates.entries)
            _attention(
                block.video_to_audio_attn, queries, keys, a_cross_pe, v_cross_pe, None, options, residual
            )

    if runs_video:
        _feed_forward(block.ff, video, for_video)
    if runs_audio:
        _feed_forward(block.audio_ff, audio, for_audio)
    return video, audio


def _self_attention(
    attention: Any, x: Tensor, modulations: _Modulations, pe: Pe, mask: Any, options: dict[str, Any]
) -> Tensor:
    """The result is a new tensor, which the rest of the block adds to in place."""
    shift, scale, gate = modulations.rows(0, 3)
    source, residual = (
        Prologue(x, _NORM, scale, shift, modulations.entries),
        Residual(x, gate, modulations.entries),
    )
    return _attention(attention, source, None, pe, None, mask, options, residual)


def _text_attention(
    block: Any,
    prefix: str,
    x: Tensor,
    modulations: _Modulations,
    text: Tensor,
    timestep: Tensor | None,
    mask: Tensor | None,
    options: dict[str, Any],
) -> None:
    queries, keys, residual = Prologue(x, _NORM), Prologue(text), Residual(x)
    if block.cross_attention_adaln:
        shift, scale, gate = modulations.rows(6, 9)
        queries = Prologue(x, _NORM, scale, shift, modulations.entries)
        residual = Residual(x, gate, modulations.entries)
        of_text = _Modulations(getattr(block, f"{prefix}prompt_scale_shift_table"), timestep, text)
        shift, scale = of_text.rows(0, 2)
        keys = Prologue(text, None, scale, shift, of_text.entries)
    _attention(getattr(block, f"{prefix}attn2"), queries, keys, None, None, mask, options, residual)


def _feed_forward(module: Any, x: Tensor, modulations: _Modulations) -> None:
    (up, _, down), (shift, scale, gate) = module.net, modulations.rows(3, 6)
    feed_forward(
        [up.proj.layer], "gelu", down.layer, Prologue(x, _NORM, scale, shift, modulations.entries), gate
    )


def _attention(
    attention: Any,
    queries: Prologue,
    keys: Prologue | None,
    pe: Pe,
    key_pe: Pe,
    mask: Any,
    options: dict[str, Any],
    residual: Residual,
) -> Tensor:
    """Attention to `keys` is added to the residual in place. That of the queries to themselves is not."""
    to_kv = [attention.to_k.layer, attention.to_v.layer]
    to_gates = [] if attention.to_gate_logits is None else [attention.to_gate_logits.layer]
    norms, head = (attention.q_norm, attention.k_norm), attention.dim_head
    if keys is None:
        qkv = linears([attention.to_q.layer, *to_kv, *to_gates], queries)
        logits = qkv.pop() if to_gates else None
    else:
        qkv = linears([attention.to_q.layer, *to_gates], queries)
        logits = qkv.pop() if to_gates else None
        qkv += linears(to_kv, keys)

    if keys is None and options.get("stg_skip_self_attn", False):
        attended = qkv[2]
    elif keys is None and mask is None:
        host, streams = sys.modules[_BASE], [Stream(norms, pe and Rope(*pe))]
        more = {"mask": None, "attn_precision": attention.attn_precision}
        attended = self_attention(host, attention, qkv, head, streams, options, _FUNCTION, False, **more)
    else:
        if keys is None:
            turn(qkv[:2], norms, head, pe and Rope(*pe))
        else:
            turn(qkv[:1], norms[:1], head, pe and Rope(*pe))
            turn(qkv[1:2], norms[1:], head, pe and Rope(*(key_pe or pe)))
        attended = _attend(attention, qkv, mask, options)
    del qkv
    source = Prologue(attended, times=logits, logits=True)
    return linear(attention.to_out[0].layer, source, residual, None if keys is None else residual.x)


def _attend(attention: Any, qkv: list[Tensor], mask: Any, options: dict[str, Any]) -> Tensor:
    host, heads = sys.modules[_BASE], attention.heads
    more = {"attn_precision": attention.attn_precision}
    if mask is None or isinstance(mask, Tensor):
        return attend(host, attention, qkv, heads, options, _FUNCTION, mask=mask, **more)
    more |= preference_of(attention)
    attended: Tensor = host._attention_with_guide_mask(*qkv, heads, mask, transformer_options=options, **more)
    return attended


def _samples(block: Any, draw: Samples) -> Iterator[dict[str, Any]]:
    host, base = sys.modules["comfy.ldm.lightricks.av_model"], sys.modules[_BASE]
    (rows, video), audio = block.scale_shift_table.shape, block.audio_scale_shift_table.shape[1]

    def call(split: bool, frame: int | None) -> dict[str, Any]:
        def pe(attention: Any, tokens: int) -> Pe:
            return draw.rope(2, tokens, attention.heads, attention.dim_head // 2), split

        def of_frames(count: int) -> Any:
            return host.CompressedTimestep(draw.normal(2, 4, count * video), frame)

        return {
            "x": (draw.tokens(2, 4, video), draw.tokens(2, 3, audio)),
            "v_context": draw.tokens(2, 2, block.attn2.to_k.in_features),
            "a_context": draw.tokens(2, 2, block.audio_attn2.to_k.in_features),
            "v_timestep": of_frames(rows),
            "a_timestep": draw.normal(2, 3 if frame else 1, rows * audio),
            "v_pe": pe(block.attn1, 4),
            "a_pe": pe(block.audio_attn1, 3),
            "v_cross_pe": pe(block.audio_to_video_attn, 4),
            "a_cross_pe": pe(block.audio_to_video_attn, 3),
            "v_cross_scale_shift_timestep": of_frames(4),
            "a_cross_scale_shift_timestep": draw.normal(2, 3, 4 * audio),
            "v_cross_gate_timestep": of_frames(1),
            "a_cross_gate_timestep": draw.normal(2, 3, audio),
            "v_prompt_timestep": draw.normal(2, 1, 2 * video),
            "a_prompt_timestep": draw.normal(2, 1, 2 * audio),
        }

    yield call(True, 2)
    guides = base.GuideAttentionMask(4, 2, 1, torch.full((1,), 0.3, device="cpu"))
    masks = {"attention_mask": draw.normal(2, 1, 1, 2), "self_attention_mask": guides}
    yield call(False, None) | masks | {"transformer_options": {"v2a_cross_attn": False}}
    yield call(True, 4) | {"transformer_options": {"stg_skip_self_attn": True, "a2v_cross_attn": False}}
    yield call(True, 2) | {"transformer_options": {"run_ax": False}}
    yield call(True, 2) | {"transformer_options": {"run_vx": False}}


FAMILIES = (
    Family("comfy.ldm.lightricks.av_model.BasicAVTransformerBlock", block_forward, _samples, ("ff",)),
)
