"""`paged-quant doctor`: what a bug report needs. It has to work on the machines where nothing else does."""

from __future__ import annotations

import argparse
import mmap
import platform
import tempfile
import textwrap
from collections.abc import Iterator

import numpy as np
import torch

from .. import aimdo, quant
from ..aimdo import ram
from ..quant.errors import first_line
from ..quant.formats.blockwise import BlockwiseLayout
from ..quant.formats.gguf import GgufLayout
from ..quant.formats.grouped import GroupedInt8Layout
from ..quant.kernels.card import describe
from ..runtime import size_text
from . import timings
from .inspect import add_device_argument
from .versions import installed_version, own_version

Rows = Iterator[tuple[str, str]]

_PACKAGES = ("cuda-bindings", "nvidia-ml-py", "comfy-kitchen", "gguf", "safetensors", "numpy")
_LINK_BYTES = 64 << 20
_LINK_REPEATS = 5
_SAMPLE_SIDE = 256
_TIMING_BYTES = 768 << 20
_WIDTH = 110
#: The labels of the rows that stand in the place of a check, and what that check is.
_NOT_RUN = {"not timed": "the kernels' times", "not mapped": "a trial page"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--matmul", choices=quant.MATMUL_MODES, default="auto", help="as on the loader nodes")
    parser.add_argument("--quick", action="store_true", help="do not time the kernels")
    add_device_argument(parser, "which device to examine")


def run(args: argparse.Namespace) -> int:
    """Returns 1 if a check failed. What is merely absent, such as a GPU, is no failure."""
    sections = {
        "Versions": _versions(),
        "Device": _device(args.device),
        "Link": _link(args.device),
        "RAM": _ram(),
        f"Kernels, with matmul={args.matmul}": _kernels(args.device, args.matmul),
        "Speed": _speed(args.device, args.quick),
        "Jetson DLA": _dla(),
    }
    failed, skipped = [], []
    for title, rows in sections.items():
        print(title)
        try:
            for label, text in rows:
                _show(label, text)
                if label in _NOT_RUN:
                    skipped.append(f"{_NOT_RUN[label]} ({text.partition('. ')[0]})")
        except Exception as error:  # one broken part must not hide the others
            _show("FAILED", f"{type(error).__name__}: {first_line(error)}")
            failed.append(title)
    findings = [
        f"{word}: {'; '.join(names)}." for word, names in (("Failed", failed), ("Not run", skipped)) if names
    ]
    print(
        "Result",
        textwrap.indent(textwrap.fill(" ".join(findings) or "Every check ran.", _WIDTH), "  "),
        sep="\n",
    )
    return int(bool(failed))


def _show(label: str, text: str) -> None:
    heading = f"  {label:<18}"
    lines = textwrap.fill(text, _WIDTH, initial_indent=heading, subsequent_indent=" " * len(heading))
    print(lines, flush=True)


def _versions() -> Rows:
    yield "paged-quant", own_version()
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "ROCm" if torch.version.hip else "the CPU"
    yield "torch", f"{torch.__version__}, built for {build}"
    for package in _PACKAGES:
        yield package, installed_version(package)
    try:
        from cuda.bindings import nvrtc

        yield "NVRTC", "{}.{}".format(*nvrtc.nvrtcVersion()[1:])
    except (ImportError, OSError, RuntimeError) as error:
        yield "NVRTC", f"not available ({first_line(error)})"


def _device(device: torch.device) -> Rows:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        yield "card", f"{device}, {card.name}, sm_{card.major}{card.minor}"
    else:
        why = "chosen with --device" if torch.cuda.is_available() else "torch finds no CUDA device"
        yield "card", f"none ({why}), so pages are in RAM"
    backend = aimdo.get_backend(device)
    if device.type == "cuda":
        from cuda.bindings import driver

        version = driver.cuDriverGetVersion()[1]
        yield "driver", f"for CUDA {version // 1000}.{version % 1000 // 10}"
        yield "torch allocator", torch.cuda.get_allocator_backend()
    yield "memory", "{} free of {}".format(*map(size_text, backend.memory()))
    if not backend.granularity:
        yield "virtual memory", "no, so every layer is streamed on every step"
        return
    vbar = aimdo.ModelVBAR(1, device)
    mapped = aimdo.vbar_fault(vbar.alloc(1)) is not None
    vbar.close()
    trial = "; a trial page was mapped" if mapped else ""
    yield "virtual memory", f"yes, in units of {size_text(backend.granularity)}{trial}"
    if not mapped:
        yield "not mapped", "too little memory is free"


def _link(device: torch.device) -> Rows:
    backend = aimdo.get_backend(device)
    pinned, pageable = aimdo.HostBuffer(_LINK_BYTES, device), np.ones(_LINK_BYTES, dtype=np.uint8)
    aimdo.hostbuf_to_tensor(pinned).fill_(1)
    target = torch.empty(_LINK_BYTES, dtype=torch.uint8, device=device)
    sources = {"from pinned RAM": pinned.address, "from other RAM": pageable.ctypes.data}
    for label, source in sources.items() if device.type == "cuda" else [("within RAM", pinned.address)]:
        seconds = min(_time_copy(backend, target.data_ptr(), source) for _ in range(_LINK_REPEATS))
        yield (
            label,
            f"{_LINK_BYTES / seconds / 1e9:.1f} GB/s (best of {_LINK_REPEATS} x {size_text(_LINK_BYTES)})",
        )
    if device.type == "cuda":
        yield "locking files", _try_locking_a_file(backend)


def _time_copy(backend: aimdo.Backend, target: int, source: int) -> float:
    start = backend.create_event(timed=True)
    end = backend.create_event(timed=True)
    stream = backend.copy_stream
    try:
        backend.record(start, stream)
        backend.copy_to_device(target, source, _LINK_BYTES, stream)
        backend.record(end, stream)
        backend.synchronize(end)
        return backend.seconds_between(start, end)
    finally:
        backend.destroy_event(start)
        backend.destroy_event(end)


def _try_locking_a_file(backend: aimdo.Backend) -> str:
    otherwise = "so streamed layers take a pinned copy"
    if not backend.locks_files:
        return f"the driver cannot, {otherwise}"
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(bytes(mmap.ALLOCATIONGRANULARITY))
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
            address = np.frombuffer(mapping, dtype=np.uint8).ctypes.data
            try:
                backend.lock(address, len(mapping), read_only=True)
            except aimdo.DriverError as error:
                return f"{error}, {otherwise}"
            backend.unlock(address)
    return "works on a temporary file, so streaming needs no second copy in RAM"


def _ram() -> Rows:
    yield "memory", "{} available of {}".format(*map(size_text, ram.system_ram()))
    container = ram.container_ram()
    yield "container limit", size_text(container[1]) if container else "none"
    budget = aimdo.DEFAULT_LOCK_BUDGET
    yield "may be locked", f"{size_text(budget.room())} now, {size_text(budget.limit())} at most"


def _kernels(device: torch.device, matmul: str) -> Rows:
    """Formats that share a kernel and a reason share a line."""
    dtype = describe(device).usual_dtype
    formats: dict[tuple[str, str], list[str]] = {}
    for weight in _sample_weights(dtype):
        plan = quant.plan_linear(weight, dtype, device, matmul, round_floats=True)
        formats.setdefault((plan.kernel, plan.reason), []).append(weight.label)
    for (kernel, reason), labels in formats.items():
        yield "formats", ", ".join(labels)
        yield "  kernel", kernel
        yield "  because", reason or "it is the first choice"


def _speed(device: torch.device, quick: bool) -> Rows:
    card = describe(device)
    if quick or not card.is_cuda:
        yield "not timed", "--quick was given" if quick else "there is no NVIDIA card"
    elif (free := aimdo.device_memory(device)[0]) < _TIMING_BYTES:
        yield (
            "not timed",
            f"only {size_text(free)} of the card is free. Unload ComfyUI's models, and try again.",
        )
    else:
        with torch.cuda.device(device):
            yield from timings.report(card.usual_dtype, card)


def _sample_weights(dtype: torch.dtype) -> Iterator[quant.PackedWeight]:
    """One layer of each format. The choice of a kernel never depends on the values."""
    side = _SAMPLE_SIDE
    values, scales = torch.ones(side, side, dtype=dtype), torch.ones(side)
    yield quant.PackedWeight.plain(values)
    yield quant.PackedWeight.plain(values.to(torch.float8_e4m3fn))
    for format in (*quant.WRITABLE_FORMATS, "int8_tensorwise"):
        yield quant.quantize(values, format)
    nibbles = torch.zeros(side, side // 2, dtype=torch.int8)
    yield quant.get_layout_class("convrot_w4a4").read({"weight": nibbles, "weight_scale": scales}, {})
    for layout in quant.QUANT_ALGOS.values():
        if issubclass(layout, GroupedInt8Layout):
            codes = torch.zeros(side, side * layout.bits // 8, dtype=torch.int8)
            groups = torch.ones(side, side // 16).to(torch.float8_e4m3fn)
            yield layout.read({"weight": codes, "weight_s_rel": groups, "weight_s_channel": scales}, {})
        elif issubclass(layout, BlockwiseLayout):
            codes = torch.zeros(side, side, dtype=layout.dtype)
            yield layout.read({"weight": codes, "weight_scale": torch.ones(side // 128, side // 128)}, {})
        elif issubclass(layout, GgufLayout):
            blocks = torch.zeros(side, side // layout.block_values * layout.block_bytes, dtype=torch.uint8)
            yield layout.read({"weight": blocks}, {})


def _dla() -> Rows:
    try:
        from cuda.bindings import cudla
    except ImportError:
        yield (
            "engines",
            "none found: cuda.bindings.cudla is not installed (it comes with recent cuda-bindings 13)",
        )
        return
    try:
        count, version = cudla.device_get_count(), cudla.get_version()
    except cudla.CudlaError as error:
        yield "engines", f"none: cuDLA answered {first_line(error)}"
    except (OSError, RuntimeError):
        yield "engines", "none: the cuDLA library is absent, as it is on anything but a Jetson or DRIVE board"
    else:
        yield "engines", f"{count}, with cuDLA {version // 10**6}.{version // 1000 % 1000}.{version % 1000}"
