"""Nodes that do to a model what other packs do, and no stock node does."""

from __future__ import annotations

import json
import logging
from functools import partial
from typing import Any

import comfy.hooks
import comfy.model_management as management
import torch
from comfy.patcher_extension import WrappersMP

from .probe import ANY, COUNT, MODEL, Probe


class ProbeWeightWrapper(Probe):
    """No stock node outside training adds a weight wrapper."""

    INPUTS = {"model": MODEL, "key": ("STRING", {})}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any, key: str) -> tuple[Any]:
        clone = model.clone()
        clone.add_weight_wrapper(key, torch.neg)
        return (clone,)


class ProbeWithoutDynamicVRAM(Probe):
    INPUTS = {"model": MODEL}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any) -> tuple[Any]:
        return (model.clone(disable_dynamic=True),)


class ProbeCompilations(Probe):
    INPUTS = {"after": ANY}
    OUTPUT_NODE = True

    def run(self, after: Any) -> dict[str, Any]:
        from torch._dynamo.utils import counters

        # Not the count of frames, which includes any finalizer that the garbage collector runs in a step.
        return {"ui": {"compiled_graphs": [counters["stats"]["unique_graphs"]]}}


class ProbeShrinkGptOss(Probe):
    """The host's only model with expert banks has one size, of 20 billion parameters."""

    INPUTS = {"sizes": ("STRING", {})}
    OUTPUT_NODE = True

    def run(self, sizes: str) -> tuple[()]:
        from comfy.text_encoders import gpt_oss

        gpt_oss.GptOss20BConfig = partial(gpt_oss.GptOss20BConfig, **json.loads(sizes))
        return ()


def _run_short_of_memory(device: torch.device) -> None:
    """Asks for more than is free, as the load of another model does."""
    logging.info("Probe: short of memory")
    management.free_memory(management.get_free_memory(device) + 2**30, device)


class ProbeShortageInStep(Probe):
    """Like a model patch that runs a VAE inside Flux's step, and then asks for the models in use again."""

    INPUTS = {"model": MODEL}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any) -> tuple[Any]:
        def patch(inputs: Any) -> Any:
            in_use = management.loaded_models(only_currently_used=True)
            _run_short_of_memory(model.load_device)
            management.load_models_gpu(in_use)
            return inputs

        clone = model.clone()
        clone.set_model_post_input_patch(patch)
        return (clone,)


class ProbeShortageAtLoad(Probe):
    INPUTS = {"model": MODEL}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any) -> tuple[Any]:
        def prepare(executor: Any, *args: Any, **kwargs: Any) -> Any:
            _run_short_of_memory(model.load_device)
            return executor(*args, **kwargs)

        clone = model.clone()
        clone.add_wrapper(WrappersMP.PREPARE_SAMPLING, prepare)
        return (clone,)


class ProbeOutOfMemoryOnce(Probe):
    """Fails one of a UNet's output blocks, the first time that it runs."""

    INPUTS = {"model": MODEL, "block": COUNT}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any, block: int) -> tuple[Any]:
        pending = [("output", block)]

        def patch(hidden: Any, skip: Any, options: Any) -> tuple[Any, Any]:
            if options["block"] in pending:
                pending.clear()
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return hidden, skip

        clone = model.clone()
        clone.set_model_output_block_patch(patch)
        return (clone,)


class ProbeModelAsHook(Probe):
    """The stock node for this takes a file's name, and so never one of our models."""

    INPUTS = {"model": MODEL}
    RETURN_TYPES = ("HOOKS",)

    def run(self, model: Any) -> tuple[Any]:
        weights = comfy.hooks.get_patch_weights_from_model(model)
        return (comfy.hooks.create_hook_model_as_lora(weights, None, 1.0, 0.0),)
