"""Prints, as JSON, the tensors of each architecture as ComfyUI's own model classes define them.

It runs as a process of its own with ComfyUI on its path, because importing ComfyUI parses the
command line and claims the GPU. Each architecture has `tensors`, as `name: [role, shape]`, and the
`metadata` of its file. One whose class this ComfyUI lacks is left out.
"""

from __future__ import annotations

import importlib
import json
import runpy
import sys
from collections.abc import Callable
from contextlib import suppress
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
import comfy.ldm.modules.diffusionmodules.openaimodel as unet  # noqa: E402
import comfy.ldm.qwen_image.model  # noqa: E402
import comfy.ldm.wan.model  # noqa: E402
import comfy.ops  # noqa: E402
import comfy.text_encoders.llama  # noqa: E402
import comfy.text_encoders.t5  # noqa: E402

COMFY = Path(comfy.ops.__file__).parent
BUILD = {"dtype": torch.bfloat16, "device": "meta", "operations": comfy.ops.disable_weight_init}
# As a script, this file can import nothing beside it.
VAES = runpy.run_path(str(Path(__file__).with_name("vaes.py")))
# H3 and Gemma 4 read these from their files.
BUFFER_ROLES = {"adaln_t_table": "curves", "inv_freq": "frequencies", "layer_scalar": "norm"}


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


def wan(
    width: int, feed_forward: int, layers: int, cls: Any = comfy.ldm.wan.model.WanModel, **more: Any
) -> Any:
    sizes = {"dim": width, "ffn_dim": feed_forward, "num_heads": width // 128, "num_layers": layers}
    return cls(**sizes, **more, **BUILD)


def wan_for_clip_l() -> Any:
    """Wan's own encoder takes gigabytes. The host reads another width of text from the file's metadata."""
    model = comfy.ldm.wan.model.WanModel(
        dim=256, ffn_dim=256, num_heads=2, num_layers=1, text_dim=768, **BUILD
    )
    model.file_metadata = {"config": json.dumps({"transformer": {"text_dim": 768}})}
    return model


def recent(module: str, name: str, **config: Any) -> Any:
    """A class that older hosts lack, and so is imported only when it is needed."""
    return getattr(importlib.import_module(f"comfy.ldm.{module}"), name)(**config, **BUILD)


def flux2(width: int, double: int, single: int, context: int) -> Any:
    return comfy.ldm.flux.model.Flux(
        in_channels=128,
        out_channels=128,
        vec_in_dim=None,
        context_in_dim=context,
        hidden_size=width,
        mlp_ratio=3.0,
        num_heads=width // 128,
        depth=double,
        depth_single_blocks=single,
        axes_dim=[32] * 4,
        theta=2000,
        patch_size=1,
        qkv_bias=False,
        guidance_embed=False,
        txt_ids_dims=[3],
        global_modulation=True,
        mlp_silu_act=True,
        ops_bias=False,
        **BUILD,
    )


def z_image(width: int, layers: int, context: int) -> Any:
    sizes = {"dim": width, "n_layers": layers, "n_heads": width // 128, "cap_feat_dim": context}
    fixed = {"in_channels": 16, "qk_norm": True, "axes_dims": [32, 48, 48], "ffn_dim_multiplier": 8 / 3}
    return recent(
        "lumina.model", "NextDiT", z_image_modulation=True, pad_tokens_multiple=32, **sizes, **fixed
    )


def lumina2() -> Any:
    sizes = {"dim": 2304, "n_layers": 8, "n_heads": 24, "n_kv_heads": 8, "cap_feat_dim": 2304}
    return recent("lumina.model", "NextDiT", in_channels=16, qk_norm=True, axes_dims=[32] * 3, **sizes)


def kandinsky5() -> Any:
    """The one for pictures."""
    sizes = {"model_dim": 2560, "ff_dim": 10240, "visual_embed_dim": 64, "num_visual_blocks": 8}
    return recent("kandinsky5.model", "Kandinsky5", axes_dims=(32, 48, 48), **sizes)


def cosmos() -> Any:
    """Predict 2 at the width that Anima has too."""
    sizes = {"model_channels": 2048, "num_heads": 16, "num_blocks": 8, "in_channels": 16, "out_channels": 16}
    grid = {"max_img_h": 240, "max_img_w": 240, "max_frames": 128, "patch_spatial": 2, "patch_temporal": 1}
    return recent(
        "cosmos.predict2", "MiniTrainDIT", pos_emb_cls="rope3d", use_adaln_lora=True, **sizes, **grid
    )


def ltx(heads: int, layers: int, connector_layers: int) -> Any:
    """LTX-2.3. The host reads all of this from the file's metadata."""
    config = {
        "num_layers": layers,
        "num_attention_heads": heads,
        "attention_head_dim": 128,
        "cross_attention_dim": 128 * heads,
        "audio_num_attention_heads": heads,
        "audio_attention_head_dim": 64,
        "audio_cross_attention_dim": 64 * heads,
        "connector_num_layers": connector_layers,
        "connector_num_attention_heads": heads,
        "audio_connector_attention_head_dim": 64,
        "connector_apply_gated_attention": True,
        "caption_proj_before_connector": True,
        "caption_projection_first_linear": False,
        "apply_gated_attention": True,
        "cross_attention_adaln": True,
        "causal_temporal_positioning": True,
        "use_middle_indices_grid": True,
        "av_ca_timestep_scale_multiplier": 1000.0,
        "rope_type": "split",
        "frequencies_precision": "float64",
    }
    model = recent("lightricks.av_model", "LTXAVModel", **config)
    model.file_metadata = {"config": json.dumps({"transformer": config})}
    return model


# The form that people run, of 20 GB in int8: a table of eight curves stands in for the time embedder.
h3 = partial(recent, "minimax.model", "MiniMaxH3Model", adaln_curve_grid=1025, time_embed_dim=8)
krea2 = partial(recent, "krea2.model", "SingleStreamDiT")
qwen_image = partial(comfy.ldm.qwen_image.model.QwenImageTransformer2DModel, **BUILD)


def sd_unet(levels: int, cls: Any = unet.UNetModel, **config: Any) -> Any:
    """By default every level stays 320 wide: the host detects these models by depth, not by width."""
    config = {"channel_mult": [1] * levels, "transformer_depth_middle": 1, **config}
    return cls(
        image_size=32,
        in_channels=4,
        out_channels=4,
        model_channels=320,
        use_spatial_transformer=True,
        legacy=False,
        **config,
        **BUILD,
    )


def sd15_tiny(**more: Any) -> Any:
    depths = {"transformer_depth": [1, 1], "transformer_depth_output": [1] * 4}
    return sd_unet(2, num_res_blocks=[1, 1], context_dim=768, num_heads=8, **depths, **more)


def sdxl(**sizes: Any) -> Any:
    return sd_unet(
        3,
        num_res_blocks=[2, 2, 2],
        transformer_depth=[0, 0, 2, 2, 10, 10],
        context_dim=2048,
        num_head_channels=64,
        use_linear_in_transformer=True,
        num_classes="sequential",
        adm_in_channels=2816,
        **sizes,
    )


def ltx_upsampler(width: int, blocks: int) -> Any:
    config = {"in_channels": 128, "mid_channels": width, "num_blocks_per_stage": blocks, "dims": 3}
    cls = importlib.import_module("comfy.ldm.lightricks.latent_upsampler").LatentUpsampler
    model = cls.from_config(config, BUILD["operations"])
    model.file_metadata = {"config": json.dumps(config)}
    return model


def uni3c_for_wan_tiny() -> Any:
    sizes = dict.fromkeys(("conv_out_dim", "dim", "ffn_dim", "time_embed_dim", "out_proj_dim"), 256)
    return recent("wan.uni3c", "WanUni3CControlnet", num_layers=2, mid_channels=32, **sizes)


def text_encoder(cls: Any, config: str | None) -> Any:
    return cls(json.loads((COMFY / config).read_text()) if config else {}, *BUILD.values())


def qwen3_vl_4b() -> Any:
    """Under Transformers' names, by which the host knows it."""
    cls = importlib.import_module("comfy.text_encoders.qwen3vl").Qwen3VL
    whole = text_encoder(type("Small", (cls,), {"model_type": "qwen3vl_4b"}), None)
    parts = torch.nn.ModuleDict({"language_model": whole.model, "visual": whole.visual})
    return torch.nn.ModuleDict({"model": parts})


def qwen3_vl_32b() -> Any:
    """H3's encoder, which ends after 50 layers."""
    return text_encoder(importlib.import_module("comfy.text_encoders.minimax").MiniMaxQwen3VL, None)


def ltx_text_projection() -> Any:
    """From all of Gemma 3's hidden states. It lies in LTX's checkpoint."""
    cls = importlib.import_module("comfy.text_encoders.lt").DualLinearProjection
    return cls(3840 * 49, 4096, 2048, **BUILD)


def gemma4_e2b() -> Any:
    """Without its towers for pictures and sound."""
    gemma4 = importlib.import_module("comfy.text_encoders.gemma4")
    return torch.nn.ModuleDict({"model": text_encoder(gemma4.Gemma4_E2B, None).model})


# The host fixes the sizes of all text encoders, and the widths of Z-Image and Qwen-Image. Their `shallow`
# forms are the smallest that it detects by itself; the `tiny` ones need probe_nodes/narrow_models.py.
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
    "wan_for_clip_l": wan_for_clip_l,
    "flux2_klein": partial(flux2, 3072, 5, 20, 7680),
    "flux2_tiny": partial(flux2, 256, 2, 2, 768),
    "z_image": partial(z_image, 3840, 30, 2560),
    "z_image_short": partial(z_image, 3840, 6, 2560),
    "z_image_shallow": partial(z_image, 3840, 2, 2560),
    "z_image_tiny": partial(z_image, 256, 2, 768),
    "krea2": krea2,
    "krea2_tiny": partial(krea2, features=512, heads=4, kvheads=2, layers=2, txtdim=320, txtlayers=3),
    "qwen_image": qwen_image,
    "qwen_image_shallow": partial(qwen_image, num_layers=1),
    "qwen_image_tiny": partial(qwen_image, num_layers=2, num_attention_heads=2, joint_attention_dim=768),
    "h3": h3,
    # As in the full model, attention is wider than the stream.
    "h3_tiny": partial(
        h3,
        hidden_size=256,
        num_layers=2,
        token_refiner_num_layers=1,
        num_attention_heads=4,
        ffn_hidden_size=768,
        text_dim=768,
    ),
    "ltx": partial(ltx, 32, 48, 8),
    "ltx_tiny": partial(ltx, 4, 2, 1),
    # At full width, with only their first blocks.
    "flux_cut": partial(flux, 3072, 2, 4, 4096),
    "flux2_cut": partial(flux2, 3072, 1, 4, 7680),
    "krea2_cut": partial(krea2, layers=4),
    "qwen_image_cut": partial(qwen_image, num_layers=4),
    "wan_cut": partial(wan, 5120, 13824, 2),
    "h3_cut": partial(h3, num_layers=2, token_refiner_num_layers=1),
    "ltx_cut": partial(ltx, 32, 2, 1),
    "ideogram4_cut": partial(recent, "ideogram4.model", "Ideogram4Transformer2DModel", num_layers=6),
    "joyimage_cut": partial(recent, "joyimage.model", "JoyImageTransformer3DModel", num_layers=6),
    "kandinsky5_cut": kandinsky5,
    "cosmos_cut": cosmos,
    "vace_cut": partial(wan, 5120, 13824, 2, comfy.ldm.wan.model.VaceWanModel, vace_layers=1, vace_in_dim=96),
    "lumina2_cut": lumina2,
    "ernie": partial(recent, "ernie.model", "ErnieImageModel"),
    "sd15_tiny": sd15_tiny,
    "controlnet_sd15_tiny": partial(sd15_tiny, cls=comfy.cldm.cldm.ControlNet, hint_channels=3),
    "sdxl": partial(
        sdxl,
        channel_mult=[1, 2, 4],
        transformer_depth_middle=10,
        transformer_depth_output=[0, 0, 0, 2, 2, 2, 10, 10, 10],
    ),
    "sdxl_narrow": partial(sdxl, transformer_depth_output=[0, 0, 0, 1, 1, 1, 1, 1, 1]),
    "clip_l": partial(text_encoder, comfy.clip_model.CLIPTextModel, "sd1_clip_config.json"),
    "t5_base": partial(text_encoder, comfy.text_encoders.t5.T5, "text_encoders/t5_config_base.json"),
    "t5_xxl": partial(text_encoder, comfy.text_encoders.t5.T5, "text_encoders/t5_config_xxl.json"),
    "qwen3_06b": partial(text_encoder, comfy.text_encoders.llama.Qwen3_06B, None),
    "qwen3_4b": partial(text_encoder, comfy.text_encoders.llama.Qwen3_4B, None),
    "gemma4_e2b": gemma4_e2b,
    "umt5_xxl": partial(text_encoder, comfy.text_encoders.t5.T5, "text_encoders/umt5_config_xxl.json"),
    "gemma3_12b": partial(text_encoder, comfy.text_encoders.llama.Gemma3_12B, None),
    "qwen3_vl_4b": qwen3_vl_4b,
    "qwen3_vl_32b": qwen3_vl_32b,
    "ltx_text_projection": ltx_text_projection,
    "upsampler_ltx": partial(ltx_upsampler, 1024, 4),
    "upsampler_ltx_tiny": partial(ltx_upsampler, 64, 1),
    "patch_uni3c_tiny": uni3c_for_wan_tiny,
    **VAES["ARCHITECTURES"],
}


def role_of(module: torch.nn.Module, name: str, tensor: torch.Tensor) -> str:
    if name in BUFFER_ROLES:
        return BUFFER_ROLES[name]
    # Krea 2's own parameters, the scales of its norms too, are added to something.
    if "scale_shift_table" in name or type(module).__module__ == "comfy.ldm.krea2.model":
        return "table"
    if name in ("cap_pad_token", "x_pad_token", "learnable_registers"):
        return "embedding"
    if name != "bias" and tensor.ndim == 1:
        return "norm"
    if name == "weight":
        if isinstance(module, torch.nn.Embedding):
            return "embedding"
        return "linear" if tensor.ndim == 2 else "conv"
    return "offset"


def file_key(path: str, name: str) -> str:
    # Flux's files call these `scale`, and the host knows a Flux ControlNet by that.
    return (
        f"{path}.scale"
        if path.endswith((".norm.query_norm", ".norm.key_norm"))
        else f"{path}.{name}".lstrip(".")
    )


def stored(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    buffers = [(name, tensor) for name, tensor in module.named_buffers(recurse=False) if name in BUFFER_ROLES]
    return [*module.named_parameters(recurse=False), *buffers]


def describe(build: Callable[[], torch.nn.Module]) -> dict[str, Any]:
    with torch.device("meta"):
        model = build()
    tensors = getattr(model, "file_tensors", None) or {
        file_key(path, name): (role_of(module, name, tensor), list(tensor.shape))
        for path, module in model.named_modules()
        for name, tensor in stored(module)
    }
    return {"tensors": tensors, "metadata": getattr(model, "file_metadata", {})}


if __name__ == "__main__":
    descriptions = {}
    for architecture, build in ARCHITECTURES.items():
        with suppress(ModuleNotFoundError):
            descriptions[architecture] = describe(build)
    print(json.dumps(descriptions))
