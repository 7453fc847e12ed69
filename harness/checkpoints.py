"""Writes checkpoints of seeded random weights, quantized by comfy-kitchen and not by the code under test."""

from __future__ import annotations

import io
import json
import math
import os
import re
import subprocess
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .gguf_file import Q4_0_BLOCK, q4_0, write_gguf
from .tensor_file import Piece, write_pieces, write_tensors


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
    "gemma4": "text_encoders",
    "gemma3": "text_encoders",
    "umt5": "text_encoders",
    "vae": "vae",
    "controlnet": "controlnet",
    "patch": "model_patches",
    "upsampler": "latent_upscale_models",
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


def _fits(shape: tuple[int, ...], format: str) -> bool:
    multiple = Q4_0_BLOCK if format == "q4_0" else FORMATS[format].multiple
    return shape[0] >= _NARROWEST and shape[1] % multiple == 0


def _stored(weight: torch.Tensor, format: str, *, gguf: bool) -> dict[str, torch.Tensor]:
    if format == "q4_0":
        return {"weight": q4_0(weight)}
    if gguf:
        return {"weight": weight.half() if weight.ndim == 2 else weight.float()}
    return {"weight": weight} if format == "bf16" else _quantized(weight, format)


def _named(key: str, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A parameter's tensors by their keys in the file. The one called "weight" is the parameter itself."""
    layer = key.removesuffix("weight")
    return {key if suffix == "weight" else layer + suffix: tensor for suffix, tensor in tensors.items()}


def _tokenizer_of_one_word() -> torch.Tensor:
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return torch.tensor(list(words.to_str().encode()), dtype=torch.uint8)


def _tokenizer_of_letters() -> torch.Tensor:
    import sentencepiece

    model, letters = io.BytesIO(), iter(["the quick brown fox jumps over a lazy dog"])
    options = {"model_type": "char", "vocab_size": 30, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=letters, model_writer=model, **options)
    return torch.tensor(list(model.getvalue()), dtype=torch.uint8)


def _write(path: Path, writer: Callable[..., None], *contents: object) -> None:
    unfinished = path.with_suffix(".part")
    try:
        writer(unfinished, *contents)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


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
        suffix = "gguf" if format == "q4_0" else "safetensors"
        return self.root / folder / f"{architecture}-{format}-{seed}.{suffix}"

    def model(self, architecture: str, format: str = "bf16", seed: int = 0) -> str:
        """Writes a model unless it is there, and returns its name in the loader's menu.

        `format` is "bf16", a key of FORMATS, or several joined by "+", which the layers then take in turn.
        """
        path = self.path(architecture, format, seed)
        if not path.exists():
            metadata = self._description(architecture)["metadata"]
            _write(path, write_pieces, self._pieces(architecture, format, seed, ""), metadata)
        return path.name

    def draft(
        self,
        architecture: str,
        format: str,
        more: Mapping[str, torch.Tensor] | None = None,
        path: Path | None = None,
    ) -> Callable[[], None]:
        """Makes a model in RAM whose blocks all hold the first one's weights, and returns its writer.

        The writer needs no device, so it can run while a server is timed. `format` may also be "q4_0".
        A file with `more` tensors needs a `path` of its own.
        """
        tensors = {**(more or {}), **self._drafted(architecture, format)}
        path = path or self.path(architecture, format)
        if format == "q4_0":
            return partial(_write, path, write_gguf, architecture.split("_")[0], tensors)
        return partial(_write, path, write_tensors, tensors, self._description(architecture)["metadata"])

    def draft_checkpoint(self, name: str, parts: Mapping[str, tuple[str, str]]) -> Callable[[], None]:
        """`draft` for an all-in-one checkpoint. Its header has the `config` of each part."""
        tensors, config = {}, dict[str, Any]()
        for prefix, (architecture, format) in parts.items():
            tensors |= {prefix + key: value for key, value in self._drafted(architecture, format).items()}
            config |= json.loads(self._description(architecture)["metadata"].get("config", "{}"))
        path = self.root / "checkpoints" / name
        return partial(_write, path, write_tensors, tensors, {"config": json.dumps(config)})

    def _drafted(self, architecture: str, format: str) -> dict[str, torch.Tensor]:
        distinct: dict[tuple[Parameter, str], dict[str, torch.Tensor]] = {}
        tensors = {}
        for parameter, chosen in self._formats(architecture, format):
            first = parameter._replace(name=re.sub(r"(blocks?|layers|refiner)\.\d+", r"\1.0", parameter.name))
            if (first, chosen) not in distinct:
                stored = _stored(random_weight(first, 0, self.device), chosen, gguf=format == "q4_0")
                distinct[first, chosen] = {suffix: tensor.cpu() for suffix, tensor in stored.items()}
            tensors |= _named(parameter.name, distinct[first, chosen])
        if architecture.startswith("gemma4"):
            tensors["tokenizer_json"] = _tokenizer_of_one_word()
        if architecture.startswith(("gemma3", "umt5")):
            tensors["spiece_model"] = _tokenizer_of_letters()
        return tensors

    def checkpoint(self, name: str, parts: Mapping[str, tuple[str, str]]) -> str:
        """Writes an all-in-one checkpoint. `parts` maps each key prefix to an architecture and a format."""
        path = self.root / "checkpoints" / name
        if not path.exists():
            pieces = [piece for prefix, part in parts.items() for piece in self._pieces(*part, 0, prefix)]
            _write(path, write_pieces, pieces, {})
        return name

    def _formats(self, architecture: str, format: str) -> Iterator[tuple[Parameter, str]]:
        turns = cycle(format.split("+"))
        for parameter in self.parameters(architecture):
            chosen = next(turns) if parameter.in_block else "bf16"
            yield parameter, chosen if chosen == "bf16" or _fits(parameter.shape, chosen) else "bf16"

    def _pieces(self, architecture: str, format: str, seed: int, prefix: str) -> list[Piece]:
        formats = self._formats(architecture, format)
        return [
            self._piece(parameter, chosen, seed, prefix + parameter.name) for parameter, chosen in formats
        ]

    def _piece(self, parameter: Parameter, format: str, seed: int, key: str) -> Piece:
        weight = partial(random_weight, parameter, seed, self.device)
        if format == "bf16":
            layout = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            return Piece({key: layout}, lambda: {key: weight()})

        layouts = _quantized_layout(parameter.shape, format, self.device)
        return Piece(_named(key, layouts), lambda: _named(key, _quantized(weight(), format)))
