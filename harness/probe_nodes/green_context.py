"""Runs work on a slice of a card's multiprocessors, private to this process. It needs no ComfyUI."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@functools.cache
def slice_stream(index: int, multiprocessors: int) -> torch.cuda.Stream:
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
    stream = slice_stream(device.index, multiprocessors)
    # Nothing else orders the slice's stream with the default one, which has the work before and after.
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()
