"""What a file is, from its keys, for the message when it is given to the wrong loader."""

from __future__ import annotations

import re
from collections.abc import Iterable

#: Ends the architecture of an mmproj file, after that of the text encoder that it is for.
TOWER_SUFFIX = " mmproj"

# The first that matches any key wins, so kinds that contain others come first.
_SIGNS = {
    "LoRA": r"[._]lora(_linear_layer)?[._](up|down|[ABab])\b|\.(hada_w1_a|lokr_w1|lokr_w1_a|oft_blocks)$",
    "ControlNet": r"^(control_model\.|controlnet_|input_hint_block\.|zero_convs\.)",
    "all-in-one checkpoint": r"^(first_stage_model|vae|cond_stage_model|conditioner|text_encoders)\.",
    "text encoder": r"^(encoder\.block\.0\.layer|text_model\.encoder|model\.(\w+_model\.)?embed_tokens)\.",
    "vision encoder": r"^vision_model\.encoder\.",
    "vision tower": r"^visual\.merger\.",
    "VAE": r"^decoder\.(conv_in|conv1|up|up_blocks|upsamples|middle|mid_block)\.",
}
# One key each of Diffusers' Flux, SD3 and PixArt, AuraFlow, Z-Image, and UNet.
_RENAMED_BY_THE_HOST = re.compile(
    r"^(single_transformer_blocks\.0\.proj_mlp|pos_embed\.proj|joint_transformer_blocks\.0\.attn\.add_k_proj"
    r"|all_x_embedder\.2-1|down_blocks\.0\.resnets\.0\.time_emb_proj)\.weight$"
)


def guess_kind(keys: Iterable[str]) -> str | None:
    """A phrase such as "LoRA", "VAE" or "text encoder"; None for a diffusion model or anything unknown."""
    names = list(keys)
    return next((kind for kind, sign in _SIGNS.items() if any(map(re.compile(sign).search, names))), None)


def has_diffusers_names(keys: Iterable[str]) -> bool:
    """Whether ComfyUI renames, and partly joins, this model's layers as it loads them."""
    return any(map(_RENAMED_BY_THE_HOST.search, keys))
