"""Measuring nodes that the harness installs beside the pack. They treat stock and paged models alike."""

from __future__ import annotations

import uuid
from pathlib import Path
from typing import Any

import comfy.samplers
import folder_paths
import safetensors.torch
import torch

from . import (  # noqa: F401  (they register their nodes)
    for_attention,
    for_blocks,
    for_compiling,
    for_decoders,
    for_prompts,
    for_tests,
    generation,
    kitchen_sparse,
    narrow_models,
    narrow_vaes,
    slices,
    small_writers,
)
from .probe import ANY, COUNT, NONCE, Probe
from .timing import timed_euler

# A SAMPLER has no output of its own, so its report waits here for ProbeTiming.
_last_report: dict[str, Any] = {}


class ProbeConditioning(Probe):
    INPUTS = {"seed": COUNT, "tokens": COUNT, "context_dim": COUNT, "pooled_dim": COUNT}
    RETURN_TYPES = ("CONDITIONING",)

    def run(self, seed: int, tokens: int, context_dim: int, pooled_dim: int) -> tuple[Any]:
        generator = torch.Generator().manual_seed(seed)
        context = torch.randn(1, tokens, context_dim, generator=generator)
        pooled = torch.randn(1, pooled_dim, generator=generator)
        # LTX-2.3's text encoder sets this flag, which makes the model run its connectors. Others ignore it.
        return ([[context, {"pooled_output": pooled, "unprocessed_ltxav_embeds": True}]],)


class ProbeEmptyLTXAudio(Probe):
    """The stock node needs an audio VAE to tell it this shape. At 25 frames a second, each has one latent."""

    INPUTS = {"frames": COUNT, "batch": COUNT}
    RETURN_TYPES = ("LATENT",)

    def run(self, frames: int, batch: int) -> tuple[Any]:
        return ({"samples": torch.zeros(batch, 8, frames, 16)},)


class ProbeRandomLatent(Probe):
    INPUTS = {"shape": ("STRING", {}), "seed": COUNT}
    RETURN_TYPES = ("LATENT",)

    def run(self, shape: str, seed: int) -> tuple[Any]:
        generator = torch.Generator().manual_seed(seed)
        return ({"samples": torch.randn(*map(int, shape.split()), generator=generator)},)


class ProbeRerun(Probe):
    INPUTS = {"value": ANY, "nonce": NONCE}
    RETURN_TYPES = ("*",)

    def run(self, value: Any, nonce: str) -> tuple[Any]:
        return (value,)


class ProbeIdle(Probe):
    INPUTS = {"nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, nonce: str) -> tuple[()]:
        return ()


class ProbeRecord(Probe):
    INPUTS = {"value": ANY}
    OUTPUT_NODE = True

    def run(self, value: Any) -> dict[str, Any]:
        if isinstance(value, dict):  # a latent
            value = value["samples"]
            if value.is_nested:
                value = torch.cat([stream.flatten(1) for stream in value.unbind()], dim=1)
        elif isinstance(value, list):  # a conditioning
            value = value[0][0]
        path = Path(folder_paths.get_output_directory()) / f"{uuid.uuid4().hex}.recorded"
        path.parent.mkdir(exist_ok=True)
        safetensors.torch.save_file({"value": value.cpu().contiguous()}, path)
        return {"ui": {"recorded": [path.name]}}


class ProbeTimedEuler(Probe):
    INPUTS = {"profile": ("BOOLEAN", {}), "trace": ("BOOLEAN", {}), "multiprocessors": COUNT}
    RETURN_TYPES = ("SAMPLER",)

    def run(self, **options: int) -> tuple[Any]:
        return (comfy.samplers.KSAMPLER(timed_euler, {**options, "report": _last_report}),)


class ProbeTiming(Probe):
    INPUTS = {"after": ANY}
    OUTPUT_NODE = True

    def run(self, after: Any) -> dict[str, Any]:
        return {"ui": {"timing": [dict(_last_report)]}}


NODE_CLASS_MAPPINGS = {node.__name__: node for node in Probe.__subclasses__()}
