"""Recording and dropping a CUDA graph, under either of torch's allocators."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def capture(graph: torch.cuda.CUDAGraph, pool: Any = None) -> Iterator[None]:
    """Use it under `collector_paused`, until the graph has run.

    A finalizer that frees device memory would ruin a capture, or abort if its graph has not run yet.
    """
    sync_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.current_stream().synchronize()
    torch.cuda.empty_cache()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Code that waits for the GPU then fails in Python, and leaves a capture that can still be ended.
            torch.cuda.set_sync_debug_mode("error")
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        except BaseException:
            graph.capture_end()
            # Under cudaMallocAsync, freeing a tensor of a graph that never ran aborts the process.
            graph.replay()
            raise
        graph.capture_end()
    finally:
        torch.cuda.set_sync_debug_mode(sync_mode)


def drop(graphs: Iterable[torch.cuda.CUDAGraph], device: torch.device) -> None:
    """Waits for them to end, and frees their memory."""
    torch.cuda.current_stream(device).synchronize()
    with warnings.catch_warnings():
        # cudaMallocAsync remarks on every tensor that outlived the capture.
        warnings.simplefilter("ignore")
        for graph in graphs:
            graph.reset()
