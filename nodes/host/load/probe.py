"""Finds out, before a model is built on them, whether the host still has the internals that paging needs."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from typing import Any

import torch

from .... import aimdo

_PATCHER = "comfy.model_patcher:ModelPatcher."
#: Each internal, with the parameters that we pass by name.
INTERNALS: dict[str, tuple[str, ...]] = {
    "comfy.sd:load_diffusion_model_state_dict": ("model_options", "metadata", "disable_dynamic"),
    "comfy.sd:load_text_encoder_state_dicts": ("model_options", "clip_type", "disable_dynamic"),
    "comfy.sd:load_state_dict_guess_config": ("model_options", "te_model_options", "disable_dynamic"),
    "comfy.ops:run_every_op": (),
    "comfy.ops:CastWeightBiasOp": (),
    "comfy.ops:manual_cast.Linear.forward_comfy_cast_weights": (),
    "comfy.lora:calculate_weight": ("original_weights",),
    "comfy.lora:calculate_shape": (),
    "comfy.weight_adapter:LoRAAdapter.calculate_shape": (),
    "comfy.model_base:BaseModel.get_dtype_inference": (),
    "comfy.model_base:BaseModel.apply_model": ("c_concat", "c_crossattn", "control", "transformer_options"),
    "comfy.model_base:BaseModel.memory_required": (),
    "comfy.ldm.modules.attention:optimized_attention": (),
    "comfy.ldm.modules.attention:attention_pytorch": (),
    "comfy.ldm.modules.attention:get_attn_precision": (),
    "comfy.patcher_extension:CallbacksMP.ON_PRE_RUN": (),
    "comfy.patcher_extension:CallbacksMP.ON_CLEANUP": (),
    "comfy.patcher_extension:WrappersMP.APPLY_MODEL": (),
    "comfy.patcher_extension:WrapperExecutor": ("class_obj",),
    "comfy_execution.utils:get_executing_context": (),
    "comfy.model_management:current_loaded_models": (),
    "comfy.model_management:loaded_models": ("only_currently_used",),
    "comfy.model_management:cast_to": ("dtype", "device"),
    "comfy.model_management:throw_exception_if_processing_interrupted": (),
    "comfy.model_management:extra_reserved_memory": (),
    "comfy.model_management:LoadedModel.model_unload": (),
    "comfy.model_management:DISABLE_SMART_MEMORY": (),
    "comfy.model_management:MAX_PINNED_MEMORY": (),
    "comfy.model_management:TOTAL_PINNED_MEMORY": (),
    # We override most of these. Renamed, the host's own would run in their place, and nothing would fail.
    _PATCHER + "model_size": (),
    _PATCHER + "loaded_size": (),
    _PATCHER + "get_free_memory": (),
    _PATCHER + "get_key_patches": (),
    _PATCHER + "state_dict_for_saving": (),
    _PATCHER + "pre_run": (),
    _PATCHER + "cleanup": (),
    _PATCHER + "add_callback_with_key": (),
    _PATCHER + "load": (),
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
#: Needed only on a host that records a step's allocations.
RECORDER_INTERNALS: dict[str, tuple[str, ...]] = {
    "comfy.model_prefetch:MALLOC_GRAPHS": (),
    "comfy.model_prefetch:cleanup_malloc_graph": (),
    "comfy.model_prefetch:MALLOC_GRAPH_USED": (),
    "comfy_aimdo.malloc_graph:MallocGraph.use_stream": (),
}


@functools.cache
def missing_internal() -> str | None:
    return (
        _missing_name(INTERNALS | (RECORDER_INTERNALS if _records_allocations() else {})) or _missing_state()
    )


def _records_allocations() -> bool:
    """Either sign is enough, so that one renaming cannot pass for an older host."""
    arguments = getattr(sys.modules.get("comfy.cli_args"), "args", None)
    names = dir(sys.modules.get("comfy.model_prefetch"))
    return hasattr(arguments, "disable_comfy_compiler") or any(
        "malloc_graph" in name.lower() for name in names
    )


def _missing_name(internals: dict[str, tuple[str, ...]]) -> str | None:
    for name, parameters in internals.items():
        module, _, attributes = name.partition(":")
        try:
            found = functools.reduce(getattr, attributes.split("."), importlib.import_module(module))
        except (ImportError, AttributeError):
            return f"{module}.{attributes}"
        for parameter in parameters:
            if parameter not in inspect.signature(found).parameters:  # type: ignore[arg-type]
                return f"{module}.{attributes}({parameter}=)"
    return None


def _missing_state() -> str | None:
    """What only an instance shows, tried on a model of one layer."""
    from comfy.model_management import LoadedModel
    from comfy.model_patcher import ModelPatcher

    layer, cpu = torch.nn.Linear(1, 1, device="meta"), torch.device("cpu")
    model = torch.nn.Sequential(layer)
    wanted = "comfy.model_patcher.ModelPatcher(model, load_device, offload_device)"
    try:
        patcher = ModelPatcher(model, cpu, cpu)
        if not hasattr(model, "current_weight_patches_uuid"):
            return "current_weight_patches_uuid on a patcher's model"
        wanted = "comfy.model_patcher.ModelPatcher._load_list with the module second to last in each entry"
        if [entry[-2] for entry in patcher._load_list()] != [layer]:
            return wanted
        wanted = "comfy.model_management.LoadedModel.currently_used"
        return None if hasattr(LoadedModel(patcher), "currently_used") else wanted
    except (AttributeError, LookupError, TypeError):
        return wanted


def missing_from_queue(server: Any) -> str | None:
    """What it takes to tell that the worker is asleep. Paging itself can do without."""
    for name in ("prompt_queue.mutex", "prompt_queue.not_empty._waiters"):
        try:
            functools.reduce(getattr, name.split("."), server)
        except AttributeError:
            return f"PromptServer.{name}"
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
