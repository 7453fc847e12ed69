"""Finds out, before a model is built on them, whether the host still has the internals that paging needs."""

from __future__ import annotations

import functools
import importlib
import inspect

import torch

from ... import aimdo

_PATCHER = "comfy.model_patcher:ModelPatcher."
#: Each internal, with the parameters that we pass by name.
INTERNALS: dict[str, tuple[str, ...]] = {
    "comfy.sd:load_diffusion_model_state_dict": ("model_options", "metadata", "disable_dynamic"),
    "comfy.sd:load_text_encoder_state_dicts": ("model_options", "clip_type", "disable_dynamic"),
    "comfy.sd:load_state_dict_guess_config": ("model_options", "te_model_options", "disable_dynamic"),
    "comfy.ops:run_every_op": (),
    "comfy.ops:manual_cast.Linear.forward_comfy_cast_weights": (),
    "comfy.lora:calculate_weight": ("original_weights",),
    "comfy.lora:calculate_shape": (),
    "comfy.model_base:BaseModel.get_dtype_inference": (),
    "comfy.model_base:BaseModel.apply_model": ("c_concat", "c_crossattn", "control", "transformer_options"),
    "comfy.model_base:BaseModel.memory_required": (),
    "comfy.model_management:current_loaded_models": (),
    "comfy.model_management:extra_reserved_memory": (),
    "comfy.model_management:LoadedModel.model_unload": (),
    "comfy.model_management:MAX_PINNED_MEMORY": (),
    "comfy.model_management:TOTAL_PINNED_MEMORY": (),
    _PATCHER + "_load_list": (),
    _PATCHER + "partially_load": (),
    _PATCHER + "partially_unload": (),
    _PATCHER + "detach": (),
    _PATCHER + "patch_hooks": (),
    _PATCHER + "unpatch_hooks": (),
    _PATCHER + "get_combined_hook_patches": (),
    _PATCHER + "patch_hook_weight_to_device": (),
    _PATCHER + "patch_weight_to_device": ("return_weight",),
}


@functools.cache
def missing_internal() -> str | None:
    for name, parameters in INTERNALS.items():
        module, _, attributes = name.partition(":")
        try:
            found = functools.reduce(getattr, attributes.split("."), importlib.import_module(module))
        except (ImportError, AttributeError):
            return f"{module}.{attributes}"
        for parameter in parameters:
            if parameter not in inspect.signature(found).parameters:  # type: ignore[arg-type]
                return f"{module}.{attributes}({parameter}=)"
    return None


def obstacle(device: torch.device) -> str | None:
    """Why a model on `device` must be left to the stock loader, if it must."""
    if name := missing_internal():
        return f"this ComfyUI has no {name}; update PagedQuant"
    try:
        aimdo.get_backend(device)
    except aimdo.UnsupportedDevice as error:
        return str(error)
    return None
