"""Decodes as the stock node does, with a clock."""

from __future__ import annotations

import time
import zlib
from contextlib import nullcontext
from typing import Any

from .green_context import on_slice
from .probe import ANY, COUNT, NONCE, Probe
from .usage import ActivationMeter, KernelTrace

# A prime, so that the sample meets every line, pixel and colour.
_SAMPLE_STEP = 1009


class ProbeTimedDecode(Probe):
    """Gives a sample of the frames. The time ends when all are in RAM."""

    INPUTS = {"vae": ANY, "samples": ANY, "multiprocessors": COUNT, "trace": ("BOOLEAN", {}), "nonce": NONCE}
    RETURN_TYPES = ("*",)

    def run(self, vae: Any, samples: Any, multiprocessors: int, trace: bool, nonce: str) -> dict[str, Any]:
        kernels, memory = KernelTrace(vae.device) if trace else None, ActivationMeter(vae.device)
        with kernels or nullcontext():
            start = time.perf_counter()
            with on_slice(vae.device, multiprocessors):
                frames = vae.decode(samples["samples"])
            seconds = time.perf_counter() - start
        frames = frames.contiguous().flatten()
        report = {"seconds": seconds, "checksum": zlib.crc32(frames.numpy()), **memory.report()}
        report["kernels"] = kernels.kernels() if kernels else None
        return {"ui": {"timing": [report]}, "result": (frames[::_SAMPLE_STEP].clone(),)}
