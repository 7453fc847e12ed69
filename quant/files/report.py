"""What a model file holds and how it would run here, from its header and its scales."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import excerpt
from ..kernels.card import describe
from ..ops import plan_decode, plan_linear
from ..ops.plans import Plan
from ..packed import PackedWeight, dtype_label
from ..selection import roundable_floats
from .encoders import open_encoders
from .kinds import guess_kind
from .suspects import suspects as suspect_tensors
from .write.conversion import format_bytes

# A weight's scale is its largest value over 127 or more. One above this is more likely a reciprocal.
_LARGEST_PLAUSIBLE_SCALE = 100.0
_LISTED_SUSPECTS = 20


def inspect_checkpoint(
    path: str | os.PathLike[str],
    device: torch.device | str = "cpu",
    matmul: str = "auto",
    kernels: str = "auto",
) -> dict[str, Any]:
    """A report made of JSON's types. Raises `CheckpointError` for a file that cannot be read.

    Only ComfyUI knows whether the tensors make a whole model. `suspect_tensors` lists signs that they do not.
    """
    (checkpoint,) = open_encoders([path])
    device, dtype = torch.device(device), describe(device).usual_dtype
    formats: dict[str, dict[str, Any]] = {}
    suspects = []
    kind, weights = guess_kind(checkpoint.entries), dict(_weights(checkpoint.entries))
    # As the loaders treat them, text encoders are exact by default and keep their floats.
    is_encoder = kind == "text encoder"
    mode = "exact" if is_encoder and matmul == "auto" else matmul
    linears = {
        key.removesuffix(".weight"): weight for key, weight in weights.items() if len(weight.shape) == 2
    }
    rounded = set() if is_encoder else roundable_floats(linears)
    for key, entry in checkpoint.entries.items():
        label = entry.label if isinstance(entry, PackedWeight) else dtype_label(entry)
        row = formats.setdefault(label, {"format": label, "tensors": 0, "bytes": 0, "kernels": []})
        row["tensors"] += 1
        row["bytes"] += entry.nbytes
        layer = key.removesuffix(".weight")
        if key in weights and len(entry.shape) == 2:
            plan = plan_linear(weights[key], dtype, device, mode, kernels, round_floats=layer in rounded)
            _tally(row["kernels"], plan)
        elif key in weights:
            _tally(row["kernels"], plan_decode(weights[key], dtype, device, kernels))
        if isinstance(entry, PackedWeight):
            suspects += [{"layer": layer, "problem": text} for text in _suspicions(entry)]
    return {
        "file": checkpoint.name,
        "files": [file.path.name for file in checkpoint.files],
        "bytes": sum(file.size for file in checkpoint.files),
        "dialect": checkpoint.dialect,
        "kind": kind,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "matmul": matmul,
        "formats": sorted(formats.values(), key=lambda row: -row["bytes"]),
        "suspect_scales": suspects,
        "suspect_tensors": list(itertools.islice(suspect_tensors(checkpoint.entries), _LISTED_SUSPECTS)),
        "notes": list(checkpoint.notes),
    }


def report_text(report: dict[str, Any]) -> str:
    kind = f", {report['kind']}" if report["kind"] else ""
    parts = f" in {len(report['files'])} files" if len(report["files"]) > 1 else ""
    lines = [
        f"{excerpt(report['file'], 400)}: {format_bytes(report['bytes'])}{parts}{kind}",
        f"Dialect: {report['dialect']}",
        f"Formats, and their kernels on {report['device']} with matmul={report['matmul']}:",
    ]
    for row in report["formats"]:
        lines.append(f"  {row['format']:<26}{format_bytes(row['bytes']):>10}{row['tensors']:>7} tensors")
        lines += [f"    {use['layers']} x {use['kernel']}: {use['reason']}" for use in row["kernels"]]
    suspects = report["suspect_scales"]
    lines.append(f"Suspect scales: {len(suspects) or 'none'}")
    lines += [f"  {excerpt(item['layer'], 200)}: {item['problem']}" for item in suspects[:_LISTED_SUSPECTS]]
    if len(suspects) > _LISTED_SUSPECTS:
        lines.append(f"  and {len(suspects) - _LISTED_SUSPECTS} more")
    if tensors := report["suspect_tensors"]:
        lines += ["Suspect tensors, which some good files have too:", *(f"  {text}" for text in tensors)]
    return "\n".join(lines + [f"Note: {note}" for note in report["notes"]])


def _weights(entries: Mapping[str, Tensor | PackedWeight]) -> Iterator[tuple[str, PackedWeight]]:
    """The entries that get a kernel."""
    for key, entry in entries.items():
        if isinstance(entry, PackedWeight):
            yield key, entry
        elif entry.ndim == 2 and entry.numel() and entry.is_floating_point() and key.endswith(".weight"):
            yield key, PackedWeight.plain(entry)


def _tally(uses: list[dict[str, Any]], plan: Plan) -> None:
    for use in uses:
        if (use["kernel"], use["reason"]) == (plan.kernel, plan.reason):
            use["layers"] += 1
            return
    uses.append({"kernel": plan.kernel, "reason": plan.reason, "layers": 1})


def _suspicions(weight: PackedWeight) -> Iterator[str]:
    """Scales that give a definite value, but not one that a working converter is likely to have meant."""
    for suffix, scale in weight.tensors.items():
        if suffix in ("weight", "weight_codebook", "weight_correction"):
            continue
        codes = scale.element_size() == 1
        low, high = map(float, (scale.view(torch.uint8) if codes else scale).aminmax())
        if low == high == 0:
            yield f"{suffix} is zero, so the layer does nothing: untrained, or a hole in the download"
        elif low < 0:
            yield f"{suffix} is negative ({low:.3g})"
        elif suffix.startswith("weight_scale") and not codes and high > _LARGEST_PLAUSIBLE_SCALE:
            yield f"{suffix} is very large ({high:.3g}), and may be the reciprocal of the true scale"
