"""RAM for weights that no file holds. The system has it back as soon as they are dropped.

glibc serves blocks of up to 32 MiB from its heaps, and keeps them when they are freed. Most layers are that
small, so a dropped model would free little, and the RAM budget would not see the room that it had made.
"""

from __future__ import annotations

import ctypes
import weakref

import torch
from torch import Tensor

from ..backends import address_space
from ..errors import OutOfDeviceMemory


def allocate(size: int) -> int:
    """`address_space.allocate`, whose own error would make the card give up pages, to no avail."""
    try:
        return address_space.allocate(size)
    except OutOfDeviceMemory as error:
        raise MemoryError(f"There is no RAM left for {size} bytes of a weight.") from error


def empty_like(like: Tensor) -> tuple[Tensor, object]:
    """A contiguous tensor in a mapping of its own, and an object that lives as long as the mapping."""
    size = max(like.nbytes, 1)
    address = allocate(size)
    space = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(space, address_space.release, address, size).atexit = False
    values = torch.frombuffer(space, dtype=torch.uint8)[: like.nbytes]
    return values.view(like.dtype).view(like.shape), space


def copy_of(tensor: Tensor) -> Tensor:
    return empty_like(tensor)[0].copy_(tensor)
