"""Rebuilds the tokenizer files that ComfyUI expects inside some text encoders from a GGUF vocabulary."""

from __future__ import annotations

import base64
import json
import struct
from typing import Any

import torch
from gguf import TokenType
from torch import Tensor

from ...errors import UnsupportedLayout
from .reader import BoundedReader

_UNIGRAM, _BPE = 1, 2

# Field numbers of sentencepiece_model.proto. Its Python classes need protobuf, which ComfyUI lacks.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_PIECE, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _BYTE_FALLBACK = 3, 35
_SPECIAL_PIECES = {"bos": 46, "eos": 47, "padding": 48}
_CHARACTER_MAP, _DUMMY_PREFIX, _TRIM_WHITESPACE = 2, 3, 4


def sentencepiece_model(reader: BoundedReader) -> Tensor:
    """A serialized `ModelProto`. GGUF numbers token types as SentencePiece does."""
    tokens, types = _vocabulary(reader)
    scores = _array(reader, "scores", float, len(tokens))
    pieces = bytearray()
    for token, score, kind in zip(tokens, scores, types, strict=True):
        # llama.cpp turns SentencePiece's mark for a space into a real one in user-defined tokens.
        piece = token.replace(b" ", "\u2581".encode()) if kind == TokenType.USER_DEFINED else token
        pieces += _field(_PIECES, _field(_PIECE, piece) + _field(_SCORE, score) + _field(_TYPE, kind))
    trainer = _field(_MODEL_TYPE, _UNIGRAM if reader.value("tokenizer.ggml.model") == "t5" else _BPE)
    trainer += _field(_BYTE_FALLBACK, TokenType.BYTE in types)
    for role, number in _SPECIAL_PIECES.items():
        index = reader.value(f"tokenizer.ggml.{role}_token_id")
        if type(index) is int and 0 <= index < len(tokens):
            trainer += _field(number, tokens[index])
    normalizer = _field(_DUMMY_PREFIX, reader.value("tokenizer.ggml.add_space_prefix") is not False)
    normalizer += _field(_TRIM_WHITESPACE, reader.value("tokenizer.ggml.remove_extra_whitespaces") is True)
    if "tokenizer.ggml.precompiled_charsmap" in reader.fields:
        character_map = bytes(byte & 0xFF for byte in _array(reader, "precompiled_charsmap", int))
        normalizer += _field(_CHARACTER_MAP, character_map)
    return torch.frombuffer(
        pieces + _field(_TRAINER, trainer) + _field(_NORMALIZER, normalizer), dtype=torch.uint8
    )


def tekken_model(reader: BoundedReader) -> Tensor:
    """Mistral's tekken.json: the special tokens, then the others as bytes in the order of their merges."""
    tokens, types = _vocabulary(reader)
    specials = types.index(TokenType.NORMAL) if TokenType.NORMAL in types else len(tokens)
    # GGUF spells tokens as GPT-2 does: bytes that do not print are moved, in order, to 256 and up.
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    to_byte = dict(enumerate(hidden, start=256))
    texts = [token.decode(errors="replace") for token in tokens]
    spelled = (text.translate(to_byte).encode("latin-1", errors="replace") for text in texts[specials:])
    model = {
        "config": {"default_vocab_size": len(tokens), "default_num_special_tokens": specials},
        "special_tokens": [{"rank": rank, "token_str": text} for rank, text in enumerate(texts[:specials])],
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(raw).decode()} for rank, raw in enumerate(spelled)
        ],
    }
    return torch.frombuffer(bytearray(json.dumps(model), "utf-8"), dtype=torch.uint8)


def _vocabulary(reader: BoundedReader) -> tuple[list[bytes], list[int]]:
    tokens = _array(reader, "tokens", bytes)
    return tokens, _array(reader, "token_type", int, len(tokens))


def _array(reader: BoundedReader, name: str, kind: type, length: int | None = None) -> list[Any]:
    items = reader.value(f"tokenizer.ggml.{name}")
    if not (isinstance(items, list) and items and type(items[0]) is kind and length in (None, len(items))):
        raise UnsupportedLayout(
            f"tokenizer.ggml.{name} is missing or damaged, and this text encoder needs its tokenizer",
            "Use a GGUF file made by llama.cpp's converter, or the .safetensors release.",
        )
    return items


def _field(number: int, value: bytes | float) -> bytes:
    """One field in protobuf's wire format."""
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value % 2**64)
    return _varint(number << 3 | 5) + struct.pack("<f", value)


def _varint(value: int) -> bytes:
    return bytes((value,)) if value < 0x80 else bytes((value & 0x7F | 0x80,)) + _varint(value >> 7)
