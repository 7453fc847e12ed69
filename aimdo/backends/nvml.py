"""The card's free memory as NVML sees it.

On Windows the driver reports what this process may still ask for, which can be more than the card has free.
Going beyond that spills into RAM without an error, and every step crawls.
"""

from __future__ import annotations

import logging

log = logging.getLogger("paged_quant")


class FreeMemoryBound:
    """Without NVML it logs one line, and bounds nothing."""

    def __init__(self, uuid: str) -> None:
        self._handle: object | None = None
        try:
            import pynvml  # type: ignore[import-not-found, import-untyped, unused-ignore]
        except ImportError:
            _warn("Install nvidia-ml-py with pip")
            return
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            # By UUID, since CUDA_VISIBLE_DEVICES does not renumber NVML's devices.
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except pynvml.NVMLError as error:
            _warn(f"NVML answered: {error}")

    def apply(self, free: int) -> int:
        if (handle := self._handle) is None:
            return free
        try:
            return min(free, int(self._nvml.nvmlDeviceGetMemoryInfo(handle).free))
        except self._nvml.NVMLError as error:
            self._handle = None
            _warn(f"NVML answered: {error}")
            return free


def _warn(reason: str) -> None:
    log.warning(
        "PagedQuant cannot see how much VRAM other programs hold, and may spill into RAM. %s.", reason
    )
