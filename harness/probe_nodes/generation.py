"""Text generation with a fixed text, so that both loaders do the same work and give like logits."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any

import comfy.model_management
import torch

import nodes

from .for_blocks import _resolve, _set_until_restored
from .green_context import on_slice
from .probe import COUNT, NONCE, Probe
from .usage import KernelTrace

_PROMPT = "Describe a lighthouse on a cliff at dusk."
_STRIDE = 997  # between the tokens that are fed back
_ORDINARY_TOKENS = range(1000, 100_000)  # none of them ends a text
# The defaults of the stock TextGenerate node.
_SAMPLING = {"temperature": 0.7, "top_k": 64, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.05}


@contextlib.contextmanager
def fed_back(
    clip: Any, tokens: range | None, keep: bool = True
) -> Iterator[tuple[list[torch.Tensor], list[float]]]:
    """The host's sampler runs, but one of `tokens` replaces its choice. Gives their logits and times."""
    model = next(module for module in clip.cond_stage_model.modules() if hasattr(module, "sample_token"))
    rows, times = list[torch.Tensor](), list[float]()

    def sample(logits: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if keep:
            rows.append(logits.to("cpu", copy=True))
        token: torch.Tensor = type(model).sample_token(model, logits, *args, **kwargs)
        token.item()  # as the host does next
        times.append(time.perf_counter())
        return token if tokens is None else token.fill_(tokens[len(times) * _STRIDE % len(tokens)])

    model.sample_token = sample
    try:
        yield rows, times
    finally:
        del model.sample_token


class ProbeGenerate(Probe):
    """Returns each token's logits as a latent."""

    INPUTS = {"clip": ("CLIP", {}), "tokens": COUNT}
    RETURN_TYPES = ("LATENT",)

    def run(self, clip: Any, tokens: int) -> tuple[Any]:
        with fed_back(clip, _ORDINARY_TOKENS) as (rows, _):
            clip.generate(clip.tokenize(_PROMPT), do_sample=False, max_length=tokens)
        return ({"samples": torch.cat(rows)},)


class ProbeTimedText(Probe):
    """Reports the time from one token to the next, that of the whole text, and with `trace` its kernels."""

    INPUTS = {"clip": ("CLIP", {}), "tokens": COUNT, "multiprocessors": COUNT, "trace": ("BOOLEAN", {})}
    OUTPUT_NODE = True

    def run(self, clip: Any, tokens: int, multiprocessors: int, trace: bool) -> dict[str, Any]:
        device, prompt = comfy.model_management.get_torch_device(), clip.tokenize(_PROMPT * 20)
        kernels = KernelTrace(device) if trace else None
        with (
            on_slice(device, multiprocessors),
            fed_back(clip, _ORDINARY_TOKENS, keep=False) as (_, times),
            kernels or contextlib.nullcontext(),
        ):
            start = time.perf_counter()
            clip.generate(prompt, do_sample=True, max_length=tokens, seed=1, **_SAMPLING)
            seconds = time.perf_counter() - start
        each = [later - earlier for earlier, later in itertools.pairwise([start, *times])]
        return {
            "ui": {
                "text": [
                    {
                        "seconds": seconds,
                        "token_seconds": each,
                        "kernels": kernels.kernels() if kernels else [],
                    }
                ]
            }
        }


class ProbeInMidText(Probe):
    """Until `ProbeRestore`: releases the model, or interrupts the prompt, when a text has this length."""

    INPUTS = {"length": COUNT, "action": (["release", "interrupt"], {}), "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, length: int, action: str, nonce: str) -> tuple[()]:
        owner, name = _resolve(".nodes.host.text.tokens:Tokens.next")
        original = getattr(owner, name)

        def disturbed(tokens: Any, call: Any) -> Any:
            if tokens._caches.length == length:
                (tokens._graphs.model.release if action == "release" else nodes.interrupt_processing)()
            return original(tokens, call)

        _set_until_restored(owner, name, disturbed)
        return ()
