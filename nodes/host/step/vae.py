"""Makes each call of a VAE's decoder or encoder one step of its pager."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....runtime import PagedModel
from ....runtime.modules import wrap_method
from ..blocks.finding import blocks_in, has_convolutions
from ..blocks.fusion import Fusion, run_step
from ..kinds import VAE
from ..memory import adopt_entry
from . import safe_point, tiles


def wrap(model: Any) -> None:
    """`model` is the host's first stage model. Each of the host's tiles is a call of its own."""
    fusion = Fusion((each for each in blocks_in(model) if not has_convolutions(each[1])), model.paging.paged)
    tiles.wrap(model)
    for entry in VAE.entries:
        if hasattr(type(model), entry):
            wrap_method(model, entry, functools.partial(_step, fusion, entry))


@safe_point.working()
def _step(
    fusion: Fusion, entry: str, model: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    paged: PagedModel = model.paging.paged
    x = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
    if paged.stepping or x is None:  # H3's `decode_tiled` calls its `decode`.
        return method(*args, **kwargs)
    adopt_entry(model)
    rewind = _noise_as_now(paged.device)

    def attempt() -> Any:
        rewind()
        with fusion.recording(model):
            return method(*args, **kwargs)

    return run_step(paged, attempt, (entry, x.shape), VAE.estimate(model, entry, x))


def _noise_as_now(device: torch.device) -> Callable[[], None]:
    """LTX's decoder draws noise, and a step that ran out of memory must draw the same again."""
    if device.type == "cuda":
        return functools.partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
    return functools.partial(torch.set_rng_state, torch.get_rng_state())
