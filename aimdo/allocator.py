"""A torch allocator whose allocations evict pages instead of failing. docs/reliability.md has its limits."""

from __future__ import annotations

import ctypes
import functools
import logging

import torch

from .arena import get_arena
from .errors import UnsupportedDevice

log = logging.getLogger("paged_quant")

_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)


def _allocate(size: int, device: int, stream: int | None) -> int:
    """Torch calls this from C++, so no exception can leave it. A null address is its only way to fail."""
    try:
        return get_arena(device).allocate(size) if size else 0
    except BaseException as error:
        log.warning("PagedQuant could not allocate %d bytes for torch on cuda:%d: %r", size, device, error)
        return 0


class _EvictingAllocator(torch.cuda.memory.CUDAPluggableAllocator):
    """Made of two function pointers, where its base class would load them from a compiled library."""

    def __init__(self, free: int) -> None:
        self._callback = _Allocate(_allocate)
        allocate = ctypes.cast(self._callback, ctypes.c_void_p).value
        self._allocator = torch._C._cuda_customAllocator(allocate, free)  # type: ignore[arg-type]


@functools.cache
def get_torch_allocator() -> torch.cuda.memory.CUDAPluggableAllocator:
    """For `torch.cuda.MemPool(allocator.allocator())`, or for `torch.cuda.change_current_allocator`.

    It does not initialize CUDA, after which torch would refuse the change.
    """
    if torch.version.hip or not torch.cuda.is_available():
        raise UnsupportedDevice("the evicting allocator needs an NVIDIA GPU")
    from .backends.cuda import free_function

    # Tensors are freed on any thread, while an exception unwinds, and after the interpreter has stopped.
    # Python cannot run at all those times, so torch calls the driver's own function. It takes the address,
    # ignores the arguments that follow, and waits for the work that is queued.
    allocator = _EvictingAllocator(free_function())
    # A pool keeps only a raw pointer to its allocator, and still uses it during exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(allocator))
    return allocator
