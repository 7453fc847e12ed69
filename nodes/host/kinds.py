"""What differs between the kinds of model that are paged. Imports nothing of the host."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .step import tiles


@dataclass(frozen=True, eq=False)
class ModelKind:
    #: As messages and the statistics give it.
    name: str
    #: The model's methods, each call of which is one step. A model need not have them all.
    entries: tuple[str, ...]
    #: The type that a model computes in.
    dtype: Callable[[Any], torch.dtype]
    #: `estimate(model, entry, first input)`: a step's activations in bytes, until they have been measured.
    estimate: Callable[[Any, str, Any], int]
    #: What `matmul=auto` stands for.
    auto_matmul: str = "auto"
    #: Whether `matmul=fast` may take its float layers through int8.
    rounds_floats: bool = True
    #: The node that sets its limits. Advice after a prompt is given only for kinds that have one.
    watermark_node: str | None = None

    def __deepcopy__(self, _memo: Any) -> ModelKind:
        return self


def _of_a_text(model: Any, _entry: str, tokens: Any) -> int:
    estimator = getattr(model, "memory_estimation_function", None)
    return int(estimator(tokens, device=model.paging.paged.device)) if estimator and tokens else 0


def _dtype_of_layers(model: Any) -> torch.dtype:
    """The host has cast such a model whole, and gives it inputs of that type."""
    dtype: torch.dtype = next(each.weight.dtype for each in model.modules() if hasattr(each, "adoption"))
    return dtype if dtype.itemsize > 1 else torch.bfloat16


def _of_frames(model: Any, entry: str, x: Any) -> int:
    if entry.startswith("decode") and tiles.are_decoded_by(model):
        return tiles.estimate(model, x)
    estimator = model.paged_estimators[entry.removesuffix("_tiled")]
    return int(estimator(x.shape, x.dtype) * len(x) * _SHARE_OF_THE_HOSTS_ESTIMATE)


# The host's estimate for a VAE is what it keeps free to be safe. Fused decoders peak at a third to a half of
# it, and one that needs more than it was left frees pages as it goes.
_SHARE_OF_THE_HOSTS_ESTIMATE = 0.5

DIFFUSION_MODEL = ModelKind(
    "diffusion model",
    ("apply_model",),
    dtype=lambda model: model.get_dtype_inference(),
    estimate=lambda model, _entry, x: int(model.memory_required(x.shape)),
    watermark_node="SetVRAMWatermark",
)
# Like stock, a text encoder computes in f32 and leaves its activations alone.
TEXT_ENCODER = ModelKind(
    "text encoder",
    ("encode_token_weights", "generate"),
    dtype=lambda _model: torch.float32,
    estimate=_of_a_text,
    auto_matmul="exact",
    rounds_floats=False,
    watermark_node="SetCLIPWatermark",
)
VAE = ModelKind("VAE", ("decode", "encode", "decode_tiled", "encode_tiled"), _dtype_of_layers, _of_frames)
# Their estimates are rough: the host's for a diffusion model of that size, and 8 of the widest tensor.
CONTROLNET = ModelKind(
    "ControlNet",
    ("forward",),
    dtype=lambda model: model.paged_dtype,
    estimate=lambda _model, _entry, x: x.numel() // x.shape[1] * (40 << 10),
    rounds_floats=False,
)
UPSAMPLER = ModelKind(
    "latent upsampler",
    ("forward",),
    _dtype_of_layers,
    lambda _model, _entry, x: x.nbytes * 256,
    rounds_floats=False,
)
# It has no call of its own. Its steps are those of the diffusion model that it patches.
MODEL_PATCH = ModelKind("model patch", (), _dtype_of_layers, lambda *_: 0, rounds_floats=False)
