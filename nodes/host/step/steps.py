"""Makes each call of a diffusion model or a text encoder one step of its pager.

The methods are wrapped on the model itself. The host's own wrappers travel with a sampler's options, which
do not reach a second model, such as a separate one for the negative prompt.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import CallbacksMP
from torch import Tensor

from ....runtime import PagedModel
from ....runtime.modules import input_shape, wrap_method
from ..attention import sparse
from ..attention.tokens import kinds_of
from ..blocks.finding import blocks_of_a_diffusion_model
from ..blocks.fusion import Fusion
from ..kinds import DIFFUSION_MODEL, TEXT_ENCODER, VAE
from ..memory import adopt_entry
from ..text.generation import generating, language_models
from . import attention_order, logits, safe_point, side_models, vae
from .repeats import Repeats, spare_copy

_LARGEST_PINNED_INPUT = 64 << 20


def wrap(patcher: Any) -> None:
    attention_order.take_first_call(patcher.load_device)
    kind = patcher.paging.kind
    if kind is DIFFUSION_MODEL:
        fusion = Fusion(blocks_of_a_diffusion_model(patcher.model.diffusion_model), patcher.paged)
        wrap_method(patcher.model, "apply_model", functools.partial(_diffusion_step, fusion, Repeats()))
        wrap_method(patcher.model, "extra_conds", _prelude)
        patcher.add_callback_with_key(CallbacksMP.ON_PRE_RUN, "paged_quant", _begin_run)
    elif kind is TEXT_ENCODER:
        # Its blocks are not recorded. With a prompt's few tokens Python is the limit, and that adds to it.
        step = functools.partial(_encoder_step, language_models(patcher.model))
        for entry in kind.entries:
            if hasattr(type(patcher.model), entry):
                wrap_method(patcher.model, entry, step)
    elif kind is VAE:
        vae.wrap(patcher.model)
    else:
        side_models.wrap(patcher.model)


def _begin_run(patcher: Any) -> None:
    """A copy of the patcher for another GPU keeps this callback, even if its model could not be paged."""
    if hasattr(patcher.model, "paged_attention"):
        patcher.model.paged_attention.begin_run()


@safe_point.working()
@attention_order.steady()
def _encoder_step(
    writers: list[Any], model: Any, encode: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    adopt_entry(model)
    paged: PagedModel = model.paging.paged
    tokens = args[0] if args else None
    batches = tokens.values() if isinstance(tokens, dict) else [tokens]
    rows = [row for batch in batches if isinstance(batch, list) for row in batch if isinstance(row, list)]
    estimate = TEXT_ENCODER.estimate(model, encode.__name__, tokens)

    def attempt() -> Any:
        with generating(model, writers, paged):
            return encode(*args, **kwargs)

    with logits.from_the_pages(model.paging.modules.values()):
        return paged.run(attempt, tuple(map(len, rows)), estimate)


@attention_order.steady()
def _prelude(model: Any, _method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Some models run layers on the prompt here, once for all the steps of a sampler."""
    shape = getattr(kwargs.get("noise"), "shape", None)
    # Packs replace this method in the class, also after the model has been loaded.
    call = functools.partial(type(model).extra_conds, model, *args, **kwargs)
    return model.paging.paged.run_prelude(
        call, shape, lambda: int(model.memory_required(shape)) if shape else 0
    )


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


@safe_point.working()
@attention_order.steady()
def _diffusion_step(
    fusion: Fusion,
    repeats: Repeats,
    model: Any,
    apply_model: Callable[..., Tensor],
    /,
    x: Tensor,
    t: Tensor,
    c_concat: Any = None,
    c_crossattn: Any = None,
    control: Any = None,
    transformer_options: dict[str, Any] | None = None,
    **conditioning: Any,
) -> Tensor:
    if model.paging.bound is None and model.current_patcher is not None:
        # Something has unloaded the model in mid-sampling, and its patches with it.
        in_use = comfy.model_management.loaded_models(only_currently_used=True)
        comfy.model_management.load_models_gpu([model.current_patcher, *in_use])
    adopt_entry(model)
    paged: PagedModel = model.paging.paged
    options, patches = transformer_options or {}, side_models.patches_of(model.current_patcher)
    # A prompt's identifiers are new every time, and a replayed step runs no code that could read them.
    stable = {key: value for key, value in options.items() if key != "uuids"}
    attention = model.paged_attention.step(
        x.shape,
        options,
        kinds_of(c_crossattn, conditioning, model.paged_attention.text_place),
        lambda: repeats.obstacle(model, options),
        lambda: sparse.is_due(model.model_sampling, options.get("sigmas", t)),
    )

    def forward(
        inputs: list[Any], own_options: dict[str, Any], keywords: dict[str, Any], _key: str
    ) -> Tensor:
        given = options | own_options if paged.capturing else options
        with attention.attempt(given) as with_attention:
            return apply_model(*inputs, fusion.options_for(model, with_attention), **keywords)

    def attempt(
        x: Tensor, t: Tensor, c_concat: Any, c_crossattn: Any, conditioning: dict[str, Any]
    ) -> Tensor:
        # A UNet uses up the lists of its ControlNet, and a step that ran out of memory comes here again.
        own_control = control and {key: copy.copy(value) for key, value in control.items()}
        inputs = [x, t, _upload(c_concat, x.device), _upload(c_crossattn, x.device), own_control]
        keywords = {key: _upload(value, x.device) for key, value in conditioning.items()}
        if patches:  # A graph would hold the addresses of their layers, which another pager moves.
            return forward(inputs, stable, keywords, attention.prepare())
        return paged.call_or_replay(forward, inputs, stable, keywords, attention.prepare())

    shape = input_shape(x, c_concat, c_crossattn, control, conditioning)
    estimate = DIFFUSION_MODEL.estimate(model, "apply_model", x)
    arguments = x, t, c_concat, c_crossattn, conditioning
    spare = spare_copy(arguments, x.device) if attention.may_be_repeated else arguments
    while True:  # twice at most, since the second try waits for each verdict
        with repeats.observing(model), side_models.stepping(patches, shape, estimate):
            result = fusion.run_step(functools.partial(attempt, *arguments), shape, estimate)
        if attention.may_be_repeated:
            repeats.look_ahead(model)
        if attention.finish():
            return result
        arguments = spare
