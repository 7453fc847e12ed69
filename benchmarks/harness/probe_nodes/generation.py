"""Text generation with a fixed text, so that both loaders do the same work and give like logits."""

from __future__ import annotations

import itertools
import time
from typing import Any

import torch

from .probe import COUNT, Probe

_PROMPT = "Describe a lighthouse on a cliff at dusk."
_STRIDE = 997  # between the tokens that are fed back, none of which ends a text


class ProbeGenerate(Probe):
    """Returns each token's logits as a latent, and reports the time from one token to the next."""

    INPUTS = {"clip": ("CLIP", {}), "tokens": COUNT}
    RETURN_TYPES = ("LATENT",)
    OUTPUT_NODE = True

    def run(self, clip: Any, tokens: int) -> dict[str, Any]:
        model = next(module for module in clip.cond_stage_model.modules() if hasattr(module, "sample_token"))
        rows, times = [], []

        def sample(logits: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            token = type(model).sample_token(model, logits, *args, **kwargs)
            rows.append(logits.cpu())
            times.append(time.perf_counter())
            return torch.full_like(token, len(rows) * _STRIDE % 100_000)

        model.sample_token = sample
        try:
            clip.generate(clip.tokenize(_PROMPT), do_sample=False, max_length=tokens)
        finally:
            del model.sample_token
        seconds = [later - earlier for earlier, later in itertools.pairwise(times)]
        return {"ui": {"token_seconds": seconds}, "result": ({"samples": torch.cat(rows)},)}
