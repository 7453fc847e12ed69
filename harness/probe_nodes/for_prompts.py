"""For timing a whole prompt, node by node, on a server with or without the pack."""

from __future__ import annotations

import inspect
import time
from collections import defaultdict
from functools import wraps
from typing import Any

import comfy.model_management
import torch

from .generation import _ORDINARY_TOKENS, _SAMPLING, fed_back
from .green_context import slice_stream
from .probe import ANY, COUNT, NONCE, Probe

_seconds: defaultdict[str, float] = defaultdict(float)
_SAMPLED_VALUES = 4096


class ProbeSmallCard(Probe):
    """For all later prompts: the total memory that the host is told of, and the slice that they run on.

    Ballast leaves the total as it is, and the host sizes a VAE's tiles and chunks by it.
    """

    INPUTS = {"total_mib": COUNT, "multiprocessors": COUNT, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, total_mib: int, multiprocessors: int, nonce: str) -> tuple[()]:
        device = comfy.model_management.get_torch_device()
        true_total = inspect.unwrap(comfy.model_management.get_total_memory)

        @wraps(true_total)
        def total(dev: Any = None, torch_total_too: bool = False) -> Any:
            size, of_torch = true_total(dev, True)
            size = min(size, total_mib << 20) if (dev or device).type == "cuda" else size
            return (size, of_torch) if torch_total_too else size

        comfy.model_management.get_total_memory = total
        if multiprocessors and device.type == "cuda":
            torch.cuda.synchronize(device)
            torch.cuda.set_stream(slice_stream(device.index, multiprocessors))
        return ()


class ProbeNodeClock(Probe):
    """The host runs an output node with no links first. This one times all that follow."""

    INPUTS = {"nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, nonce: str) -> tuple[()]:
        from comfy_execution.progress import ProgressHandler, add_progress_handler  # Older hosts lack it.

        device, since = comfy.model_management.get_torch_device(), time.perf_counter()

        class Clock(ProgressHandler):  # type: ignore[misc]
            def finish_handler(self, node_id: str, *_: Any) -> None:
                nonlocal since
                if device.type == "cuda":  # Only this stream, since copies may overlap the next node.
                    torch.cuda.current_stream(device).synchronize()
                before, since = since, time.perf_counter()
                _seconds[node_id] += since - before

        _seconds.clear()
        add_progress_handler(Clock("probe"))
        return ()


class ProbeNodeTimes(Probe):
    """Reports each node's seconds, and some pixels. Saving a clip would take longer than decoding it."""

    INPUTS = {"images": ANY}
    OUTPUT_NODE = True

    def run(self, images: torch.Tensor) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(0)
        places = [torch.randint(size, (_SAMPLED_VALUES,), generator=generator) for size in images.shape]
        pixels = images[tuple(places)].float().nan_to_num(-1.0)
        report = {"seconds": dict(_seconds), "shape": list(images.shape), "pixels": pixels.tolist()}
        return {"ui": {"nodes": [report]}}


class ProbeRewrite(Probe):
    """As Generate Text, but of an exact length, and with the same result from any loader."""

    INPUTS = {"clip": ("CLIP", {}), "text": ("STRING", {}), "tokens": COUNT}
    RETURN_TYPES = ("STRING",)

    def run(self, clip: Any, text: str, tokens: int) -> tuple[str]:
        with fed_back(clip, _ORDINARY_TOKENS, keep=False):
            ids = clip.generate(clip.tokenize(text), do_sample=True, max_length=tokens, seed=1, **_SAMPLING)
        # Any word is about one token, where the random ones could be read back as many.
        return (" ".join([text, *["light"] * len(ids)]),)


class ProbeRefit(Probe):
    """Lets a miniature model take a real encoder's text, by repeating or cutting its features."""

    INPUTS = {"conditioning": ("CONDITIONING", {}), "context_dim": COUNT}
    RETURN_TYPES = ("CONDITIONING",)

    def run(self, conditioning: Any, context_dim: int) -> tuple[Any]:
        text = conditioning[0][0][:, :16]
        features = text[..., torch.arange(context_dim) % text.shape[-1]]
        return ([[features / features.std(), {"unprocessed_ltxav_embeds": True}]],)
