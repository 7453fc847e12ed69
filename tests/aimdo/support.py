"""Page sizes, and reading and writing device memory without waiting for it."""

import os

import torch

from paged_quant.tests.aimdo.queued import QueuedBackend

#: Turns on the GPU tests that are slow, or that need the card to themselves.
EXHAUSTIVE = os.environ.get("PAGED_QUANT_EXHAUSTIVE") == "1"


def small_page(backend):
    """Few enough bytes to be quick, and enough that a file's pages are worth locking in place."""
    return max(backend.granularity, 32 << 10)


def hold_up(backend, stream):
    """Queues a slow kernel, so that whatever should wait for the stream and does not will overtake it."""
    if isinstance(backend, QueuedBackend):
        backend.hold_up(stream)
    elif backend.device.type == "cuda":
        side = stream != backend.current_stream()
        with torch.cuda.stream(torch.cuda.ExternalStream(stream) if side else None):
            torch.cuda._sleep(600_000)


def snapshot(backend, address, size):
    """The bytes that a kernel queued now would see. They may be looked at after `finish`."""
    copy = torch.empty(size, dtype=torch.uint8, device=backend.device)
    if size:
        backend.copy_on_device(copy.data_ptr(), address, size, backend.current_stream())
    return copy


def finish(backend):
    backend.fence([backend.current_stream()])
