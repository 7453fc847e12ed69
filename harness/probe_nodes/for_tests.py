"""Nodes that do to a model what other packs do, and no stock node does."""

from __future__ import annotations

import gc
import json
import logging
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

import comfy.hooks
import comfy.model_management as management
import torch
from comfy.patcher_extension import WrappersMP
from torch import nn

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


class ProbeLogFreeMemory(Probe):
    """Logs what the patcher calls free, before each call of Flux and inside it."""

    INPUTS = {"model": MODEL}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any) -> tuple[Any]:
        def noting(place: str, value: Any) -> Any:
            logging.info(
                "Probe: %d bytes are free %s the step", model.get_free_memory(model.load_device), place
            )
            return value

        def call(apply_model: Any, given: dict[str, Any]) -> Any:
            return noting("before", apply_model)(given["input"], given["timestep"], **given["c"])

        clone = model.clone()
        clone.set_model_unet_function_wrapper(call)
        clone.set_model_post_input_patch(partial(noting, "inside"))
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


class ProbeOutOfMemoryInAdapters(Probe):
    """Fails the host's adapters, once, at a point where they log an error and carry on."""

    INPUTS = {"model": MODEL}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any) -> tuple[Any]:
        pending = [torch.OutOfMemoryError("CUDA out of memory.")]

        def function(change: torch.Tensor) -> torch.Tensor:
            if pending:
                raise pending.pop()
            return change

        clone = model.clone()
        clone.patches = {key: [(*patch[:4], function) for patch in own] for key, own in model.patches.items()}
        clone.patches_uuid = uuid.uuid4()
        return (clone,)


class ProbeNoGarbage(Probe):
    """Fails a step that leaves tensors for the garbage collector to free."""

    INPUTS = {"model": MODEL}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any) -> tuple[Any]:
        def step(apply_model: Callable[..., Any], call: dict[str, Any]) -> Any:
            gc.collect()
            gc.set_debug(gc.DEBUG_SAVEALL)
            try:
                result = apply_model(call["input"], call["timestep"], **call["c"])
                gc.collect()
                shapes = [list(each.shape) for each in gc.garbage if isinstance(each, torch.Tensor)]
            finally:
                gc.set_debug(0)
                gc.garbage.clear()
            if shapes:
                raise RuntimeError(f"A cycle held tensors of the shapes {shapes}.")
            return result

        clone = model.clone()
        clone.set_model_unet_function_wrapper(step)
        return (clone,)


def _through_numpy(layer: Any, name: str) -> None:
    layer.state_dict()[name].numpy()[:8] *= 2


def _through_an_early_view(layer: Any, name: str) -> None:
    view = getattr(layer, name).data[:8]
    getattr(layer, name).mul_(2)
    view.add_(view.clone())


def _through_the_assigned(layer: Any, name: str) -> None:
    value = getattr(layer, name).data = getattr(layer, name).clone()
    value.mul_(2)


def _and_back(layer: Any, name: str) -> None:
    parameter = getattr(layer, name)
    kept, parameter.data = parameter.data, parameter * 2
    parameter.data = kept
    setattr(layer, name, nn.Parameter(parameter * 2, requires_grad=False))
    setattr(layer, name, parameter)
    parameter.data = parameter.data.to("cpu")


def _doubled(layer: Any, name: str) -> nn.Parameter:
    return nn.Parameter(getattr(layer, name) * 2, requires_grad=False)


_WRITES: dict[str, Callable[[Any, str], object]] = {
    "data": lambda layer, name: setattr(getattr(layer, name), "data", getattr(layer, name) * 2),
    "parameter": lambda layer, name: setattr(layer, name, _doubled(layer, name)),
    "_parameters": lambda layer, name: layer._parameters.update({name: _doubled(layer, name)}),
    "in place": lambda layer, name: getattr(layer, name).mul_(2),
    "slice": lambda layer, name: getattr(layer, name).data[:8].add_(0.125),
    "transposed": lambda layer, name: getattr(layer, name).detach().t()[:8].mul_(2),
    "chunk": lambda layer, name: getattr(layer, name).detach().view(-1).chunk(2)[1][::2].neg_(),
    "copy": lambda layer, name: getattr(layer, name).copy_(getattr(layer, name).flip(0)),
    "out": lambda layer, name: torch.neg(getattr(layer, name), out=getattr(layer, name).data),
    "item": lambda layer, name: getattr(layer, name).__setitem__([1, 3], 0.25),
    "init": lambda layer, name: nn.init.constant_(getattr(layer, name), 2**-7),
    "state_dict": lambda layer, name: layer.state_dict()[name].mul_(2),
    "state_dict's slice": lambda layer, name: layer.state_dict()[name].cpu()[4:].mul_(2),
    "parameters": lambda layer, name: torch._foreach_mul_(list(layer.parameters()), 2),
    "to": lambda layer, name: (own := getattr(layer, name)).to(own.dtype)[2:].mul_(2),
    "contiguous": lambda layer, name: getattr(layer, name).contiguous().mul_(2),
    "a copy": lambda layer, name: (
        (own := getattr(layer, name)).to(own.device, own.dtype, False, True).zero_()
    ),
    "numpy": _through_numpy,
    "early view": _through_an_early_view,
    "assigned": _through_the_assigned,
    "and back": _and_back,
}


class ProbeWrite(Probe):
    """`writes` lists a way, a layer and a parameter's name. Reports what each parameter then holds."""

    INPUTS = {"model": MODEL, "writes": ("STRING", {})}
    RETURN_TYPES = ("MODEL",)
    OUTPUT_NODE = True

    def run(self, model: Any, writes: str) -> dict[str, Any]:
        sums = []
        for way, path, name in json.loads(writes):
            layer = model.model.diffusion_model.get_submodule(path)
            _WRITES[way](layer, name)
            for tensor in (getattr(layer, name), layer.state_dict()[name]):
                values = tensor.to("cpu", torch.float64).flatten()
                sums.append(float(values @ torch.linspace(1, 2, len(values), dtype=torch.float64)))
        return {"ui": {"sums": sums}, "result": (model,)}


class ProbeWriteToExperts(Probe):
    INPUTS = {"clip": ("CLIP", {}), "way": ("STRING", {})}
    RETURN_TYPES = ("CLIP",)

    def run(self, clip: Any, way: str) -> tuple[Any]:
        for bank in clip.cond_stage_model.modules():
            if hasattr(bank, "expert_linear"):
                _WRITES[way](bank, "weight")
                _WRITES[way](bank, "bias")
        return (clip,)


class ProbeTileSideways(Probe):
    """Has each convolution wrap around at the left and the right, as packs do for seamless panoramas."""

    INPUTS = {"model": MODEL}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any) -> tuple[Any]:
        def convolve(layer: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
            rows, columns = layer.padding
            wrapped = nn.functional.pad(x, (columns, columns, 0, 0), mode="circular")
            return nn.functional.conv2d(wrapped, weight, bias, layer.stride, (rows, 0))

        clone = model.clone()
        for path, layer in model.model.named_modules():
            if isinstance(layer, nn.Conv2d):
                clone.add_object_patch(f"{path}._conv_forward", partial(convolve, layer))
        return (clone,)


class ProbeModelAsHook(Probe):
    """The stock node for this takes a file's name, and so never one of our models."""

    INPUTS = {"model": MODEL}
    RETURN_TYPES = ("HOOKS",)

    def run(self, model: Any) -> tuple[Any]:
        weights = comfy.hooks.get_patch_weights_from_model(model)
        return (comfy.hooks.create_hook_model_as_lora(weights, None, 1.0, 0.0),)
