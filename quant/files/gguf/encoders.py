"""Undoes what llama.cpp's converter does to a text encoder: its names, Llama's row order, Gemma's norms."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ...errors import LayoutError, UnsupportedFile, UnsupportedLayout, excerpt
from ...packed import Entry, PackedWeight, as_floats
from ..declarations import blaming
from ..mapped import MappedFile
from .reader import BoundedReader
from .tokenizers import sentencepiece_model, tekken_model

# Module names, with {} for the block's number. None: nothing that an encoder uses.
_T5: dict[str, str | None] = {
    "token_embd": "shared",
    "output": None,
    "enc.output_norm": "encoder.final_layer_norm",
    **{f"enc.blk.{{}}.attn_{part}": f"encoder.block.{{}}.layer.0.SelfAttention.{part}" for part in "qkvo"},
    "enc.blk.{}.attn_rel_b": "encoder.block.{}.layer.0.SelfAttention.relative_attention_bias",
    "enc.blk.{}.attn_norm": "encoder.block.{}.layer.0.layer_norm",
    "enc.blk.{}.ffn_norm": "encoder.block.{}.layer.1.layer_norm",
    "enc.blk.{}.ffn_gate": "encoder.block.{}.layer.1.DenseReluDense.wi_0",
    "enc.blk.{}.ffn_up": "encoder.block.{}.layer.1.DenseReluDense.wi_1",
    "enc.blk.{}.ffn_down": "encoder.block.{}.layer.1.DenseReluDense.wo",
}
_UNGATED_T5 = {**_T5, "enc.blk.{}.ffn_up": "encoder.block.{}.layer.1.DenseReluDense.wi"}
_LLAMA: dict[str, str | None] = {
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    "output_norm": "model.norm",
    "rope_freqs": None,
    **{f"blk.{{}}.attn_{part}": f"model.layers.{{}}.self_attn.{part}_proj" for part in "qkv"},
    **{f"blk.{{}}.attn_{part}_norm": f"model.layers.{{}}.self_attn.{part}_norm" for part in "qk"},
    **{f"blk.{{}}.ffn_{part}": f"model.layers.{{}}.mlp.{part}_proj" for part in ("gate", "up", "down")},
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
    "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
    "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
}
_GEMMA = {
    **_LLAMA,
    "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_norm": "model.layers.{}.pre_feedforward_layernorm",
    "blk.{}.post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
}
_INTERLEAVED = ("llama", "mistral3")
_NAMES = {
    **dict.fromkeys(("t5", "t5encoder"), _T5),
    **dict.fromkeys((*_INTERLEAVED, "qwen2", "qwen2vl", "qwen3", "qwen3vl"), _LLAMA),
    **dict.fromkeys(("gemma2", "gemma3"), _GEMMA),
}
_BLOCK_NUMBER = re.compile(r"(?:(?<=blk\.)|(?<=deepstack\.))\d+")
_USE_SAFETENSORS = "Use the .safetensors release of this text encoder."


def is_llama_cpp_model(keys: Iterable[str]) -> bool:
    return any(key.startswith(("token_embd.", "blk.", "enc.blk.")) for key in keys)


def restore_encoder(
    file: MappedFile, reader: BoundedReader, entries: Mapping[str, Entry]
) -> dict[str, Entry]:
    architecture = str(reader.value("general.architecture"))
    names = _NAMES.get(architecture)
    if names is None:
        problem = f"the GGUF architecture {excerpt(architecture)} is not one of: {', '.join(_NAMES)}"
        raise UnsupportedFile(file.path, problem, _USE_SAFETENSORS)
    if names is _T5 and "enc.blk.0.ffn_gate.weight" not in entries:
        names = _UNGATED_T5
    restored = {}
    for key, entry in entries.items():
        with blaming(file, key):
            name = original_name(key, names)
            if name is None:
                continue
            if architecture in _INTERLEAVED and re.search(r"\.[qk]_proj\.(weight|bias)$", name):
                entry = _separate_halves(entry, _head_count(reader, architecture, name))
            elif names is _GEMMA and name.endswith("norm.weight"):
                # Gemma multiplies by 1 + weight, and llama.cpp stores that sum.
                entry = as_floats(entry) - 1
            restored[name] = entry
    with blaming(file, None):
        # ComfyUI ships the other tokenizers, and expects these in the file. Only UMT5 has a second bias.
        if names is _GEMMA or "enc.blk.1.attn_rel_b.weight" in entries:
            restored["spiece_model"] = sentencepiece_model(reader)
        elif _has_tekken(reader, architecture):
            restored["tekken_model"] = tekken_model(reader)
    return restored


def _has_tekken(reader: BoundedReader, architecture: str) -> bool:
    """llama.cpp has two names for Mistral's tokenizer, and every `mistral3` has it."""
    is_byte_level = reader.value("tokenizer.ggml.model") == "gpt2"
    is_named = reader.value("tokenizer.ggml.pre") in ("tekken", "pixtral")
    return is_named or (architecture == "mistral3" and is_byte_level)


def original_name(key: str, names: Mapping[str, str | None]) -> str | None:
    if key.startswith("dec."):
        return None
    module, _, parameter = key.rpartition(".")
    template = _BLOCK_NUMBER.sub("{}", module)
    if template not in names or "{" in module:
        raise UnsupportedLayout(
            "this tensor has no place in the text encoders that are supported", _USE_SAFETENSORS
        )
    original = names[template]
    return original and f"{original.format(*_BLOCK_NUMBER.findall(module))}.{parameter}"


def _head_count(reader: BoundedReader, architecture: str, name: str) -> Any:
    heads = reader.value(f"{architecture}.attention.head_count")
    return (reader.value(f"{architecture}.attention.head_count_kv") or heads) if ".k_proj." in name else heads


def _separate_halves(entry: Entry, heads: Any) -> Entry:
    """llama.cpp interleaves the two halves of each head, to rotate neighbours. This copies the rows back."""
    rows = entry.shape[0] if entry.shape else 0
    if type(heads) is int and heads > 0 and rows and rows % (2 * heads) == 0:
        order = torch.arange(rows).reshape(heads, -1, 2).mT.flatten()
        separated = entry.take_rows(order) if isinstance(entry, PackedWeight) else entry[order]
        if separated is not None:
            return separated
    raise LayoutError(
        f"its {rows} rows do not fit the header's head count, {excerpt(heads)}", _USE_SAFETENSORS
    )
