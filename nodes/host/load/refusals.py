"""Says why the host built no model from a file, or the wrong one, and what the user can do."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Sequence
from typing import Any

import comfy.model_detection
import comfy.sd
import torch
from torch import Tensor

from .... import quant
from ....quant.errors import excerpt
from ....quant.files.suspects import suspects
from ....quant.files.tokenizer_bytes import is_tokenizer
from ....quant.packed import Entry
from .witness import Offer

INCOMPLETE = (
    "The file is a part of a model, or the program that wrote it dropped tensors. Use another release."
)
_LOADERS = {
    "LoRA": "Load it with a LoRA loader.",
    "VAE": "Load it with LoadQuantizedVAE or Load VAE.",
    "ControlNet": "Load it with Load ControlNet Model.",
    "diffusion model": "Load it with LoadQuantizedModel.",
    "text encoder": "Load it with LoadQuantizedCLIP.",
    "vision encoder": "Load it with Load CLIP Vision.",
    "vision tower": "Give it to LoadQuantizedCLIP as a second file, after its text encoder.",
    "all-in-one checkpoint": "Load it with LoadQuantizedCheckpoint.",
}
# The tensor that holds the tokenizer, by the host's name for the encoder.
_TOKENIZERS = {
    "tekken_model": r"MISTRAL|MINISTRAL",
    "spiece_model": r"GEMMA_[23]|T5_",
    "tokenizer_json": r"GEMMA_4|GPT_OSS",
}
# Mistral, which is as wide as the largest Qwen3, has no such norm.
_QWEN3_SIGN = "model.layers.0.self_attn.q_norm.weight"
_LISTED_SUSPECTS = 3


def names_of(files: Sequence[quant.Checkpoint]) -> str:
    return " + ".join(dict.fromkeys(file.name for file in files))


def shape_only(entry: Entry) -> Tensor:
    return torch.empty(entry.shape, device="meta")


def shapes_of(file: quant.Checkpoint) -> dict[str, Tensor]:
    """Enough of a state dict for the host's detection."""
    return {key: shape_only(entry) for key, entry in file.entries.items()}


def diffusion_config(state: dict[str, Tensor], metadata: dict[str, str]) -> Any:
    """What the host detects. None where it finds nothing, or trips over what it finds."""
    with contextlib.suppress(Exception):
        prefix = comfy.model_detection.unet_prefix_from_state_dict(state)
        prefix = prefix if any(key.startswith(prefix) for key in state) else ""
        return comfy.model_detection.detect_unet_config(state, prefix, metadata=metadata)
    return None


def encoder_name(state: dict[str, Tensor]) -> str:
    """The host's name for the text encoder that it would build, such as "QWEN3_4B". Empty if it has none."""
    with contextlib.suppress(AttributeError, LookupError):
        return str(comfy.sd.detect_te_model(state).name)
    return ""


def kind_of(file: quant.Checkpoint) -> str | None:
    kind = quant.guess_kind(file.entries)
    if kind is None and diffusion_config(shapes_of(file), file.metadata):
        return "diffusion model"
    return kind


def wrong_kind(file: quant.Checkpoint, wanted: str) -> quant.CheckpointError:
    kind = kind_of(file)
    if kind and kind != wanted:
        problem = f"this is {'an' if kind[0] == 'a' else 'a'} {kind}, and the loader needs the {wanted}"
        return quant.UnsupportedFile(file.path, problem, _LOADERS[kind])
    fix = "If it holds only a diffusion model, use LoadQuantizedModel. " if "checkpoint" in wanted else ""
    fix += "If it is a new architecture, update ComfyUI. Otherwise use a release that was made for ComfyUI."
    lost = _lost_signs(file) if wanted in ("diffusion model", "all-in-one checkpoint") else []
    problem = f"ComfyUI finds no {wanted} that it knows in this file{suspicion([file], lost)}"
    return quant.UnsupportedFile(file.path, problem, fix)


def _lost_signs(file: quant.Checkpoint) -> list[str]:
    """The keys that the host's detection looks for in vain, and with any of which it would find a model."""
    asked: list[str] = []

    class LastKey(str):
        """The host searches a list of the keys, and so compares this one with each that it does not find."""

        __hash__ = str.__hash__

        def __eq__(self, other: object) -> bool:
            asked.append(str(other))
            return False

    state, stand_in = shapes_of(file), torch.empty(64, 64, device="meta")
    if diffusion_config(state | {LastKey("last"): stand_in}, file.metadata):
        return []
    modules = {key.partition(".")[0] for key in state}

    def completes(key: str) -> bool:
        """One key is enough for some families, so it must lie beside the file's own, or need them."""
        if not diffusion_config(state | {key: stand_in}, file.metadata):
            return False
        return key.partition(".")[0] in modules or not diffusion_config({key: stand_in}, file.metadata)

    # `suspects` looks into the blocks.
    lost = filter(completes, (key for key in dict.fromkeys(asked) if not re.search(r"\.\d+\.", key)))
    return [f"{excerpt(key, 200)} is missing, by which ComfyUI knows a model" for key in lost]


def suspicion(files: Sequence[quant.Checkpoint], more: Sequence[str] = ()) -> str:
    """One missing tensor can make the host take a model for another, and then fail far from the cause."""
    # A VAE's blocks differ by design.
    alike = [file for file in files if quant.guess_kind(file.entries) != "VAE"]
    found = itertools.chain.from_iterable([*(suspects(file.entries) for file in alike), more])
    listed = "; ".join(itertools.islice(found, _LISTED_SUSPECTS))
    return f". A likely cause: {listed}" if listed else ""


def misfit(
    files: Sequence[quant.Checkpoint], name: str, problem: str, layer: str | None
) -> quant.CheckpointError:
    fix = "ComfyUI may take it for another model: update ComfyUI, or use a release that was made for it."
    for file in files:
        is_ltx = any(key.endswith("adaln_single.emb.timestep_embedder.linear_1.bias") for key in file.entries)
        if is_ltx and "config" not in file.metadata:
            fix = "ComfyUI reads LTX's sizes from the header's `config`. Use a release that has kept it."
    return quant.CheckpointError(name, problem + suspicion(files), fix, layer)


def unbuildable(
    files: Sequence[quant.Checkpoint], wanted: str, error: Exception, offers: Sequence[Offer]
) -> quant.CheckpointError:
    """For an exception from inside the host."""
    for file in files:
        if kind_of(file) not in (None, wanted, "all-in-one checkpoint"):
            return wrong_kind(file, wanted)
    for key, stored, needed in (found for offer in offers for found in offer.misfits):
        layer, _, leaf = key.rpartition(".")
        problem = f"{excerpt(leaf)} has shape {stored}, but the model needs {needed}"
        return misfit(files, names_of(files), problem, layer or None)
    if wanted != "diffusion model" and (rounded := _rounded_tokenizer(files)):
        return rounded
    if wanted == "text encoder" and not offers and (lacking := _lacks_tokenizer(files)):
        return lacking
    detail = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
    problem = f"ComfyUI cannot build a model from it ({excerpt(detail, 400)}){suspicion(files)}"
    fix = f"Check that it is a whole {wanted}, and that this ComfyUI supports it."
    return quant.UnsupportedFile(names_of(files), problem, fix)


def _rounded_tokenizer(files: Sequence[quant.Checkpoint]) -> quant.CheckpointError | None:
    """Opening a file has restored every tokenizer whose bytes could be."""
    for file in files:
        for key, entry in file.entries.items():
            if is_tokenizer(key) and isinstance(entry, Tensor) and entry.dtype != torch.uint8:
                problem = f"its tokenizer, the tensor {excerpt(key, 200)}, was quantized like a weight"
                fix = (
                    "Rounded bytes cannot be restored. Use a release whose converter left that tensor alone."
                )
                return quant.CheckpointError(file.path, problem, fix)
    return None


def _lacks_tokenizer(files: Sequence[quant.Checkpoint]) -> quant.CheckpointError | None:
    for file in files:
        name = encoder_name(shapes_of(file))
        if name.startswith("MISTRAL") and _QWEN3_SIGN in file.entries:
            problem = f"it holds a Qwen3 with no vision tower, and ComfyUI takes that for {name}"
            fix = "If it is MiniMax H3's encoder, give its mmproj file as the second file."
            return quant.UnsupportedFile(file.path, problem, fix)
        for key, encoders in _TOKENIZERS.items():
            if re.match(encoders, name) and key not in file.entries:
                problem = f"ComfyUI takes it for {name}, and its tokenizer, the tensor {key}, is missing"
                fix = "Check `type`, and use the release that was packaged for ComfyUI, or a GGUF file."
                fix += " If CLIPSave wrote it, give the small file that it wrote with it as one more file."
                return quant.UnsupportedFile(file.path, problem + suspicion([file]), fix)
    return None
