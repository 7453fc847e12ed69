"""The steps of ControlNets, latent upsamplers and model patches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import Tensor

from ....runtime import PagedModel
from ....runtime.modules import input_shape, wrap_method
from ..blocks.finding import blocks_in, is_a_unet
from ..blocks.fusion import Fusion
from ..kinds import MODEL_PATCH
from ..memory import adopt_entry
from . import attention_order, safe_point


def wrap(model: Any) -> None:
    # A copy of a UNet's half has layers too small to be worth recording.
    fusion = Fusion(() if is_a_unet(model) else blocks_in(model), model.paging.paged)
    for entry in model.paging.kind.entries:
        wrap_method(model, entry, functools.partial(_step, fusion))


@safe_point.working()
@attention_order.steady()
def _step(fusion: Fusion, model: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    adopt_entry(model)
    x = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
    estimate = 0 if x is None else model.paging.kind.estimate(model, method.__name__, x)

    def attempt() -> Any:
        with fusion.recording(model):
            return method(*args, **kwargs)

    return fusion.run_step(attempt, input_shape(args, kwargs), estimate)


def patches_of(patcher: Any) -> list[Any]:
    """The paged models of a diffusion model's patches."""
    models = {each.model: None for each in patcher.model_patches_models()} if patcher is not None else {}
    return [model for model in models if hasattr(model, "paging") and model.paging.kind is MODEL_PATCH]


@contextlib.contextmanager
def stepping(patches: list[Any], shape: Hashable, estimate: int) -> Iterator[None]:
    """Wraps a diffusion model's step. A patch's layers are called from all over it, so it is theirs too."""
    with contextlib.ExitStack() as stack:
        for model in patches:
            adopt_entry(model)
            paged: PagedModel = model.paging.paged
            stack.enter_context(paged.step(shape, estimate))
        yield
