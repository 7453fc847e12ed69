"""Undoes what llama.cpp's converter does to a vision tower, which it writes as a separate mmproj file."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

import torch

from ...errors import LayoutError, UnsupportedFile
from ...packed import Entry, PackedWeight, as_floats
from ..declarations import blaming
from ..kinds import TOWER_SUFFIX
from ..mapped import MappedFile
from .encoders import original_name


def _in_blocks(blocks: str, names: Mapping[str, str]) -> dict[str, str]:
    return {f"v.blk.{{}}.{theirs}": f"{blocks}.{{}}.{ours}" for theirs, ours in names.items()}


_QWEN = {
    "v.patch_embd": "visual.patch_embed.proj",
    **_in_blocks(
        "visual.blocks", {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}
    ),
}
_QWEN2 = {
    **_QWEN,
    **_in_blocks("visual.blocks", {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}),
    "v.post_ln": "visual.merger.ln_q",
    "mm.0": "visual.merger.mlp.0",
    "mm.2": "visual.merger.mlp.2",
}
_QWEN3 = {
    **_QWEN,
    **_in_blocks("visual.blocks", {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}),
    "v.position_embd": "visual.pos_embed",
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
    "v.deepstack.{}.norm": "visual.deepstack_merger_list.{}.norm",
    "v.deepstack.{}.fc1": "visual.deepstack_merger_list.{}.linear_fc1",
    "v.deepstack.{}.fc2": "visual.deepstack_merger_list.{}.linear_fc2",
}
_GEMMA3 = {
    **_in_blocks(
        "vision_model.encoder.layers",
        {
            **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
            **{"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
        },
    ),
    "v.patch_embd": "vision_model.embeddings.patch_embedding",
    "v.position_embd": "vision_model.embeddings.position_embedding",
    "v.post_ln": "vision_model.post_layernorm",
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
}
# Each family by keys that only its tower has.
_FAMILIES = {
    "qwen3vl": (_QWEN3, ("v.deepstack.",)),
    "gemma3": (_GEMMA3, ("mm.soft_emb_norm.", "mm.input_projection.")),
    "qwen2vl": (_QWEN2, ("v.patch_embd.weight.1", "v.blk.0.ffn_gate.")),
}
_DEEPSTACK = re.compile(r"(?<=^v\.deepstack\.)\d{1,6}(?=\.)")


def is_mmproj(keys: Iterable[str]) -> bool:
    return any(key.startswith("v.blk.") for key in keys)


def restore_tower(file: MappedFile, stored: Mapping[str, Entry]) -> tuple[dict[str, Entry], str]:
    """The tower under its model's own names, and its architecture."""
    family = next((name for name, (_, signs) in _FAMILIES.items() if _has_any(stored, signs)), None)
    if family is None:
        problem = "this vision tower (mmproj) is not that of Qwen2.5-VL, Qwen3-VL or Gemma 3"
        raise UnsupportedFile(file.path, problem, "Leave it out: prompts without pictures do not need it.")
    entries = _with_mlps_in_order(_with_mergers_counted(stored))
    restored: dict[str, Entry] = {}
    if family != "gemma3":
        _join_parts(file, entries)
    elif (projection := entries.pop("mm.input_projection.weight", None)) is not None:
        restored["multi_modal_projector.mm_input_projection_weight"] = as_floats(projection)
    for key, entry in entries.items():
        with blaming(file, key):
            name = original_name(key, _FAMILIES[family][0]) or key
        # As in the language model, llama.cpp adds 1 to Gemma's own norm.
        restored[name] = as_floats(entry) - 1 if key == "mm.soft_emb_norm.weight" else entry
    return restored, family + TOWER_SUFFIX


def _has_any(keys: Iterable[str], prefixes: tuple[str, ...]) -> bool:
    return any(key.startswith(prefixes) for key in keys)


def _with_mergers_counted(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """llama.cpp numbers a DeepStack merger by the block that it follows. The model counts them from 0."""
    blocks = sorted({int(number) for key in entries for number in _DEEPSTACK.findall(key)})
    places = {block: str(place) for place, block in enumerate(blocks)}
    return {_DEEPSTACK.sub(lambda found: places[int(found[0])], key): entry for key, entry in entries.items()}


def _with_mlps_in_order(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Early converters gave the MLP's first layer the name of its last. The widths tell."""
    norm, up = entries.get("v.blk.0.ln1.weight"), entries.get("v.blk.0.ffn_up.weight")
    if norm is None or up is None or tuple(up.shape[1:]) == tuple(norm.shape) or up.shape[:1] != norm.shape:
        return entries
    swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {
        ".".join(swap.get(part, part) for part in key.split(".")): entry for key, entry in entries.items()
    }


def _join_parts(file: MappedFile, entries: dict[str, Entry]) -> None:
    """ggml has no fifth dimension, so each frame of the patch embedding is a tensor. So may q, k and v be."""
    with blaming(file, "v.patch_embd"):
        frames = _take(entries, ["v.patch_embd.weight", "v.patch_embd.weight.1"], rank=4)
        entries["v.patch_embd.weight"] = torch.stack([as_floats(frame) for frame in frames], dim=2)
    split = filter(None, (re.fullmatch(r"(.*\.attn_)[qkv](\.\w+)", key) for key in entries))
    for layer, leaf in sorted({found.groups() for found in split}):
        with blaming(file, layer + "qkv"):
            parts = _take(entries, [layer + part + leaf for part in "qkv"], rank=1 if leaf == ".bias" else 2)
            entries[f"{layer}qkv{leaf}"] = _concatenated(parts)


def _take(entries: dict[str, Entry], keys: Sequence[str], rank: int) -> list[Entry]:
    for key in keys:
        if key not in entries:
            raise LayoutError(f"{key} is missing")
        if len(entries[key].shape) != rank or tuple(entries[key].shape) != tuple(entries[keys[0]].shape):
            shapes = ", ".join(f"{key} is {list(entries[key].shape)}" for key in keys if key in entries)
            raise LayoutError(f"its parts cannot be joined in these shapes: {shapes}")
    return [entries.pop(key) for key in keys]


def _concatenated(parts: Sequence[Entry]) -> Entry:
    """In RAM. Parts of one type stay in it."""
    packed = [part if isinstance(part, PackedWeight) else PackedWeight.plain(part) for part in parts]
    first = packed[0]
    if any(part.label != first.label or part.layout.row_granule(part) != 1 for part in packed):
        return torch.cat([as_floats(part) for part in parts])
    rows = torch.cat([part.tensors["weight"] for part in packed])
    return rows if first.is_plain else first.layout.read({"weight": rows}, {})
