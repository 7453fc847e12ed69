"""Finds a convolutional decoder's kernels as its VAE loads, so that they compile while the sampler works.

Which they are follows from the decoder's plans. So it is recorded on a small latent, and no plan is run.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ....runtime.fusing.operands import Context
from ....runtime.fusing.recorder import Recorder, thread
from .finding import is_convolutional, with_usual_strides

log = logging.getLogger("paged_quant")

# Enough for a decoder of clips to work in chunks, and to come to the form that all later ones have.
_FRAMES, _SIDE = 5, 24
_PRODUCTS = "conv", "scaled_dot_product_attention", "bmm", "matmul", "einsum"


class _WithoutProducts(TorchFunctionMode):
    """Those that are not recorded would run on the processor, which can take minutes in halves."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not getattr(func, "__name__", "").startswith(_PRODUCTS):
            return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs or {}))
        return torch.zeros_like(func(*args, **kwargs), device="cpu")


def _require_a_recorder(*_: object) -> None:
    """CogVideoX's VAE calls the parts of its decoder by itself, and they would really compute."""
    if thread.recorder is None:
        raise NotImplementedError("its decoder is not called as a whole")


def rehearse(vae: Any, on_plan: Callable[[Sequence[Any], Sequence[Any]], None]) -> None:
    """For a VAE that no other node has had yet, whose small weights are still in RAM."""
    model = vae.first_stage_model
    decoder = getattr(model, "decoder", None)
    if decoder is None or not is_convolutional(decoder):
        return
    recorder = Recorder(
        Context(torch.device("cpu"), model.paging.paged, on_plan=on_plan, is_a_rehearsal=True)
    )
    shape = 1, vae.latent_channels, *(_FRAMES, _SIDE, _SIDE)[-vae.latent_dim :]
    vars(decoder)["_call_impl"] = functools.partial(recorder.run, with_usual_strides, decoder._call_impl)
    try:
        with torch.inference_mode(), torch.random.fork_rng([]), contextlib.ExitStack() as stack:
            stack.enter_context(_WithoutProducts())
            for part in decoder.children():
                stack.enter_context(part.register_forward_pre_hook(_require_a_recorder))
            options = {}
            if getattr(model, "comfy_has_chunked_io", False):
                options["output_buffer"] = torch.empty(model.decode_output_shape(shape), device="meta")
            type(model).decode(model, torch.zeros(shape, dtype=vae.vae_dtype), **options)
    except Exception:  # It decides nothing. The first decode then compiles what it needs.
        log.debug("PagedQuant could not rehearse a decoder.", exc_info=True)
    finally:
        del vars(decoder)["_call_impl"]
