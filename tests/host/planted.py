"""Plants what troubles int8 attention in the weights of a miniature's first block.

One kind of token, the text or the audio, is *marked*: its first channel is massive, and so its values are
next to nothing. The block's modulation hides that channel until the sigma falls below an edge. From then on
the marked tokens are sinks, for a share of all queries or for their own alone.
"""

import math
from typing import NamedTuple

import torch

HEAD = 128
MASSIVE = 4000
# The sine of this channel of a timestep's embedding is that of the sigma itself.
SINE_OF_SIGMA = 128 + 96


class Stream(NamedTuple):
    """Views of the weights that make one stream's q, k and v, and the gain of its keys' norm."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    key_gain: torch.Tensor


def planted(architecture, tensors, trouble, edge):
    """`trouble` is "sink" for quiet rows all over, or "text" or "audio" for bad rows in that kind alone."""
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    streams = PLANTERS[architecture](tensors, edge, "audio" if trouble == "audio" else "text")
    last = slice(HEAD - 1, None, HEAD)  # of each head's channels, rope turns this one least
    for q, k, v, key_gain in streams:
        q[:, 0] = k[:, 0] = v[:, 0] = q[last] = k[last] = 0
        v[:, 1:] -= v[:, 1:].mean(1, keepdim=True)  # a layer norm spreads the mark over the other channels
        k[last, 0], key_gain[-1] = 4, 3
        if trouble == "sink":
            q[last, 1] = 3
        else:
            q[last, 0] = 4
    return tensors


def _clear(tensors, rows, *layers):
    for layer in layers:
        tensors[f"{layer}.weight"][rows] = tensors[f"{layer}.bias"][rows] = 0


def _mark(tensors, marked, *others):
    _clear(tensors, 0, marked, *others)
    tensors[f"{marked}.bias"][0] = MASSIVE


def _ramp(tensors, first, second, edge):
    """The first channel of the timestep's vector is zero above the edge, and grows below it."""
    _clear(tensors, 0, first, second)
    tensors[f"{first}.weight"][0, SINE_OF_SIGMA], tensors[f"{first}.bias"][0] = -400, 400 * math.sin(edge)
    tensors[f"{second}.weight"][:, 0] = 0
    tensors[f"{second}.weight"][0, 0] = 1 / 8


def _modulate(tensors, layer, scale, shift):
    """The scale and the shift before attention begin at these rows. All but the first scale become zero."""
    _clear(tensors, slice(min(scale, shift), max(scale, shift) + abs(scale - shift)), layer)
    tensors[f"{layer}.weight"][scale, 0], tensors[f"{layer}.bias"][scale] = 1, -1


def _ignore_ramp(tensors, *endings):
    for key in (key for key in tensors if key.endswith(endings)):
        tensors[key][:, 0] = 0


def _flux(tensors, edge, _kind):
    _mark(tensors, "txt_in", "img_in")
    _ramp(tensors, "time_in.in_layer", "time_in.out_layer", edge)
    _clear(tensors, 0, "guidance_in.out_layer", "vector_in.out_layer")
    _ignore_ramp(tensors, ".lin.weight", "adaLN_modulation.1.weight")
    for name in ("double_blocks.0.txt", "double_blocks.0.img"):
        _modulate(tensors, f"{name}_mod.lin", scale=256, shift=0)
        yield Stream(
            *tensors[f"{name}_attn.qkv.weight"].chunk(3), tensors[f"{name}_attn.norm.key_norm.scale"]
        )


def _qwen_image(tensors, edge, _kind):
    _mark(tensors, "txt_in", "img_in")
    _ramp(tensors, *(f"time_text_embed.timestep_embedder.linear_{number}" for number in (1, 2)), edge)
    _ignore_ramp(tensors, "_mod.1.weight", "norm_out.linear.weight")
    for stream, layer, norm in (("txt", "add_{}_proj", "norm_added_k"), ("img", "to_{}", "norm_k")):
        _modulate(tensors, f"transformer_blocks.0.{stream}_mod.1", scale=256, shift=0)
        parts = (*map(layer.format, "qkv"), norm)
        yield Stream(*(tensors[f"transformer_blocks.0.attn.{part}.weight"] for part in parts))


def _krea2(tensors, edge, _kind):
    """Its blocks share one modulation, so the second is made blind to the mark."""
    _mark(tensors, "txtmlp.3", "first")
    _ramp(tensors, "tmlp.0", "tmlp.2", edge)
    _ignore_ramp(tensors, "tproj.1.weight")
    _modulate(tensors, "tproj.1", scale=0, shift=512)
    tensors["blocks.0.mod.lin"][:1024] = 0
    tensors["blocks.1.prenorm.scale"][0] = -1
    layers = (tensors[f"blocks.0.attn.w{part}.weight"] for part in "qkv")
    yield Stream(*layers, tensors["blocks.0.attn.qknorm.knorm.scale"])


def _h3(tensors, edge, kind):
    """Its modulations read a table by 1 - sigma, and the audio's sigma runs ahead of the video's."""
    layers = {"text": "condition_proj", "audio": "audio_patch_proj", "video": "video_patch_proj"}
    _mark(tensors, layers.pop(kind), *layers.values())
    if kind == "audio" and edge < 1:
        edge = edge / (4 - 3 * edge)
    table = tensors["adaln_t_table"]
    table[:, 0] = torch.linspace(1, 0, len(table)) < edge
    _ignore_ramp(tensors, "adaln_proj.linear.weight")
    for first in range(0, 3 * 6 * 256, 6 * 256):
        _modulate(tensors, "blocks.0.adaln_proj.linear", scale=first + 256, shift=first)
    yield Stream(*tensors["blocks.0.attn.qkv_proj.weight"].chunk(3), tensors["blocks.0.attn.k_norm.weight"])


PLANTERS = {"flux_tiny": _flux, "qwen_image_tiny": _qwen_image, "krea2_tiny": _krea2, "h3_tiny": _h3}
