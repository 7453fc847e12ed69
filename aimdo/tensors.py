"""Pinned buffers, and torch tensors over memory that torch did not allocate."""

from __future__ import annotations

import weakref

import torch

from .backends import DeviceLike, get_backend, resolve_device
from .vbar import Allocation


class HostBuffer:
    """`size` bytes of RAM, pinned for `device`: by default the current GPU, or the CPU without one."""

    def __init__(self, size: int, device: DeviceLike | None = None) -> None:
        if size < 0:
            raise ValueError(f"cannot allocate {size} bytes")
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        backend = get_backend(device)
        self.size = size
        self.address = backend.allocate_host(max(size, 1))
        weakref.finalize(self, backend.free_host, self.address).atexit = False

    def get_raw_address(self) -> int:
        return self.address


def view_of(address: int, size: int, device: DeviceLike, owner: object) -> torch.Tensor:
    """A uint8 view that keeps `owner` alive."""
    device = resolve_device(device)
    # The array protocols ask the driver about the address, which fails while its page is absent.
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    # Every view of the tensor keeps its storage alive, and so the owner too.
    storage._aimdo_owner = owner  # type: ignore[attr-defined]
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def get_tensor_from_raw_ptr(ptr: int, size: int, device: DeviceLike) -> torch.Tensor:
    """A uint8 view of `size` bytes. The caller keeps the memory alive."""
    return view_of(ptr, size, device, None)


def aimdo_to_tensor(alloc: Allocation, device: DeviceLike) -> torch.Tensor:
    """A uint8 view that keeps the VBAR alive. Touch it only while the allocation is pinned."""
    vbar, address, size = alloc
    if resolve_device(device) != vbar.device:
        raise ValueError(f"the allocation is on {vbar.device}, not on {device}")
    return view_of(address, size, device, vbar)


def hostbuf_to_tensor(buf: HostBuffer) -> torch.Tensor:
    """A uint8 view that keeps the buffer alive."""
    return view_of(buf.address, buf.size, "cpu", buf)
