"""Makes a big card compute like a small one: a slice of its multiprocessors, private to this process."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import comfy.model_management
import torch

import nodes

from .probe import COUNT, NONCE, Probe


@functools.cache
def _stream(index: int, multiprocessors: int) -> torch.cuda.Stream:
    """A stream of a green context. Both are kept for good, since torch frees a tensor on its own stream."""
    from cuda.bindings import driver

    def call(name: str, *arguments: Any) -> list[Any]:
        status, *results = getattr(driver, name)(*arguments)
        if int(status):
            raise RuntimeError(f"Could not slice the card: {name} gave {status.name}.")
        return results

    (device,) = call("cuDeviceGet", index)
    (whole,) = call("cuDeviceGetDevResource", device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    (part,), _, _ = call("cuDevSmResourceSplitByCount", 1, whole, 0, multiprocessors)
    if part.sm.smCount != multiprocessors:
        raise RuntimeError(f"This card's slice has {part.sm.smCount} multiprocessors, not {multiprocessors}.")
    (description,) = call("cuDevResourceGenerateDesc", [part], 1)
    context_flags = int(driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    (context,) = call("cuGreenCtxCreate", description, device, context_flags)
    (stream,) = call("cuGreenCtxStreamCreate", context, int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING), 0)
    return torch.cuda.ExternalStream(int(stream), device=index)


@contextmanager
def on_slice(device: torch.device, multiprocessors: int) -> Iterator[None]:
    """Work inside runs on that many multiprocessors. With 0, or on the CPU, nothing changes.

    The loaders' copy streams stay outside the slice, and follow whichever stream is current.
    """
    if not multiprocessors or device.type != "cuda":
        yield
        return
    stream = _stream(device.index, multiprocessors)
    # Nothing else orders the slice's stream with the default one, which has the work before and after.
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()


def pack_module(name: str) -> Any:
    pack = nodes.NODE_CLASS_MAPPINGS["LoadQuantizedModel"].__module__.rpartition(".nodes.")[0]
    return importlib.import_module(f"{pack}.{name}")


class ProbePinning(Probe):
    """Sets the host's limit on pinned memory, and reports how much is pinned."""

    INPUTS = {"limit_mib": COUNT, "in_place": ("BOOLEAN", {}), "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, limit_mib: int, in_place: bool, nonce: str) -> dict[str, Any]:
        """Without `in_place`, models that load later find a driver that cannot lock a file's pages."""
        comfy.model_management.MAX_PINNED_MEMORY = limit_mib << 20
        if not in_place:
            device = comfy.model_management.get_torch_device()
            pack_module("aimdo").get_backend(device).locks_files = False
        return {"ui": {"pinned_bytes": [comfy.model_management.TOTAL_PINNED_MEMORY]}}


class ProbePlanFor(Probe):
    """Has the pack plan for another card, where 0 keeps the true value.

    A model keeps the plans made at its load, so this belongs in a prompt of its own on an emptied server.
    """

    INPUTS = {"multiprocessors": COUNT, "generation": COUNT, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, multiprocessors: int, generation: int, nonce: str) -> tuple[()]:
        module = pack_module("quant.kernels.card")
        true_card = inspect.unwrap(module._describe)

        @functools.cache
        @functools.wraps(true_card)
        def describe(device: torch.device, capability: tuple[int, int] | None) -> Any:
            card = true_card(device, capability)
            return replace(
                card,
                multiprocessors=multiprocessors or card.multiprocessors,
                generation=generation if generation and capability is None else card.generation,
            )

        module._describe = describe
        return ()
