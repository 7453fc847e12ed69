"""Finds a convolutional decoder's kernels as its VAE loads, so that they compile while the sampler works.

Which they are follows from the decoder's plans. So it is recorded on a small latent, and no plan is run.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....runtime.fusing.operands import Context
from ....runtime.fusing.recorder import Recorder
from .finding import is_convolutional, with_usual_strides

log = logging.getLogger("paged_quant")

# Enough for a decoder of clips to work in chunks, and to come to the form that all later ones have.
_FRAMES, _SIDE = 5, 24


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
        with torch.inference_mode(), torch.random.fork_rng([]):
            options = {}
            if getattr(model, "comfy_has_chunked_io", False):
                options["output_buffer"] = torch.empty(model.decode_output_shape(shape), device="meta")
            type(model).decode(model, torch.zeros(shape, dtype=vae.vae_dtype), **options)
    except Exception:  # It decides nothing. The first decode then compiles what it needs.
        log.debug("PagedQuant could not rehearse a decoder.", exc_info=True)
    finally:
        del vars(decoder)["_call_impl"]
