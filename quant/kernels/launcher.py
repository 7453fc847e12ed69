"""Loads kernels and launches them with as little Python as it can.

A step makes hundreds of launches and is often bound by the host. So each kernel takes one struct, which
`struct.pack` builds in a single call, and the driver is entered through a bare function pointer.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import logging
import struct
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from .builds import build, expect, start
from .card import TURING, Card
from .compiler import Source, install_advice
from .errors import BuildError, Unsupported

logger = logging.getLogger("paged_quant")

# CUlaunchConfig: grid, block, dynamic shared memory, stream, and no attributes.
_pack_config = struct.Struct("7I4xQ16x").pack

# The first CUDA with both cuLaunchKernelEx and tensor maps.
_DRIVER_API_VERSION = 12000

TENSOR_MAP_BYTES = 128
BOX_BYTES = 128

# The public route builds a Stream object on every call, which takes longer than the launch.
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


class Kernel:
    def __init__(self, name: str, function: int, device_index: int) -> None:
        self._name = name
        self._function = function
        self._device_index = device_index
        self._launch = _entry_point(
            "cuLaunchKernelEx",
            ctypes.c_char_p,
            ctypes.c_void_p,
            ctypes.POINTER(ctypes.c_char_p),
            ctypes.c_void_p,
        )

    def launch(self, blocks: int, threads: int, shared_bytes: int, stream: int, params: bytes) -> None:
        config = _pack_config(blocks, 1, 1, threads, 1, 1, shared_bytes, stream)
        if self._launch(config, self._function, ctypes.c_char_p(params), None):
            # Another device, or none, is current in this thread. That is too rare to check for first.
            with _context_of(self._device_index):
                status = self._launch(config, self._function, ctypes.c_char_p(params), None)
            _check(f"Launching {self._name}", status)


class _Promised(Kernel):
    """A kernel that is still being compiled. Once it is kept it is the kernel itself, and no slower."""

    def __init__(self, source: Source, card: Card) -> None:
        self._wanted, self._function, self._launch = (source, card), 0, self._launch_when_built

    def keep(self) -> None:
        vars(self).update(vars(_loaded(*self._wanted)))

    def _launch_when_built(self, config: bytes, _function: int, *rest: Any) -> int:
        self.keep()
        return self._launch(config, self._function, *rest)


class Promises:
    """The kernels that plans were given before they were compiled."""

    def __init__(self) -> None:
        self.kernels: dict[tuple[Source, Card], _Promised] = {}

    def keep(self) -> bool:
        """Waits for them and loads them. If it says no, one has failed, and the plans must be made again."""
        try:
            for kernel in self.kernels.values():
                kernel.keep()
        except BuildError:
            return False
        return True


_promises: ContextVar[Promises | None] = ContextVar("promises", default=None)


@contextlib.contextmanager
def promising() -> Iterator[Promises]:
    """Inside, `load` on this thread waits for no compile. It has it started, and counts on its success."""
    promises = Promises()
    token = _promises.set(promises)
    try:
        yield promises
    finally:
        _promises.reset(token)


def load(source: Source, card: Card) -> Kernel:
    """Raises `Unsupported`. Each outcome is remembered, and each distinct failure is logged once."""
    if card.target < TURING:
        raise Unsupported("our kernels need an NVIDIA card of sm_75 or later")
    if (promises := _promises.get()) is not None:
        if promises.kernels and (promised := promises.kernels.get((source, card))):
            return promised
        if not start(source, card):
            return promises.kernels.setdefault((source, card), _Promised(source, card))
    return _loaded(source, card)


def load_all(sources: tuple[Source, ...], card: Card) -> list[Kernel]:
    """Compiles them side by side."""
    for source in sources if card.target >= TURING else ():
        start(source, card)
    return [load(source, card) for source in sources]


def may_load(sources: tuple[Source, ...], card: Card) -> None:
    """For the variants that a plan loads at their first use. They are compiled if anything else has to be."""
    if (promises := _promises.get()) is not None and promises.kernels:
        for source in sources:
            expect(source, card)


def _loaded(source: Source, card: Card) -> Kernel:
    loaded = _load(source, card)
    if isinstance(loaded, str):
        raise BuildError(loaded)
    return loaded


@functools.cache
def _load(source: Source, card: Card) -> Kernel | str:
    try:
        binary = build(source, card.generation, card.target)
        return _load_binary(source, binary, card.device.index)
    except torch.cuda.OutOfMemoryError:
        raise  # The caller frees memory and asks again. A full card must not change the arithmetic.
    except BuildError as error:
        problem = str(error)
    except (ImportError, RuntimeError) as error:
        problem = f"{error}. Update the NVIDIA driver. {install_advice()}"
    _warn_once(problem)
    return problem


@functools.cache
def _warn_once(problem: str) -> None:
    logger.warning("PagedQuant uses slower kernels in place of its own: %s", problem)


def _load_binary(source: Source, binary: bytes, device_index: int) -> Kernel:
    driver = _driver()
    with _context_of(device_index):
        module = _call("cuModuleLoadData", binary)
        function = _call("cuModuleGetFunction", module, source.name.encode())
        shared_bytes = source.number("SHARED_BYTES")
        if shared_bytes:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call("cuFuncSetAttribute", function, limit, shared_bytes)
    return Kernel(source.name, int(function), device_index)


# A map depends only on these arguments, and torch's allocator hands out the same addresses every step.
@functools.lru_cache(maxsize=8192)
def tensor_map(device_index: int, address: int, rows: int, row_bytes: int, box_rows: int) -> bytes:
    """Describes a dense matrix of bytes to Hopper's copy engine, in swizzled boxes 128 bytes wide."""
    pointer, word = ctypes.c_char_p, ctypes.c_uint32
    encode = _entry_point(
        "cuTensorMapEncodeTiled", ctypes.c_void_p, word, word, ctypes.c_void_p, *[pointer] * 4, *[word] * 4
    )
    room = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    aligned = -(-ctypes.addressof(room) // TENSOR_MAP_BYTES) * TENSOR_MAP_BYTES
    uint8, dimensions = 0, 2
    sizes, strides = struct.pack("2Q", row_bytes, rows), struct.pack("Q", row_bytes)
    box, steps = struct.pack("2I", BOX_BYTES, box_rows), struct.pack("2I", 1, 1)
    no_interleave, swizzle_128, fetch_256, zero_fill = 0, 3, 3, 0
    arguments = (aligned, uint8, dimensions, address, sizes, strides, box, steps)
    modes = (no_interleave, swizzle_128, fetch_256, zero_fill)
    if encode(*arguments, *modes):
        with _context_of(device_index):
            _check("cuTensorMapEncodeTiled", encode(*arguments, *modes))
    return ctypes.string_at(aligned, TENSOR_MAP_BYTES)


def _driver() -> Any:
    from cuda.bindings import driver

    return driver


def _check(action: str, status: int) -> None:
    if status:
        name = _driver().CUresult(status).name
        if name == "CUDA_ERROR_OUT_OF_MEMORY":
            raise torch.cuda.OutOfMemoryError(f"{action} failed: out of memory")
        raise RuntimeError(f"{action} failed: {name}")


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), name)(*arguments)
    _check(name, int(status))
    return results[0] if results else None


@functools.cache
def _entry_point(name: str, *argument_types: Any) -> Callable[..., int]:
    address = _call("cuGetProcAddress", name.encode(), _DRIVER_API_VERSION, 0)
    if not address:
        raise RuntimeError(f"The driver has no {name}")
    return ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)(int(address))


@functools.cache
def _primary_context(device_index: int) -> Any:
    """The context that torch uses. It is retained for good, as torch retains it."""
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device_index))


@contextlib.contextmanager
def _context_of(device_index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent", _primary_context(device_index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")
