"""What the device layer raises. Every error survives pickling, so it can cross a process pool."""

from __future__ import annotations


class AimdoError(RuntimeError):
    """Base of every error of the pager."""


class UnsupportedDevice(AimdoError):
    """No backend serves this device, or it lacks virtual memory."""


class DriverError(AimdoError):
    """A call into the CUDA driver or the operating system failed."""

    def __init__(self, call: str, status: int, name: str) -> None:
        super().__init__(call, status, name)
        self.call = call
        self.status = status
        self.name = name

    def __str__(self) -> str:
        return f"{self.call} failed: {self.name} ({self.status})"


class OutOfDeviceMemory(DriverError):
    """The call failed for lack of memory; it may succeed after an eviction."""


class MissingCall(DriverError):
    """The driver is older than the version of the call that the bindings ask for."""


class CorruptPage(AimdoError):
    """Verification found resident bytes that differ from their source."""


class ReadError(AimdoError):
    """A block's bytes could not be read from its file."""
