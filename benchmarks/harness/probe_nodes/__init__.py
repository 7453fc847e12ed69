"""Measuring nodes that the harness installs beside the pack. They treat stock and paged models alike."""

from __future__ import annotations

import json
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import comfy.samplers
import folder_paths
import safetensors.torch
import torch

from .timing import timed_euler

Input = tuple[str, dict[str, Any]]
ANY: Input = ("*", {})
NONCE: Input = ("STRING", {})
COUNT: Input = ("INT", {"min": 0, "max": 2**31})

# A SAMPLER has no output of its own, so its report waits here for ProbeTiming.
_last_report: dict[str, Any] = {}


class _Probe:
    CATEGORY = "probe"
    FUNCTION = "run"
    RETURN_TYPES: tuple[str, ...] = ()
    INPUTS: dict[str, Input]

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": cls.INPUTS}


class ProbeConditioning(_Probe):
    INPUTS = {"seed": COUNT, "tokens": COUNT, "context_dim": COUNT, "pooled_dim": COUNT}
    RETURN_TYPES = ("CONDITIONING",)

    def run(self, seed: int, tokens: int, context_dim: int, pooled_dim: int) -> tuple[Any]:
        generator = torch.Generator().manual_seed(seed)
        context = torch.randn(1, tokens, context_dim, generator=generator)
        return ([[context, {"pooled_output": torch.randn(1, pooled_dim, generator=generator)}]],)


class ProbeRerun(_Probe):
    INPUTS = {"value": ANY, "nonce": NONCE}
    RETURN_TYPES = ("*",)

    def run(self, value: Any, nonce: str) -> tuple[Any]:
        return (value,)


class ProbeIdle(_Probe):
    INPUTS = {"nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, nonce: str) -> tuple[()]:
        return ()


class ProbeRecord(_Probe):
    INPUTS = {"value": ANY}
    OUTPUT_NODE = True

    def run(self, value: Any) -> dict[str, Any]:
        if isinstance(value, dict):  # a latent
            value = value["samples"]
        elif isinstance(value, list):  # a conditioning
            value = value[0][0]
        path = Path(folder_paths.get_output_directory()) / f"{uuid.uuid4().hex}.recorded"
        path.parent.mkdir(exist_ok=True)
        safetensors.torch.save_file({"value": value.cpu().contiguous()}, path)
        return {"ui": {"recorded": [path.name]}}


class ProbeTimedEuler(_Probe):
    INPUTS = {"profile": ("BOOLEAN", {})}
    RETURN_TYPES = ("SAMPLER",)

    def run(self, profile: bool) -> tuple[Any]:
        return (comfy.samplers.KSAMPLER(timed_euler, {"profile": profile, "report": _last_report}),)


class ProbeTiming(_Probe):
    INPUTS = {"after": ANY}
    OUTPUT_NODE = True

    def run(self, after: Any) -> dict[str, Any]:
        return {"ui": {"timing": [dict(_last_report)]}}


class ProbeWeightWrapper(_Probe):
    """No stock node outside training adds a weight wrapper."""

    INPUTS = {"model": ("MODEL", {}), "key": ("STRING", {})}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any, key: str) -> tuple[Any]:
        clone = model.clone()
        clone.add_weight_wrapper(key, torch.neg)
        return (clone,)


class ProbeWithoutDynamicVRAM(_Probe):
    INPUTS = {"model": ("MODEL", {})}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any) -> tuple[Any]:
        return (model.clone(disable_dynamic=True),)


class ProbeCompilations(_Probe):
    INPUTS = {"after": ANY}
    OUTPUT_NODE = True

    def run(self, after: Any) -> dict[str, Any]:
        from torch._dynamo.utils import counters

        return {"ui": {"compiled_frames": [counters["frames"]["total"]]}}


class ProbeShrinkGptOss(_Probe):
    """The host's only model with expert banks has one size, of 20 billion parameters."""

    INPUTS = {"sizes": ("STRING", {})}
    OUTPUT_NODE = True

    def run(self, sizes: str) -> tuple[()]:
        from comfy.text_encoders import gpt_oss

        gpt_oss.GptOss20BConfig = partial(gpt_oss.GptOss20BConfig, **json.loads(sizes))
        return ()


NODE_CLASS_MAPPINGS = {node.__name__: node for node in _Probe.__subclasses__()}
