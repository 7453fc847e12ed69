"""Finds out whether a loader takes a file. It builds the model as the loader does, and pages nothing."""

from __future__ import annotations

from pathlib import Path

from .... import quant
from ..options import LoadOptions
from ..server.progress import progress
from . import loading, probe

_ONLY_CHECK = LoadOptions(only_check=True)


def verdict(folder: str, path: Path) -> str:
    """For a file that can be opened: a sentence if the folder's loader takes it, and else its refusal."""
    if name := probe.missing_internal():
        return f"Whether it loads is not checked: this ComfyUI has no {name}."
    if folder == "text_encoders":
        return _of_encoder(path)
    is_checkpoint = folder == "checkpoints"
    loader = "Load Quantized Checkpoint" if is_checkpoint else "Load Quantized Model"
    try:
        loading.load_checkpoint(path, _ONLY_CHECK) if is_checkpoint else loading.load_model(path, _ONLY_CHECK)
    except quant.CheckpointError as error:
        return f"{error}\n\n{loader} refuses this file."
    return f"{loader} takes this file."


def _of_encoder(path: Path) -> str:
    """What the host builds depends on `type`, which the file does not tell."""
    entries = quant.open_checkpoint(path).entries
    # Wan's T5 has its tokenizer in the file. The default type would find faults that it does not have.
    likeliest = "wan" if "spiece_model" in entries and "shared.weight" in entries else "stable_diffusion"
    types, refusals = list(dict.fromkeys([likeliest, *loading.clip_types()])), list[str]()
    report = progress(len(types))
    for clip_type in types:
        try:
            loading.load_clip([path], clip_type, _ONLY_CHECK)
        except (quant.CheckpointError, OSError) as error:  # The host may lack a type's tokenizer.
            refusals.append(str(error))
            report(len(refusals))
        else:
            return "Load Quantized CLIP takes this file" + (f", with type {clip_type}." if refusals else ".")
    return f"{refusals[0]}\n\nLoad Quantized CLIP refuses this file by itself, with every type."
