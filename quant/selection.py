"""Which layers are worth quantizing, judged by name and shape alone."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from .known_formats import resolve_format
from .packed import PackedWeight
from .rotation import rotation_group

# Below this a layer saves next to nothing, and is more often a gate or a router than a matmul that counts.
_SMALLEST_SIDE = 64
# Below this, quantizing the input costs more than the int8 matmul saves.
_SMALLEST_ROUNDED_SIDE = 256

_LOOKUP_TABLE = re.compile(
    r"embed|(?:^|[._])(?:emb|shared(?!_expert)|wte|wpe)(?:$|[._])|relative_attention_bias|lm_head"
)
_REPEATED_BLOCK = re.compile(r"(?:blocks?|layers?|refiner|(?:^|\.)h)\.\d+\.")
_SENSITIVE = re.compile(
    r"(?:^|\.)(?:vae|first_stage_model|audio_vae|vocoder|final_layer|distilled_guidance_layer|router)\."
)
_MODULATION = re.compile(r"(?:^|[._])(?:mod|modulation\w*|ada_?ln\w*|norm\w*)(?:$|[._])", re.IGNORECASE)
# ComfyUI detects UNets, LTX and CogVideoX from the width of these, which 4-bit packing would halve.
_MEASURED_BY_THE_HOST = re.compile(r"(?:\.0\.attn2\.to_k|(?:^|\.)blocks\.0\.norm1\.linear)\.weight$")


def is_lookup_table(name: str) -> bool:
    return bool(_LOOKUP_TABLE.search(name))


def roundable_floats(linears: Mapping[str, PackedWeight]) -> set[str]:
    """The names of a model's float layers that `matmul=fast` takes through int8.

    They are those that a conversion would quantize, less the small ones and the modulations, whose few rows
    gain nothing and whose error reaches every token. In a quantized model there are none: its maker left
    those layers in float on purpose.
    """
    if not all(weight.is_float for weight in linears.values()):
        return set()
    return {
        name
        for name, weight in linears.items()
        if should_quantize(f"{name}.weight", weight.shape, "int8_convrot")
        and min(weight.shape) >= _SMALLEST_ROUNDED_SIDE
        and not _MODULATION.search(name)
    }


def should_quantize(name: str, shape: Sequence[int], format: str) -> bool:
    """True for the linear layers inside a model's repeated blocks, which hold nearly all its bytes.

    Embeddings, the layers before and after the blocks, convolutions and a bundled VAE stay as they are:
    they are small, their error reaches every token, and stock ComfyUI cannot read all of them quantized.
    """
    if len(shape) != 2 or not name.endswith(".weight") or min(shape) < _SMALLEST_SIDE:
        return False
    if not _REPEATED_BLOCK.search(name) or is_lookup_table(name) or _SENSITIVE.search(name):
        return False
    layout, options = resolve_format(format)
    if layout.bits < 8 and _MEASURED_BY_THE_HOST.search(name):
        return False
    # Tensor cores take multiples of 16, and a padded layer would misstate the model's size.
    aligned = all(size % max(layout.padding, 16) == 0 for size in shape)
    return aligned and (not options.get("convrot") or rotation_group(shape[1]) is not None)
