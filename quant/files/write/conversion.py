"""Quantizes a model layer by layer into a file that stock ComfyUI reads."""

from __future__ import annotations

import fnmatch
import logging
import math
import os
import re
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from ...errors import CheckpointError, excerpt
from ...known_formats import get_layout_class
from ...ops import plan_quantize
from ...packed import MARKER, PackedWeight
from ...quantizer import WRITABLE_FORMATS
from ...selection import is_lookup_table, should_quantize
from ..checkpoint import DECLARATION_KEYS
from ..encoders import open_encoders
from ..kinds import guess_kind, has_diffusers_names
from ..mapped import in_ram
from .writer import write_safetensors

logger = logging.getLogger(__name__)

Entries = Mapping[str, Tensor | PackedWeight]
Progress = Callable[[int], None]

# These describe the source's bytes, and would be false of the result.
_STALE_METADATA = (*DECLARATION_KEYS, "modelspec.hash_sha256", "sshs_model_hash", "sshs_legacy_hash")

# Stock ComfyUI builds CLIP encoders, and these kinds of model, from layers that ignore scales.
_CLIP_LAYER = re.compile(r"(?:text|vision)_model\.encoder\.|transformer\.resblocks\.")
_FLOAT_ONLY_KINDS = ("LoRA", "VAE", "ControlNet", "vision encoder", "vision tower")


@dataclass(frozen=True)
class ConversionReport:
    path: Path
    format: str
    #: 0 if it is not known.
    source_bytes: int
    file_bytes: int
    #: For each quantized layer, the norm of its error over the norm of its weight.
    errors: dict[str, float]
    #: Weights that were packed in a way that stock ComfyUI misreads, and are now bfloat16.
    decoded: tuple[str, ...]
    #: How many of the quantized layers were in another such format, whose error they keep too.
    requantized: int = 0

    def summary(self) -> str:
        sizes = ", from ".join(format_bytes(size) for size in (self.file_bytes, self.source_bytes) if size)
        if not self.errors:
            return f"Wrote {self.path}: {sizes}. Its layers were in {self.format} already."
        mean = statistics.fmean(self.errors.values())
        worst = max(self.errors, key=self.errors.__getitem__)
        again = f" {self.requantized} were quantized already, and that error comes on top."
        return (
            f"Wrote {self.path}: {sizes}. {len(self.errors)} layers became {self.format}, with a mean error "
            f"of {mean:.2%} and at worst {self.errors[worst]:.2%}, in {excerpt(worst, 200)}."
        ) + (again if self.requantized else "")

    def text(self) -> str:
        """Each layer's error, then the summary."""
        lines = [f"{error:7.2%}  {excerpt(name, 200)}" for name, error in self.errors.items()]
        lines += [
            f"decoded  {excerpt(name, 200)} (stock ComfyUI cannot read it packed)" for name in self.decoded
        ]
        return "\n".join([*lines, self.summary()])


def convert_file(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    format: str,
    *,
    skip_layers: str = "",
    device: torch.device | str = "cpu",
    progress: Callable[[int], Progress] | None = None,
) -> ConversionReport:
    """`save_quantized` for a file. `progress(total)` returns the callback."""
    if Path(target).suffix.lower() == ".gguf":
        problem = "the result is a safetensors file, which no other program would read under this name"
        raise CheckpointError(target, problem, "Give it a name that ends in .safetensors.")
    (checkpoint,) = open_encoders([source])
    entries = checkpoint.entries
    if (kind := guess_kind(entries)) in _FLOAT_ONLY_KINDS:
        raise CheckpointError(source, f"this is a {kind}", "Convert a diffusion model or a text encoder.")
    if has_diffusers_names(entries):
        raise CheckpointError(
            source,
            "its layers have Diffusers names, and stock ComfyUI drops the scales when it renames those",
            "Load it in ComfyUI and save it with the SaveQuantizedModel node.",
        )
    if "encoder.block.0.layer.0.layer_norm.weight" in entries and not any(
        "block.23." in key for key in entries
    ):
        logger.warning(
            "%s: stock ComfyUI ignores the scales of a T5 this small. Load it with LoadQuantizedCLIP.",
            checkpoint.name,
        )
    report_progress = progress(len(entries)) if progress else None

    def after_entry(done: int) -> None:
        for file in checkpoint.files:
            file.check_unchanged()
        if report_progress:
            report_progress(done)

    report = save_quantized(
        entries,
        target,
        format,
        metadata=checkpoint.metadata,
        skip_layers=skip_layers,
        device=device,
        progress=after_entry,
    )
    return replace(report, source_bytes=sum(file.size for file in checkpoint.files))


def save_quantized(
    entries: Entries,
    path: str | os.PathLike[str],
    format: str,
    *,
    metadata: Mapping[str, str] | None = None,
    skip_layers: str = "",
    device: torch.device | str = "cpu",
    progress: Progress | None = None,
    read: Callable[[Tensor], Tensor] | None = None,
) -> ConversionReport:
    """Writes `entries` with the layers that `should_quantize` picks in `format`, holding one at a time.

    `skip_layers` lists parts of names, with `*` as a wildcard, between commas or on lines of their own.
    `progress` gets the number of entries done. Whatever it raises stops the work and removes the file.
    `read` gives the values of each of the entries' tensors when its turn comes.
    """
    path, device, read = Path(path), torch.device(device), read or in_ram
    if format not in WRITABLE_FORMATS:
        raise CheckpointError(
            path, f"{format} cannot be written", f"Choose one of: {', '.join(WRITABLE_FORMATS)}."
        )
    chosen = _choose(entries, path, format, skip_layers)
    plan = plan_quantize(format, device)
    errors: dict[str, float] = {}
    decoded: list[str] = []

    def convert(key: str, value: Tensor | PackedWeight) -> Tensor | PackedWeight:
        layer = key.removesuffix(".weight")
        if isinstance(value, Tensor):
            value = read(value)
        elif isinstance(value, PackedWeight):
            value = value.with_tensors({suffix: read(part) for suffix, part in value.tensors.items()})
            if _stock_reads(key, value) and (key not in chosen or value.label == format):
                return value
            value = value.with_tensors({suffix: part.to(device) for suffix, part in value.tensors.items()})
            if key not in chosen:
                decoded.append(layer)
                return value.dequantize(torch.bfloat16)
            value = value.dequantize(torch.float32)
        if key not in chosen:
            return value.to("cpu", value.dtype)
        # torch has no arithmetic on fp8, and bf16 holds it exactly.
        weight = value.to(device, value.dtype if value.dtype.itemsize > 1 else torch.bfloat16)
        packed = plan(weight)
        errors[layer] = relative_error(packed.dequantize(torch.float32), weight)
        if not math.isfinite(errors[layer]):
            raise CheckpointError(
                path, "the source weight is not finite", "Check the model and its LoRAs.", layer
            )
        return packed

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for done, (key, value) in enumerate(entries.items(), start=1):
            yield from _stored(key, convert(key, value)).items()
            if progress:
                progress(done)

    kept = {key: text for key, text in (metadata or {}).items() if key not in _STALE_METADATA}
    write_safetensors(path, tensors(), _possible_keys(entries, chosen, format), kept)
    source_bytes = sum(
        value.nbytes if isinstance(value, PackedWeight) else math.prod(value.shape) * value.dtype.itemsize
        for value in entries.values()
    )
    again = sum(_is_quantized(entries[f"{layer}.weight"]) for layer in errors)
    return ConversionReport(path, format, source_bytes, path.stat().st_size, errors, tuple(decoded), again)


def relative_error(decoded: Tensor, exact: Tensor) -> float:
    """Overwrites `decoded`. By rows first, since one f32 sum over millions of squares drifts."""

    def norm(values: Tensor) -> float:
        return float(torch.linalg.vector_norm(values, dim=-1, dtype=torch.float32).cpu().double().norm())

    exact = exact.float() if exact.element_size() > 4 else exact
    return norm(decoded.sub_(exact)) / (norm(exact) or 1.0)


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}" if count < 999.5 else f"{count:.0f} {unit}"
        count /= 1000
    return f"{count:.2f} GB"


def _choose(entries: Entries, path: Path, format: str, skip_layers: str) -> set[str]:
    skipped: set[str] = set()
    for pattern in filter(None, map(str.strip, re.split(r"[,\n]", skip_layers))):
        matches = [key for key in entries if fnmatch.fnmatchcase(key, f"*{pattern}*")]
        if not matches:
            problem = f"'{excerpt(pattern)}' in the layers to skip matches no layer"
            raise CheckpointError(
                path, problem, f"Use parts of names such as {excerpt(max(entries, key=len))}."
            )
        skipped.update(matches)
    chosen = {
        key
        for key, value in entries.items()
        if (isinstance(value, PackedWeight) or value.dtype.is_floating_point)
        and should_quantize(key, value.shape, format)
        and not _CLIP_LAYER.search(key)
    }
    if not chosen - skipped:
        raise CheckpointError(
            path,
            "no layer would be quantized",
            "Skip fewer layers."
            if chosen
            else "Only linear layers of 64 x 64 or more in numbered blocks are, and none of CLIP.",
        )
    return chosen - skipped


def _is_quantized(value: Tensor | PackedWeight) -> bool:
    """A file's fp8 without scales is a bare tensor."""
    return not value.is_float if isinstance(value, PackedWeight) else value.dtype.itemsize == 1


def _stock_reads(key: str, weight: PackedWeight) -> bool:
    if _CLIP_LAYER.search(key):
        return weight.is_plain
    return weight.stock_readable and (weight.layout.stock_looks_up or not is_lookup_table(key))


def _stored(key: str, value: Tensor | PackedWeight) -> Mapping[str, Tensor]:
    return value.state_dict(key.removesuffix("weight")) if isinstance(value, PackedWeight) else {key: value}


def _possible_keys(entries: Entries, chosen: set[str], format: str) -> Iterator[str]:
    for key, value in entries.items():
        yield from _stored(key, value)
        if key in chosen:
            layout = get_layout_class(format)
            for suffix in (*layout.required, *layout.optional, MARKER):
                yield key.removesuffix("weight") + suffix
