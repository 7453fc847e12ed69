"""Adds narrow forms of Z-Image and Qwen-Image to the host's list of models, as packs add theirs.

The host knows each at one width, which takes gigabytes even with one block. Only the sizes differ here.
"""

from __future__ import annotations

from typing import Any

from comfy import supported_models

WIDTH = 256


class NarrowZImage(supported_models.ZImage):  # type: ignore[misc]
    unet_config = {"image_model": "lumina2", "dim": WIDTH}
    unet_extra_config = {
        "n_heads": WIDTH // 128,
        "axes_dims": [32, 48, 48],
        "rope_theta": 256.0,
        "ffn_dim_multiplier": 8 / 3,
        "z_image_modulation": True,
        "time_scale": 1000.0,
        "pad_tokens_multiple": 32,
    }


class NarrowQwenImage(supported_models.QwenImage):  # type: ignore[misc]
    unet_extra_config = {"num_attention_heads": WIDTH // 128, "joint_attention_dim": 768}

    @classmethod
    def matches(cls, unet_config: Any, state_dict: Any = None, unet_key_prefix: str = "") -> bool:
        first = (state_dict or {}).get(f"{unet_key_prefix}img_in.weight")
        return (
            unet_config.get("image_model") == "qwen_image" and first is not None and first.shape[0] == WIDTH
        )


supported_models.models[:0] = [NarrowZImage, NarrowQwenImage]
