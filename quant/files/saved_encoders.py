"""Reads back the text encoders that ComfyUI's CLIPSave writes.

It gives the older encoders a file each, and the tokenizer one more. Newer ones share that last file, under
the names that they have inside ComfyUI, by which its loaders do not know them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from .checkpoint import Checkpoint
from .kinds import guess_kind
from .tokenizer_bytes import is_tokenizer

# ComfyUI wraps each encoder in a module that has this parameter, and the encoder itself as "transformer".
_WRAPPER_SIGN = ".logit_scale"


def regrouped(files: Sequence[Checkpoint]) -> list[Checkpoint]:
    """One checkpoint for each encoder, as they are published: under its own names, and with the tokenizer."""
    parts = [part for file in files for part in _unwrapped(file)]
    tokenizers = [part for part in parts if all(map(is_tokenizer, part.entries))]
    encoders = [part for part in parts if part not in tokenizers]
    for tokenizer in tokenizers:
        encoders = [_with_tokenizer(encoder, tokenizer) for encoder in encoders]
    return encoders or parts


def _unwrapped(file: Checkpoint) -> list[Checkpoint]:
    if guess_kind(file.entries) == "all-in-one checkpoint":
        return [file]
    rest, encoders = dict(file.entries), []
    for sign in [key for key in rest if key.endswith(_WRAPPER_SIGN) and key.count(".") == 1]:
        prefix = sign.removesuffix(_WRAPPER_SIGN) + ".transformer."
        if own := [key for key in rest if key.startswith(prefix)]:
            encoders.append({key.removeprefix(prefix): rest.pop(key) for key in own})
            del rest[sign]
    return [replace(file, entries=rest | entries) for entries in encoders] or [file]


def _with_tokenizer(encoder: Checkpoint, tokenizer: Checkpoint) -> Checkpoint:
    """Each encoder gets it, since only ComfyUI knows which one it will ask. One's own takes precedence."""
    files = tuple(dict.fromkeys(encoder.files + tokenizer.files))
    return replace(encoder, entries=tokenizer.entries | encoder.entries, files=files)
