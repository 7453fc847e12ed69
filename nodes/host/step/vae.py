"""Makes each call of a VAE's decoder or encoder one step of its pager."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ....runtime import PagedModel, downloads
from ....runtime.modules import wrap_method
from ..blocks.finding import blocks_of_a_vae
from ..blocks.fusion import Fusion
from ..kinds import VAE
from ..memory import adopt_entry
from . import attention_order, safe_point, tiles

# What the host takes on a card of 12 GiB.
_LTX_CHUNK_BYTES = 64 << 20


def wrap(model: Any) -> None:
    """`model` is the host's first stage model. Each of the host's tiles is a call of its own."""
    fusion = Fusion(blocks_of_a_vae(model), model.paging.paged, may_spill=True)
    tiles.wrap(model)
    for entry in VAE.entries:
        if hasattr(type(model), entry):
            wrap_method(model, entry, functools.partial(_step, fusion, entry))
    _fix_chunks(getattr(model, "decoder", None))


def _fix_chunks(decoder: Any) -> None:
    """LTX's decoder cuts a clip by the card's size, and the bits of a convolution depend on its length."""
    run_up = getattr(type(decoder), "run_up", None)
    if run_up is not None and list(inspect.signature(run_up).parameters)[-1] == "max_chunk_size":
        wrap_method(decoder, "run_up", _in_fixed_chunks)


def _in_fixed_chunks(_decoder: Any, run_up: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if "max_chunk_size" in kwargs:
        return run_up(*args, **kwargs | {"max_chunk_size": _LTX_CHUNK_BYTES})
    return run_up(*args[:-1], _LTX_CHUNK_BYTES)


@safe_point.working()
@attention_order.steady()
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

    with contextlib.ExitStack() as stack:
        if _is_a_download(kwargs.get("output_buffer"), paged.device):  # LTX's and H3's fill it by chunks.
            kwargs["output_buffer"] = stack.enter_context(downloads.filling(kwargs["output_buffer"]))
        result = fusion.run_step(attempt, (entry, x.shape), VAE.estimate(model, entry, x))
    paged.wait_for_timings()  # No step may follow for long, and the caller waits for the result anyway.
    return downloads.plainly(result)


def _is_a_download(buffer: Tensor | None, device: torch.device) -> bool:
    may_pin = comfy.model_management.MAX_PINNED_MEMORY > 0
    return buffer is not None and buffer.is_cpu and device.type == "cuda" and may_pin


def _noise_as_now(device: torch.device) -> Callable[[], None]:
    """LTX's decoder draws noise, and a step that ran out of memory must draw the same again."""
    if device.type == "cuda":
        return functools.partial(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
    return functools.partial(torch.set_rng_state, torch.get_rng_state())
