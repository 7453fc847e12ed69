"""The CUDA driver's memory, stream and event calls."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch
from cuda.bindings import driver

from ..errors import DriverError, MissingCall, OutOfDeviceMemory
from .base import Backend
from .nvml import FreeMemoryBound

_Attribute = driver.CUdevice_attribute
_API_VERSION = 12000
_IGNORING_OTHER_THREADS = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


def _check(name: str, result: tuple[Any, ...]) -> Any:
    status = result[0]
    if status:
        short = status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise (OutOfDeviceMemory if short else DriverError)(name, int(status), status.name)
    return result[1] if len(result) == 2 else result[1:]


def free_function() -> int:
    """The address of the driver's cuMemFree, for native code to call."""
    _check("cuInit", driver.cuInit(0))
    return int(_check("cuGetProcAddress", driver.cuGetProcAddress(b"cuMemFree", _API_VERSION, 0))[0])


class CudaBackend(Backend):
    asynchronous = True
    batches = sys.platform == "win32"

    def __init__(self, index: int, ask_nvml: bool = sys.platform == "win32") -> None:
        self.device = torch.device("cuda", index)
        self._index = index
        torch.cuda.init()
        _check("cuInit", driver.cuInit(0))
        handle = _check("cuDeviceGet", driver.cuDeviceGet(index))
        # The primary context is the one that torch computes in.
        self._context = int(_check("cuDevicePrimaryCtxRetain", driver.cuDevicePrimaryCtxRetain(handle)))

        self._properties = driver.CUmemAllocationProp()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access = driver.CUmemAccessDesc()
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = index

        def supports(attribute: Any) -> bool:
            return bool(self._call("cuDeviceGetAttribute", attribute, handle))

        self.locks_files = supports(_Attribute.CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED)
        self.granularity = 0
        if supports(_Attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED):
            minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
            self.granularity = self._call("cuMemGetAllocationGranularity", self._properties, minimum)
        # A blocking stream would take turns with torch's default stream instead of overlapping it.
        self.copy_stream, self.return_stream = (
            int(self._call("cuStreamCreate", int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
            for _ in range(2)
        )
        self._bound = FreeMemoryBound(str(torch.cuda.get_device_properties(index).uuid)) if ask_nvml else None

    def _call(self, name: str, *args: Any) -> Any:
        """Any thread may call, and its current device stays what it was."""
        if int(driver.cuCtxGetCurrent()[1] or 0) == self._context:
            return _check(name, getattr(driver, name)(*args))
        _check("cuCtxPushCurrent", driver.cuCtxPushCurrent(self._context))
        # Background threads come this way. In the default mode, their locking and waiting would fail while
        # another pack records a graph with torch's defaults, and ruin that graph.
        status, mode = driver.cuThreadExchangeStreamCaptureMode(_IGNORING_OTHER_THREADS)
        try:
            return _check(name, getattr(driver, name)(*args))
        finally:
            if not status:
                driver.cuThreadExchangeStreamCaptureMode(mode)
            _check("cuCtxPopCurrent", driver.cuCtxPopCurrent())

    def memory(self) -> tuple[int, int]:
        free, total = self._call("cuMemGetInfo")
        return (self._bound.apply(free) if self._bound else free), total

    def reserve(self, size: int) -> int:
        return int(self._call("cuMemAddressReserve", size, 0, 0, 0))

    def unreserve(self, address: int, size: int) -> None:
        self._call("cuMemAddressFree", address, size)

    def map(self, address: int, size: int) -> None:
        handle = self._call("cuMemCreate", size, self._properties, 0)
        try:
            self._call("cuMemMap", address, size, 0, handle, 0)
        finally:
            # The mapping holds its own reference, so unmapping alone frees the memory.
            self._call("cuMemRelease", handle)
        try:
            self._call("cuMemSetAccess", address, size, [self._access], 1)
        except DriverError:
            self.unmap(address, size)
            raise

    def unmap(self, address: int, size: int) -> None:
        self._call("cuMemUnmap", address, size)

    def allocate(self, size: int) -> int:
        return int(self._call("cuMemAlloc", size))

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def allocate_host(self, size: int) -> int:
        return int(self._call("cuMemHostAlloc", size, driver.CU_MEMHOSTALLOC_PORTABLE))

    def free_host(self, address: int) -> None:
        self._call("cuMemFreeHost", address)

    def lock(self, address: int, size: int, read_only: bool) -> None:
        flags = driver.CU_MEMHOSTREGISTER_PORTABLE | (driver.CU_MEMHOSTREGISTER_READ_ONLY if read_only else 0)
        self._call("cuMemHostRegister", address, size, flags)

    def unlock(self, address: int) -> None:
        self._call("cuMemHostUnregister", address)

    def fill(self, address: int, byte: int, size: int, stream: int) -> None:
        self._call("cuMemsetD8Async", address, byte, size, stream)

    def copy_to_device(self, target: int, source: int, size: int, stream: int) -> None:
        self._call("cuMemcpyHtoDAsync", target, source, size, stream)

    def copy_to_host(self, target: int, source: int, size: int, stream: int) -> None:
        self._call("cuMemcpyDtoHAsync", target, source, size, stream)

    def copy_on_device(self, target: int, source: int, size: int, stream: int) -> None:
        self._call("cuMemcpyDtoDAsync", target, source, size, stream)

    def current_stream(self) -> int:
        # The public call builds a Stream object, which costs more than a copy takes to queue.
        return int(torch._C._cuda_getCurrentRawStream(self._index))

    def create_event(self, timed: bool = False, sleeps: bool = False) -> int:
        kinds = driver.CUevent_flags
        flags = int(kinds.CU_EVENT_DEFAULT if timed else kinds.CU_EVENT_DISABLE_TIMING)
        return int(self._call("cuEventCreate", flags | (int(kinds.CU_EVENT_BLOCKING_SYNC) if sleeps else 0)))

    def destroy_event(self, event: int) -> None:
        self._call("cuEventDestroy", event)

    def record(self, event: int, stream: int) -> None:
        self._call("cuEventRecord", event, stream)

    def wait(self, stream: int, event: int) -> None:
        self._call("cuStreamWaitEvent", stream, event, 0)

    def synchronize(self, event: int) -> None:
        self._call("cuEventSynchronize", event)

    def is_done(self, event: int) -> bool:
        return self._query("cuEventQuery", event)

    def flush(self, stream: int) -> None:
        self._query("cuStreamQuery", stream)

    def _query(self, name: str, handle: int) -> bool:
        try:
            self._call(name, handle)
        except DriverError as error:
            if error.status == driver.CUresult.CUDA_ERROR_NOT_READY:
                return False
            raise
        return True

    def seconds_between(self, first: int, second: int) -> float:
        try:
            return float(self._call("cuEventElapsedTime", first, second)) / 1000
        except DriverError:
            raise
        except RuntimeError as error:  # cuda-bindings 13 wants the call as CUDA 12.8 has it
            status = driver.CUresult.CUDA_ERROR_NOT_FOUND
            raise MissingCall("cuEventElapsedTime", int(status), status.name) from error

    def fence(self, streams: Iterable[int]) -> None:
        for stream in streams:
            self._call("cuStreamSynchronize", stream)
