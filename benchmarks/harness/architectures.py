"""Prints, as JSON, the tensors of each architecture as ComfyUI's own model classes define them.

It runs as a process of its own with ComfyUI on its path, because importing ComfyUI parses the
command line and claims the GPU. Each tensor is `name: [role, shape]`.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import comfy.options
import torch

sys.argv[1:] = ["--cpu"]
comfy.options.enable_args_parsing()

import comfy.cldm.cldm  # noqa: E402
import comfy.clip_model  # noqa: E402
import comfy.ldm.flux.controlnet  # noqa: E402
import comfy.ldm.flux.model  # noqa: E402
import comfy.ldm.modules.diffusionmodules.model as autoencoder  # noqa: E402
import comfy.ldm.modules.diffusionmodules.openaimodel as unet  # noqa: E402
import comfy.ldm.qwen_image.model  # noqa: E402
import comfy.ldm.wan.model  # noqa: E402
import comfy.ops  # noqa: E402
import comfy.text_encoders.llama  # noqa: E402
import comfy.text_encoders.t5  # noqa: E402

COMFY = Path(comfy.ops.__file__).parent
BUILD = {"dtype": torch.bfloat16, "device": "meta", "operations": comfy.ops.disable_weight_init}


def flux(width: int, double: int, single: int, context: int, cls: Any = comfy.ldm.flux.model.Flux) -> Any:
    return cls(
        in_channels=16,
        out_channels=16,
        vec_in_dim=768,
        context_in_dim=context,
        hidden_size=width,
        mlp_ratio=4.0,
        num_heads=width // 128,
        depth=double,
        depth_single_blocks=single,
        axes_dim=[16, 56, 56],
        theta=10_000,
        patch_size=2,
        qkv_bias=True,
        guidance_embed=True,
        txt_ids_dims=[],
        **BUILD,
    )


def wan(width: int, feed_forward: int, layers: int) -> Any:
    sizes = {"dim": width, "ffn_dim": feed_forward, "num_heads": width // 128, "num_layers": layers}
    return comfy.ldm.wan.model.WanModel(**sizes, **BUILD)


def sd_unet(levels: int, cls: Any = unet.UNetModel, **config: Any) -> Any:
    """Every level stays 320 wide: the host detects these models by depth, not by width."""
    return cls(
        image_size=32,
        in_channels=4,
        out_channels=4,
        model_channels=320,
        channel_mult=[1] * levels,
        use_spatial_transformer=True,
        transformer_depth_middle=1,
        legacy=False,
        **config,
        **BUILD,
    )


def sd15_tiny(**more: Any) -> Any:
    depths = {"transformer_depth": [1, 1], "transformer_depth_output": [1] * 4}
    return sd_unet(2, num_res_blocks=[1, 1], context_dim=768, num_heads=8, **depths, **more)


def sdxl_narrow() -> Any:
    return sd_unet(
        3,
        num_res_blocks=[2, 2, 2],
        transformer_depth=[0, 0, 2, 2, 10, 10],
        transformer_depth_output=[0, 0, 0, 1, 1, 1, 1, 1, 1],
        context_dim=2048,
        num_head_channels=64,
        use_linear_in_transformer=True,
        num_classes="sequential",
        adm_in_channels=2816,
    )


def text_encoder(cls: Any, config: str | None) -> Any:
    return cls(json.loads((COMFY / config).read_text()) if config else {}, *BUILD.values())


def vae(latent_channels: int) -> Any:
    config = {"ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": []}
    config |= {"in_channels": 3, "out_ch": 3, "resolution": 256, "z_channels": latent_channels}
    parts = {"encoder": autoencoder.Encoder(**config), "decoder": autoencoder.Decoder(**config)}
    return torch.nn.ModuleDict(parts)


# The host fixes the sizes of Qwen-Image's block and of all text encoders, so these are its smallest.
ARCHITECTURES: dict[str, Callable[[], torch.nn.Module]] = {
    "flux": partial(flux, 3072, 19, 38, 4096),
    "flux_3x": partial(flux, 3072, 57, 114, 4096),
    "flux_shallow": partial(flux, 3072, 1, 1, 4096),
    "flux_tiny": partial(flux, 256, 2, 4, 768),
    "flux_tiny_3x": partial(flux, 256, 6, 12, 768),
    "flux_small": partial(flux, 768, 2, 4, 768),
    "controlnet_tiny": partial(flux, 256, 1, 0, 768, comfy.ldm.flux.controlnet.ControlNetFlux),
    "wan_14b": partial(wan, 5120, 13824, 40),
    "wan_tiny": partial(wan, 256, 1024, 3),
    "qwen_image_shallow": partial(
        comfy.ldm.qwen_image.model.QwenImageTransformer2DModel, num_layers=1, **BUILD
    ),
    "sd15_tiny": sd15_tiny,
    "controlnet_sd15_tiny": partial(sd15_tiny, cls=comfy.cldm.cldm.ControlNet, hint_channels=3),
    "sdxl_narrow": sdxl_narrow,
    "clip_l": partial(text_encoder, comfy.clip_model.CLIPTextModel, "sd1_clip_config.json"),
    "t5_base": partial(text_encoder, comfy.text_encoders.t5.T5, "text_encoders/t5_config_base.json"),
    "t5_xxl": partial(text_encoder, comfy.text_encoders.t5.T5, "text_encoders/t5_config_xxl.json"),
    "qwen3_06b": partial(text_encoder, comfy.text_encoders.llama.Qwen3_06B, None),
    "vae_flux": partial(vae, 16),
    "vae_sd": partial(vae, 4),
}


def role_of(module: torch.nn.Module, name: str, tensor: torch.Tensor) -> str:
    if name != "bias" and tensor.ndim == 1:
        return "norm"
    if name == "weight":
        if isinstance(module, torch.nn.Embedding):
            return "embedding"
        return "linear" if tensor.ndim == 2 else "conv"
    return "offset"


def file_key(path: str, name: str) -> str:
    # Flux's files call these `scale`, and the host knows a Flux ControlNet by that.
    return f"{path}.scale" if path.endswith(("query_norm", "key_norm")) else f"{path}.{name}".lstrip(".")


def describe(build: Callable[[], torch.nn.Module]) -> dict[str, tuple[str, list[int]]]:
    with torch.device("meta"):
        model = build()
    return {
        file_key(path, name): (role_of(module, name, tensor), list(tensor.shape))
        for path, module in model.named_modules()
        for name, tensor in module.named_parameters(recurse=False)
    }


if __name__ == "__main__":
    print(json.dumps({name: describe(build) for name, build in ARCHITECTURES.items()}))
