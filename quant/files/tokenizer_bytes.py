"""The tokenizer that some text encoders carry as a tensor of bytes, which converters take for a weight."""

from __future__ import annotations

import torch
from torch import Tensor

from ..formats.checks import FP8_DTYPES
from ..packed import Entry

_NAMES = ("spiece_model", "tekken_model", "tokenizer_json")


def is_tokenizer(key: str) -> bool:
    return key.endswith(_NAMES)


def restore_tokenizers(entries: dict[str, Entry]) -> None:
    """GGUF has no unsigned bytes, so they come as int8 or as floats. Any that were rounded stay as they are.

    Those are no reason to refuse the file, since an all-in-one checkpoint may be opened for its model alone.
    """
    for key, entry in entries.items():
        if (
            not is_tokenizer(key)
            or not isinstance(entry, Tensor)
            or entry.dtype in (torch.uint8, *FP8_DTYPES)
        ):
            continue
        if entry.dtype == torch.int8:
            entries[key] = entry.view(torch.uint8).flatten()
        elif not entry.is_complex():
            narrowed = entry.to(torch.uint8)
            if torch.equal(narrowed.to(entry.dtype), entry):
                entries[key] = narrowed.flatten()
