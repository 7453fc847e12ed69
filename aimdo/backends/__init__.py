"""One backend per device, made on first use."""

from __future__ import annotations

import threading

import torch

from ..errors import UnsupportedDevice
from .base import Backend
from .host import HostBackend

DeviceLike = int | str | torch.device

_backends: dict[torch.device, Backend] = {}
_creating = threading.Lock()


def resolve_device(device: DeviceLike) -> torch.device:
    """The one spelling of a device: `cpu`, or `cuda` with its index."""
    found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if found.type == "cpu":
        return torch.device("cpu")
    if found.type == "cuda" and found.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return found


def get_backend(device: DeviceLike) -> Backend:
    """The device layer of `device`. Raises `UnsupportedDevice`, with the reason, if there is none."""
    device = resolve_device(device)
    with _creating:
        if device not in _backends:
            _backends[device] = _create(device)
        return _backends[device]


def device_memory(device: DeviceLike) -> tuple[int, int]:
    """Free and total bytes, other programs counted. Waits for no queued work."""
    return get_backend(device).memory()


def _create(device: torch.device) -> Backend:
    if device.type == "cpu":
        return HostBackend()
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        raise UnsupportedDevice(f"paging needs an NVIDIA GPU or the CPU, and {device} is neither here")
    try:
        from .cuda import CudaBackend

        return CudaBackend(device.index)
    except ImportError as error:
        raise UnsupportedDevice(f"paging on a GPU needs `pip install cuda-bindings` ({error})") from error
    except RuntimeError as error:
        raise UnsupportedDevice(f"the CUDA driver refused {device} ({error})") from error
