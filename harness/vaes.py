"""The VAEs among the architectures, from ComfyUI's own classes, and the latents that they take.

`ModelFolder.model("vae_wan21")` writes one, and `model("vae_h3", "int8_convrot")` H3's in int8. Each has a
`_tiny` form. Those of Wan 2.2 and H3, whose sizes the host fixes, need probe_nodes/narrow_vaes.py.
Only architectures.py, which has ComfyUI on its path, calls the builders.
"""

from __future__ import annotations

import importlib
import json
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch


class Latent(NamedTuple):
    channels: int
    #: The pixels along a side of one of its cells.
    scale: int
    #: The frames in each of its own after the first. 0 for a picture.
    period: int = 0


LATENTS = {
    "vae_flux": Latent(16, 8),
    "vae_sd": Latent(4, 8),
    "vae_sdxl": Latent(4, 8),
    "vae_wan21": Latent(16, 8, 4),
    "vae_wan22": Latent(48, 16, 4),
    "vae_ltx2": Latent(128, 32, 8),
    "vae_h3": Latent(24, 16, 4),
}
# H3's two scales are gains on whole branches. At 1, its 36 blocks would leave a stream of size 8.
_ROLES = {"gamma": "norm", "std-of-means": "norm", "latents_std": "norm", "register_tokens": "embedding"}
_ROLES |= {"scale1": "table", "scale2": "table"}


def latent_shape(name: str, width: int, height: int, frames: int = 1, batch: int = 1) -> tuple[int, ...]:
    """For 1 + 4n frames of Wan, 1 + 8n of LTX, and 1 or 5 + 17n of H3."""
    name = name.removesuffix("_tiny")
    channels, scale, period = LATENTS[name]
    length = [1 + (frames - 1) // period] if period else []
    if name == "vae_h3" and frames > 1:
        length = [2 + (frames - 5) // 17 * 5]
    return batch, channels, *length, height // scale, width // scale


def _host(module: str) -> Any:
    return importlib.import_module(f"comfy.ldm.{module}")


def _role(name: str, tensor: torch.Tensor) -> str:
    leaf = name.rpartition(".")[2]
    if leaf == "weight":
        return {1: "norm", 2: "linear"}.get(tensor.ndim, "conv")
    return _ROLES.get(leaf, "offset")


def _described(model: Any, **metadata: Any) -> Any:
    model.file_tensors = {
        name: (_role(name, each), list(each.shape)) for name, each in model.state_dict().items()
    }
    model.file_metadata = {key: json.dumps(value) for key, value in metadata.items() if value}
    return model


def autoencoder(latent_channels: int, decoder_width: int = 128, has_quant_convs: bool = False) -> Any:
    """The host reads the decoder's width from the file, and fixes the encoder's."""
    config = {"ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": []}
    config |= {"in_channels": 3, "out_ch": 3, "resolution": 256, "z_channels": latent_channels}
    config |= {"double_z": True}
    of_decoder, parts = config | {"ch": decoder_width}, _host("modules.diffusionmodules.model")
    if has_quant_convs:
        whole = _host("models.autoencoder").AutoencoderKL
        return _described(whole(ddconfig=config, decoder_ddconfig=of_decoder, embed_dim=latent_channels))
    halves = {"encoder": parts.Encoder(**config), "decoder": parts.Decoder(**of_decoder)}
    return _described(torch.nn.ModuleDict(halves))


def wan21(width: int) -> Any:
    return _described(_host("wan.vae").WanVAE(dim=width, z_dim=16, temperal_downsample=[False, True, True]))


def wan22(**sizes: int) -> Any:
    model = _host("wan.vae2_2").WanVAE(z_dim=48, temperal_downsample=[False, True, True], **sizes)
    return _described(model, narrow_wan22=sizes)


def ltx2(width: int = 128, layers: int | None = None) -> Any:
    """The host reads all of this from the file's metadata. Unlike LTX 0.9.5's, it draws no noise."""
    cls = _host("lightricks.vae.causal_video_autoencoder").VideoVAE
    config = cls.get_default_config(None, 2) | {"timestep_conditioning": False}
    config |= {"encoder_base_channels": width, "decoder_base_channels": width}
    for kind, block in (*config["encoder_blocks"], *config["decoder_blocks"]):
        if kind == "res_x" and layers:
            block["num_layers"] = layers
    return _described(cls(config=config), config={"vae": config})


def h3(encoder_width: int = 128, **of_decoder: int) -> Any:
    module = _host("minimax.vae")
    model = module.MiniMaxH3VideoVAE(ch=encoder_width)
    model.decoder = module.ViT3DDecoder(**of_decoder)
    return _described(model, narrow_h3=of_decoder and {"ch": encoder_width, "decoder": of_decoder})


ARCHITECTURES: dict[str, Callable[[], torch.nn.Module]] = {
    "vae_flux": partial(autoencoder, 16),
    "vae_flux_tiny": partial(autoencoder, 16, 32),
    "vae_sd": partial(autoencoder, 4),
    "vae_sdxl": partial(autoencoder, 4, has_quant_convs=True),
    "vae_sdxl_tiny": partial(autoencoder, 4, 32, has_quant_convs=True),
    "vae_wan21": partial(wan21, 96),
    "vae_wan21_tiny": partial(wan21, 16),
    "vae_wan22": wan22,
    "vae_wan22_tiny": partial(wan22, dim=16, dec_dim=16),
    "vae_ltx2": ltx2,
    "vae_ltx2_tiny": partial(ltx2, 16, 1),
    "vae_h3": h3,
    "vae_h3_tiny": partial(h3, 32, num_layers=2, heads=4),
}
