"""Pages bytes through device memory. Knows no weight format and no ComfyUI."""

from .allocator import get_torch_allocator
from .arena import set_device_budget
from .backends import Backend, device_memory, get_backend, resolve_device
from .errors import AimdoError, CorruptPage, DriverError, OutOfDeviceMemory, ReadError, UnsupportedDevice
from .pager import Pager
from .policy.ram import Tier
from .ram import DEFAULT_LOCK_BUDGET, FileAhead, LockBudget
from .sources import Block, Extent
from .tensors import HostBuffer, aimdo_to_tensor, get_tensor_from_raw_ptr, hostbuf_to_tensor
from .vbar import (
    ALIGNMENT,
    PAGE_SIZE,
    ModelVBAR,
    vbar_fault,
    vbar_signature_compare,
    vbar_unpin,
    vbars_analyze,
    vbars_reset_watermark_limits,
)

__all__ = [
    "ALIGNMENT",
    "DEFAULT_LOCK_BUDGET",
    "PAGE_SIZE",
    "AimdoError",
    "Backend",
    "Block",
    "CorruptPage",
    "DriverError",
    "Extent",
    "FileAhead",
    "HostBuffer",
    "LockBudget",
    "ModelVBAR",
    "OutOfDeviceMemory",
    "Pager",
    "ReadError",
    "Tier",
    "UnsupportedDevice",
    "aimdo_to_tensor",
    "device_memory",
    "get_backend",
    "get_tensor_from_raw_ptr",
    "get_torch_allocator",
    "hostbuf_to_tensor",
    "resolve_device",
    "set_device_budget",
    "vbar_fault",
    "vbar_signature_compare",
    "vbar_unpin",
    "vbars_analyze",
    "vbars_reset_watermark_limits",
]
