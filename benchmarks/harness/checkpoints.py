"""Writes checkpoints of seeded random weights, quantized by comfy-kitchen and not by the code under test."""

from __future__ import annotations

import json
import math
import os
import subprocess
import sys
import threading
import zlib
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .tensor_file import Piece, write_pieces


class Format(NamedTuple):
    layout: str  # comfy-kitchen's name
    options: dict[str, Any]  # for its quantizer
    marker: dict[str, Any]  # the layer's `comfy_quant` entry
    multiple: int = 32  # of the input features; other layers stay in bf16


FORMATS = {
    "fp8": Format("TensorCoreFP8Layout", {}, {"format": "float8_e4m3fn"}),
    "fp8_e5m2": Format("TensorCoreFP8Layout", {"dtype": torch.float8_e5m2}, {"format": "float8_e5m2"}),
    "int8": Format("TensorWiseINT8Layout", {"per_channel": True}, {"format": "int8_tensorwise"}),
    "int8_convrot": Format(
        "TensorWiseINT8Layout",
        {"per_channel": True, "convrot": True},
        {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256},
        multiple=256,
    ),
    "nvfp4": Format("TensorCoreNVFP4Layout", {}, {"format": "nvfp4"}),
    "mxfp8": Format("TensorCoreMXFP8Layout", {}, {"format": "mxfp8"}),
}
_FOLDERS = {
    "clip": "text_encoders",
    "t5": "text_encoders",
    "qwen3": "text_encoders",
    "vae": "vae",
    "controlnet": "controlnet",
}
_STACKS = ("blocks.", "block.", "layers.", "_refiner.")
# The first that is part of a weight's name scales it.
_GAINS = {
    "selfattention.q.": 1 / 8,  # T5 leaves the division by the root of the head size to its weights
    # Flux.2 and Qwen-Image modulate by the time alone, whose embedding is small: the gates would be shut.
    "stream_modulation": 2.0,
    "time_text_embed.timestep_embedder.linear_2": 3.0,
    "mod": 0.5,  # modulation gates whole branches
    "adaln": 0.5,
}
_NARROWEST = 64  # rows; converters leave such layers as LTX's gates for each head alone


class Parameter(NamedTuple):
    name: str
    role: str  # linear, conv, embedding, norm, offset, table, curves or frequencies
    shape: tuple[int, ...]

    @property
    def in_block(self) -> bool:
        """Whether it is a Linear of a repeated block: the layers that converters and trainers touch."""
        return self.role == "linear" and any(part in self.name for part in _STACKS)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.role in ("curves", "frequencies") else torch.bfloat16


def seeded_normal(name: str, shape: tuple[int, ...], seed: int, device: torch.device) -> torch.Tensor:
    """Depends on nothing but its arguments, so all formats of a model hold the same weights."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed}/{name}".encode()))
    return torch.randn(shape, generator=generator, device=device)


def random_weight(parameter: Parameter, seed: int, device: torch.device) -> torch.Tensor:
    """Keeps activations near unit size, so that every layer shows in the result and errors stay errors."""
    name, role, shape = parameter
    values = seeded_normal(name, shape, seed, device)
    if role in ("linear", "conv"):
        values *= _gain(name) / math.sqrt(math.prod(shape[1:]))
    elif role == "norm":
        values = 1 + values / 10
    elif role == "offset":
        values *= 0.02
    elif role == "table":
        values *= 0.3
    elif role == "curves":  # smooth along the rows, which stand for the time
        time = torch.linspace(0, 1, shape[0], device=device)[:, None]
        values = math.sqrt(2) * torch.cos(3 * (values[0] * time + values[1]))
    elif role == "frequencies":
        values = 10_000 ** -(torch.arange(shape[0], device=device) / shape[0])
    return values.to(parameter.dtype)


def _gain(name: str) -> float:
    name = name.removeprefix("model.").lower()
    return next((gain for part, gain in _GAINS.items() if part in name), 1.0)


def _quantized(weight: torch.Tensor, format: str) -> dict[str, torch.Tensor]:
    from comfy_kitchen.tensor import QuantizedTensor

    layout, options, marker, _ = FORMATS[format]
    tensors = dict(QuantizedTensor.from_float(weight, layout, **options).state_dict("weight"))
    if format == "mxfp8":
        tensors["weight_scale"] = tensors["weight_scale"].view(torch.uint8)
    tensors["comfy_quant"] = torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
    return tensors


@cache
def _quantized_layout(shape: tuple[int, ...], format: str, device: torch.device) -> dict[str, torch.Tensor]:
    sample = _quantized(torch.ones(shape, dtype=torch.bfloat16, device=device), format)
    return {suffix: tensor.to("meta") for suffix, tensor in sample.items()}


class ModelFolder:
    """A ComfyUI `models` folder whose files are generated on demand, on `device`."""

    def __init__(self, comfy: Path, root: Path, device: torch.device | str = "cpu") -> None:
        self.root = root
        self.device = torch.device(device)
        self._comfy = comfy
        self._architectures: dict[str, Any] = {}
        self._describing = threading.Lock()
        # The host rescans a folder when it changes, but may not notice one that appears later.
        for folder in {"diffusion_models", "checkpoints", "loras", *_FOLDERS.values()}:
            (root / folder).mkdir(parents=True, exist_ok=True)

    def has(self, architecture: str) -> bool:
        """Whether it is one of architectures.py's models, and this ComfyUI has its class."""
        with self._describing:
            if not self._architectures:
                self._architectures = self._describe()
        return architecture in self._architectures

    def parameters(self, architecture: str) -> list[Parameter]:
        tensors = self._description(architecture)["tensors"]
        return [Parameter(name, role, tuple(shape)) for name, (role, shape) in tensors.items()]

    def _description(self, architecture: str) -> Any:
        if not self.has(architecture):
            raise LookupError(f"The ComfyUI at {self._comfy} has no class for {architecture}.")
        return self._architectures[architecture]

    def _describe(self) -> dict[str, Any]:
        path = os.pathsep.join(filter(None, [str(self._comfy), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, str(Path(__file__).with_name("architectures.py"))]
        done = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"Could not build the models of the ComfyUI at {self._comfy}:\n{done.stderr}")
        return dict(json.loads(done.stdout.splitlines()[-1]))

    def path(self, architecture: str, format: str = "bf16", seed: int = 0) -> Path:
        folder = _FOLDERS.get(architecture.split("_")[0], "diffusion_models")
        return self.root / folder / f"{architecture}-{format}-{seed}.safetensors"

    def model(self, architecture: str, format: str = "bf16", seed: int = 0) -> str:
        """Writes a model unless it is there, and returns its name in the loader's menu.

        `format` is "bf16", a key of FORMATS, or several joined by "+", which the layers then take in turn.
        """
        path = self.path(architecture, format, seed)
        if not path.exists():
            metadata = self._description(architecture)["metadata"]
            self._write(path, self._pieces(architecture, format, seed, ""), metadata)
        return path.name

    def checkpoint(self, name: str, parts: Mapping[str, tuple[str, str]]) -> str:
        """Writes an all-in-one checkpoint. `parts` maps each key prefix to an architecture and a format."""
        path = self.root / "checkpoints" / name
        if not path.exists():
            pieces = [piece for prefix, part in parts.items() for piece in self._pieces(*part, 0, prefix)]
            self._write(path, pieces, {})
        return name

    def _write(self, path: Path, pieces: list[Piece], metadata: Mapping[str, str]) -> None:
        unfinished = path.with_suffix(".part")
        try:
            write_pieces(unfinished, pieces, metadata)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)

    def _pieces(self, architecture: str, format: str, seed: int, prefix: str) -> list[Piece]:
        formats = format.split("+")
        pieces, turn = [], 0
        for parameter in self.parameters(architecture):
            chosen = formats[turn % len(formats)] if parameter.in_block else "bf16"
            turn += parameter.in_block
            if chosen != "bf16" and (
                parameter.shape[1] % FORMATS[chosen].multiple or parameter.shape[0] < _NARROWEST
            ):
                chosen = "bf16"
            pieces.append(self._piece(parameter, chosen, seed, prefix + parameter.name))
        return pieces

    def _piece(self, parameter: Parameter, format: str, seed: int, key: str) -> Piece:
        weight = partial(random_weight, parameter, seed, self.device)
        if format == "bf16":
            layout = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            return Piece({key: layout}, lambda: {key: weight()})

        def named(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            return {key.removesuffix("weight") + suffix: tensor for suffix, tensor in tensors.items()}

        layouts = _quantized_layout(parameter.shape, format, self.device)
        return Piece(named(layouts), lambda: named(_quantized(weight(), format)))
