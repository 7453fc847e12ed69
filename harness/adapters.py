"""Writes LoRAs and their relatives with seeded random weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import safetensors.torch
import torch

from .checkpoints import ModelFolder, Parameter, seeded_normal

# Each adapter changes a weight by about this share of its size: plain to see, and far from noise.
CHANGE = 0.25

Draw = Callable[..., torch.Tensor]  # draw(label, *shape): standard normal values
Tensors = dict[str, torch.Tensor]


def _lora(draw: Draw, shape: tuple[int, ...], rank: int) -> Tensors:
    rows, *inner = shape
    return {
        "lora_down.weight": draw("down", rank, *inner) / math.sqrt(math.prod(inner)),
        "lora_up.weight": draw("up", rows, rank, *[1] * (len(inner) - 1)) * (2 * CHANGE / math.sqrt(rank)),
        "alpha": torch.tensor(rank / 2),  # not the rank, so that a loader that ignores it is caught
    }


def _dora(draw: Draw, shape: tuple[int, ...], rank: int) -> Tensors:
    return {**_lora(draw, shape, rank), "dora_scale": 1 + draw("scale", shape[0], 1) / 10}


def _dora_by_columns(draw: Draw, shape: tuple[int, ...], rank: int) -> Tensors:
    length = math.sqrt(shape[0] / shape[1])
    return {**_lora(draw, shape, rank), "dora_scale": length * (1 + draw("scale", 1, shape[1]) / 10)}


def _lokr(draw: Draw, shape: tuple[int, ...], rank: int) -> Tensors:
    rows, columns = shape
    large = draw("w2", rows // 8, columns // 4) * (CHANGE / math.sqrt(columns))
    return {"lokr_w1": draw("w1", 8, 4), "lokr_w2": large}


def _loha(draw: Draw, shape: tuple[int, ...], rank: int) -> Tensors:
    rows, columns = shape
    return {
        "hada_w1_a": draw("1a", rows, rank) / math.sqrt(rank),
        "hada_w1_b": draw("1b", rank, columns) / math.sqrt(columns),
        "hada_w2_a": draw("2a", rows, rank) / math.sqrt(rank),
        "hada_w2_b": draw("2b", rank, columns) * CHANGE,
    }


def _oft(draw: Draw, shape: tuple[int, ...], rank: int) -> Tensors:
    return {"oft_blocks": draw("blocks", shape[0] // rank, rank, rank) * (CHANGE / math.sqrt(8 * rank))}


def _diff(draw: Draw, shape: tuple[int, ...], rank: int) -> Tensors:
    return {"diff": draw("diff", *shape) * (CHANGE / math.sqrt(shape[1]))}


def _bias_diff(draw: Draw, shape: tuple[int, ...], rank: int) -> Tensors:
    return {"diff_b": draw("bias", shape[0]) * CHANGE}


_KINDS = {
    "lora": _lora,
    "qkv_slices": _lora,
    "conv": _lora,
    "locon": _lora,
    "dora": _dora,
    "dora_by_columns": _dora_by_columns,
    "dora_slices": _dora,
    "lokr": _lokr,
    "loha": _loha,
    "oft": _oft,
    "diff": _diff,
    "bias_diff": _bias_diff,
}


def _targets(parameters: list[Parameter], kind: str, prefix: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    for parameter in parameters:
        layer = parameter.name.removesuffix(".weight")
        if kind.endswith("_slices"):
            yield from _flux_slices(layer, parameter.shape)
        elif kind in ("conv", "locon") if parameter.role == "conv" else parameter.in_block and kind != "conv":
            yield prefix + layer, parameter.shape


def _flux_slices(layer: str, shape: tuple[int, ...]) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Diffusers' names for parts of Flux's fused layers. Keys are left out, so that the slices have a gap."""
    if layer.endswith(("img_attn.qkv", "linear1")):
        stack, index = layer.split(".")[:2]
        blocks = "transformer_blocks" if stack == "double_blocks" else "single_transformer_blocks"
        for part in ("to_q", "to_v"):
            yield f"transformer.{blocks}.{index}.attn.{part}", (shape[1], shape[1])


def write_adapter(
    models: ModelFolder,
    architecture: str,
    kind: str = "lora",
    *,
    rank: int = 8,
    seed: int = 0,
    prefix: str = "diffusion_model.",
) -> str:
    """Writes an adapter for every Linear in the blocks, unless it is there, and returns its name in the menu.

    The kinds "conv" and "qkv_slices" are LoRAs on the convolutions and on parts of Flux's fused layers.
    "locon" is a LoRA on both the linear layers and the convolutions.
    A text encoder's `prefix` is like "text_encoders.t5base.transformer.".
    """
    path = models.root / "loras" / f"{architecture}-{kind}{rank}-{seed}.safetensors"
    if path.exists():
        return path.name
    tensors = {}
    for layer, shape in _targets(models.parameters(architecture), kind, prefix):

        def draw(label: str, *size: int, layer: str = layer) -> torch.Tensor:
            return seeded_normal(f"{layer}.{label}", size, seed, models.device)

        for suffix, tensor in _KINDS[kind](draw, shape, rank).items():
            tensors[f"{layer}.{suffix}"] = tensor.bfloat16().cpu()
    safetensors.torch.save_file(tensors, path)
    return path.name
