"""CUDA C++ to machine code, through NVRTC and the disk cache. Needs no card."""

from __future__ import annotations

import functools
import hashlib
import logging
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..errors import first_line
from . import cache
from .card import HOPPER
from .errors import BuildError

logger = logging.getLogger("paged_quant")

SOURCE_FOLDER = Path(__file__).parent / "cuda"

# Fused multiply-adds would round differently from the twins. Kernels call fmaf where they want one.
_OPTIONS = ("--std=c++17", "--device-as-default-execution-space", "--fmad=false")


@dataclass(frozen=True)
class Source:
    """The kernel `name` of cuda/`name`.cu, with the macros that specialize it."""

    name: str
    macros: tuple[tuple[str, str | int], ...]

    @classmethod
    def of(cls, name: str, params: struct.Struct, **macros: str | int) -> Source:
        """`params` packs the kernel's one argument, and the kernel checks at compile time that they agree."""
        return cls(name, (("PARAMS_BYTES", params.size), *macros.items()))

    def number(self, macro: str) -> int:
        """The value of a numeric macro, or 0 as in the preprocessor."""
        return int(dict(self.macros).get(macro, 0))


def build(source: Source, generation: int, target: int) -> bytes:
    """Machine code for the card `target`, using no instruction newer than `generation`."""
    binary = cached(source, generation, target)
    if binary is None:
        require_target(target)
        text = _text(source, generation)
        binary = _compile(_nvrtc()[0], source.name, text, _options(target))
        cache.write(entry_name(source.name, text, target), binary)
    return binary


def require_target(target: int) -> None:
    nvrtc, version = _nvrtc()
    if target not in nvrtc.nvrtcGetSupportedArchs()[1]:
        raise BuildError(
            f"NVRTC {version} cannot compile for sm_{target}. Install a torch built for this card"
        )


def cached(source: Source, generation: int, target: int) -> bytes | None:
    return cache.read(entry_name(source.name, _text(source, generation), target))


def entry_name(name: str, text: str, target: int) -> str:
    """For the cache. It changes with the sources, the card and NVRTC."""
    key = hashlib.sha256(repr((_nvrtc()[1], _options(target), text, _files_digest())).encode()).hexdigest()
    return f"{name}-sm{target}-{key[:32]}.bin"


def _text(source: Source, generation: int) -> str:
    macros = (("ARCH", generation), *source.macros)
    lines = (f"#define {name} {value if isinstance(value, str) else int(value)}\n" for name, value in macros)
    return f'{"".join(lines)}#include "{source.name}.cu"\n'


def _options(target: int) -> tuple[str, ...]:
    # Left to itself, it would start the driver to keep a second copy of each kernel in the driver's cache.
    uncached = ("--no-cache",) if int(_nvrtc()[1].partition(".")[0]) >= 13 else ()
    # wgmma exists only in the "a" variant, which runs on Hopper and nothing later.
    return f"--gpu-architecture=sm_{target}{'a' if target == HOPPER else ''}", *_OPTIONS, *uncached


def install_advice() -> str:
    major = (torch.version.cuda or "13").split(".")[0]
    library = "nvidia-cuda-nvrtc-cu12" if major == "12" else f"nvidia-cuda-nvrtc=={major}.*"
    return f'To match torch, run: pip install "cuda-bindings=={major}.*" "{library}"'


def _nvrtc() -> tuple[Any, str]:
    found = _find_nvrtc()
    if isinstance(found, str):
        raise BuildError(found)
    return found


@functools.cache
def _find_nvrtc() -> tuple[Any, str] | str:
    """The module and its version, or what is wrong. A failure is cached too: the search is slow."""
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        cause = first_line(error)[:120]
        return f"NVRTC is not available ({cause}). {install_advice()}"
    if torch.version.cuda and major > int(torch.version.cuda.split(".")[0]):
        # The driver is known to run torch's CUDA, and may be too old for this one's machine code.
        return f"NVRTC is for CUDA {major} but torch for CUDA {torch.version.cuda}. {install_advice()}"
    return nvrtc, f"{major}.{minor}"


@functools.cache
def _files() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(SOURCE_FOLDER.glob("*.cu*"))}


@functools.cache
def _files_digest() -> str:
    return hashlib.sha256(repr(_files()).encode()).hexdigest()


def _compile(nvrtc: Any, name: str, text: str, options: tuple[str, ...]) -> bytes:
    # The files are passed from memory: NVRTC cannot open every path that Windows allows.
    files = _files()
    status, program = nvrtc.nvrtcCreateProgram(
        text.encode(), b"main.cu", len(files), [*files.values()], [*files]
    )
    if status:
        raise BuildError(f"NVRTC could not start on {name}.cu: {status.name}")
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        raw = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, raw)
        if log := raw.rstrip(b"\0").decode(errors="replace"):
            # The panel has room for one line. A bug report needs them all, and the macros.
            level = logging.INFO if status else logging.DEBUG
            logger.log(level, "PagedQuant: NVRTC says of\n%s\n%s", text, log)
        if status:
            first_error = next((line for line in log.splitlines() if "error" in line), status.name)
            raise BuildError(f"{name}.cu did not compile: {first_error.strip()}")
        binary = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
