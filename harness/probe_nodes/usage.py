"""What a sampler uses of the device: each kernel's time, and memory for activations."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

_LONGEST_NAME = 300  # templates run to thousands of characters


class KernelTrace:
    """Records the kernels and copies of a `with` block. On the CPU it records operators, which overlap."""

    def __init__(self, device: torch.device) -> None:
        cuda = device.type == "cuda"
        self._place = DeviceType.CUDA if cuda else DeviceType.CPU
        self._profile: Any = torch.profiler.profile(
            activities=[ProfilerActivity.CUDA if cuda else ProfilerActivity.CPU]
        )

    def __enter__(self) -> None:
        self._profile.start()

    def __exit__(self, *exception: object) -> None:
        self._profile.stop()

    def kernels(self) -> list[dict[str, Any]]:
        """One entry for each name and stream, the slowest first."""
        counts: Counter[tuple[str, int]] = Counter()
        nanoseconds: Counter[tuple[str, int]] = Counter()
        # The raw events: torch takes seconds to build its own from them.
        for event in self._profile.profiler.kineto_results.events():
            if event.device_type() == self._place:
                key = event.name()[:_LONGEST_NAME], event.device_resource_id()
                counts[key] += 1
                nanoseconds[key] += event.duration_ns()
        return [
            {"name": name, "stream": stream, "count": counts[name, stream], "seconds": total / 1e9}
            for (name, stream), total in nanoseconds.most_common()
        ]


class ActivationMeter:
    """The most bytes in torch's live tensors, over those at the start.

    That means the same for every loader. Stock's dynamic VRAM and our pager keep weights and their staging
    outside torch, and both of torch's allocators count live bytes apart from those that they cache.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._peaks: list[int] = []
        self._before = 0
        if device.type == "cuda":
            self._before = torch.cuda.memory_allocated(device)
            torch.cuda.reset_peak_memory_stats(device)

    def lap(self) -> None:
        """Ends one stretch of steps and begins the next."""
        if self._device.type == "cuda":
            self._peaks.append(max(0, torch.cuda.max_memory_allocated(self._device) - self._before))
            torch.cuda.reset_peak_memory_stats(self._device)

    def report(self) -> dict[str, Any]:
        self.lap()
        return {
            "activation_bytes": max(self._peaks, default=None),
            "first_and_later_peaks": self._peaks,
            "tensor_bytes_before": self._before,
        }
