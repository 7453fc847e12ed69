"""Makes each call of a diffusion model or a text encoder one step of its pager."""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...runtime import PagedModel
from ...runtime.modules import input_shape, run_as_steps
from . import safe_point
from .memory import adopt_entry

_LARGEST_PINNED_INPUT = 64 << 20


@functools.cache
def _settle_attention(device: torch.device) -> None:
    """Torch's first attention call in a process overrides the host's choice of kernel. Were that call a
    model's, the first picture after a start would have other bits than every later one."""
    if device.type == "cuda" and "set_priority" in inspect.signature(sdpa_kernel).parameters:
        query = torch.zeros(1, 1, 8, 8, device=device)
        with sdpa_kernel([SDPBackend.MATH], set_priority=True):
            torch._fused_sdp_choice(query, query, query)


def wrap(patcher: Any) -> None:
    _settle_attention(patcher.load_device)
    if not patcher.is_clip:
        patcher.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "paged_quant", _diffusion_step)
        return
    owner = weakref.ref(patcher.model)

    def size(tokens: Any = None, *_: Any, **__: Any) -> tuple[Any, int]:
        encoder: Any = owner()
        _before_step(encoder)
        estimate = getattr(encoder, "memory_estimation_function", None)
        batches = tokens.values() if isinstance(tokens, dict) else [tokens]
        shape = tuple(
            len(row) for rows in batches if isinstance(rows, list) for row in rows if isinstance(row, list)
        )
        return shape, int(estimate(tokens, device=encoder.paging.paged.device)) if estimate and tokens else 0

    for method in ("encode_token_weights", "generate"):
        if hasattr(type(patcher.model), method):
            run_as_steps(patcher.model, method, patcher.paged, size)


def _before_step(model: Any) -> None:
    if not model.paging.paged.stepping:
        safe_point.drain()
        adopt_entry(model)


def _upload(value: Any, device: torch.device) -> Any:
    """Conditioning, which the host is about to copy to the device anyway.

    Its copy from unpinned RAM waits for the previous step. This one does not, so Python can run ahead of the
    GPU through a model's light layers. And a graph can be fed only from the device.
    """
    if type(value) is list:
        return [_upload(item, device) for item in value]
    if type(value) is not Tensor or not value.is_cpu or device.type != "cuda":
        return value
    if comfy.model_management.MAX_PINNED_MEMORY <= 0 or value.nbytes > _LARGEST_PINNED_INPUT:
        return value.to(device)
    return value.pin_memory().to(device, non_blocking=True)


def _diffusion_step(
    executor: Any,
    x: Tensor,
    t: Tensor,
    c_concat: Any = None,
    c_crossattn: Any = None,
    control: Any = None,
    transformer_options: dict[str, Any] | None = None,
    **conditioning: Any,
) -> Any:
    model, options = executor.class_obj, transformer_options or {}
    if not hasattr(model, "paging"):  # some packs run another model under this one's options
        return executor(x, t, c_concat, c_crossattn, control, options, **conditioning)
    _before_step(model)
    if model.paging.bound is None and model.current_patcher is not None:
        # Another node has unloaded the model in mid-sampling, and its patches with it.
        comfy.model_management.load_models_gpu([model.current_patcher])
    paged: PagedModel = model.paging.paged

    # A prompt's identifiers are new every time, and a replayed step runs no code that could read them.
    stable = {key: value for key, value in options.items() if key != "uuids"}

    def forward(inputs: list[Any], own_options: dict[str, Any], keywords: dict[str, Any]) -> Any:
        return executor(*inputs, options | own_options if paged.replayer.capturing else options, **keywords)

    def step() -> Any:
        inputs = [x, t, _upload(c_concat, x.device), _upload(c_crossattn, x.device), control]
        keywords = {key: _upload(value, x.device) for key, value in conditioning.items()}
        return paged.replayer.call(forward, inputs, stable, keywords)

    shape = input_shape(x, c_concat, c_crossattn, control, conditioning)
    return paged.run(step, shape, int(model.memory_required(x.shape)))
