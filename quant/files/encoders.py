"""Joins text encoders and the vision towers that GGUF keeps in files of their own."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import CheckpointError
from ..packed import Entry
from .checkpoint import Checkpoint, open_checkpoint
from .declarations import ARCHITECTURE_KEY
from .kinds import TOWER_SUFFIX
from .shards import model_stem

logger = logging.getLogger(__name__)

# A tower's last weight, and its dimension that is as wide as the language model.
_OUTPUTS = {
    "qwen2vl": ("visual.merger.mlp.2.weight", 0),
    "qwen3vl": ("visual.merger.linear_fc2.weight", 0),
    "gemma3": ("multi_modal_projector.mm_input_projection_weight", -1),
}
_TOWER_PREFIXES = ("visual.", "model.visual.", "vision_model.")
_QWEN3_VL_SIGN = "visual.deepstack_merger_list."
_QWEN3_VL_32B_WIDTH = 5120
_QWEN35_SIGN = "model.layers.0.linear_attn.A_log"
_QWEN35_PART = re.compile(r"^model\.(?=layers\.|embed_tokens\.|norm\.)")
# The words of a file's name that say nothing of which model it is.
_NOT_THE_MODEL = re.compile(
    r"(?<![a-z0-9])(?:mmproj|model|ud|i1|b?fp?(?:16|32)|[it]?q\d(?:_[a-z0-9]{1,3})*|[mn][xv]fp4)(?![a-z0-9])"
)


def open_encoders(paths: Sequence[str | os.PathLike[str]]) -> list[Checkpoint]:
    """One checkpoint for each model. An mmproj file, given or found beside its encoder, joins that."""
    opened: dict[frozenset[Path], Checkpoint] = {}
    order = []
    for checkpoint in map(open_checkpoint, paths):
        shards = frozenset(file.path for file in checkpoint.files)
        if len(shards) == 1 or shards not in opened:  # Two shards of one set are one model.
            order.append(opened.setdefault(shards, checkpoint))
    encoders = [checkpoint for checkpoint in order if not is_tower(checkpoint)]
    if not encoders:
        return order
    for tower in filter(is_tower, order):
        place = next((place for place, encoder in enumerate(encoders) if _fits(encoder, tower)), None)
        if place is None:
            problem = f"this vision tower does not fit {' or '.join(encoder.name for encoder in encoders)}"
            raise CheckpointError(
                tower.path, problem, "Use the mmproj file that was published with the encoder."
            )
        encoders[place] = _joined(encoders[place], tower)
    return [_with_tower_beside(encoder) for encoder in encoders]


def is_tower(checkpoint: Checkpoint) -> bool:
    return checkpoint.architecture.endswith(TOWER_SUFFIX)


def has_tower(checkpoint: Checkpoint) -> bool:
    return any(key.startswith(_TOWER_PREFIXES) for key in checkpoint.entries)


def language_width(entries: Mapping[str, Entry]) -> int | None:
    keys = (f"model.{part}layers.0.input_layernorm.weight" for part in ("", "language_model."))
    return next((entries[key].shape[-1] for key in keys if key in entries and entries[key].shape), None)


def qwen3_vl_tower_prefix(entries: Mapping[str, Entry]) -> str:
    """ComfyUI knows MiniMax H3's encoder by one prefix, and the smaller ones by another."""
    return "visual." if language_width(entries) == _QWEN3_VL_32B_WIDTH else "model.visual."


def with_host_names(checkpoint: Checkpoint) -> Checkpoint:
    """Qwen3-VL and Qwen3.5 under the names that ComfyUI knows. Under any other, it builds another model."""
    if _QWEN35_SIGN in checkpoint.entries:
        entries = {_QWEN35_PART.sub("model.language_model.", key): e for key, e in checkpoint.entries.items()}
        return replace(checkpoint, entries=entries)
    if not any(key.removeprefix("model.").startswith(_QWEN3_VL_SIGN) for key in checkpoint.entries):
        return checkpoint
    prefix = qwen3_vl_tower_prefix(checkpoint.entries)
    entries = {
        re.sub(r"^(model\.)?visual\.", prefix, key).replace("model.language_model.", "model."): entry
        for key, entry in checkpoint.entries.items()
    }
    return replace(checkpoint, entries=entries, metadata={**checkpoint.metadata, ARCHITECTURE_KEY: "qwen3vl"})


def _fits(encoder: Checkpoint, tower: Checkpoint) -> bool:
    family = tower.architecture.removesuffix(TOWER_SUFFIX)
    if family not in _OUTPUTS or encoder.architecture not in ("", family) or has_tower(encoder):
        return False
    (key, dim), width = _OUTPUTS[family], language_width(encoder.entries)
    # A tower whose last weight is absent or misshapen is refused later, for that.
    shape = tower.entries[key].shape if key in tower.entries else ()
    return width is not None and (len(shape) != 2 or shape[dim] == width)


def _joined(encoder: Checkpoint, tower: Checkpoint) -> Checkpoint:
    entries, files = encoder.entries | tower.entries, encoder.files + tower.files
    notes = (*encoder.notes, f"Its vision tower is {tower.name}.")
    return with_host_names(replace(encoder, entries=entries, files=files, notes=notes))


def _with_tower_beside(encoder: Checkpoint) -> Checkpoint:
    """Takes a tower that is named after the encoder, or else after no model at all, and then the largest."""
    if encoder.architecture not in _OUTPUTS or has_tower(encoder):
        return encoder
    beside = encoder.path.parent.glob("*.[gG][gG][uU][fF]")
    towers = [path for path in beside if "mmproj" in path.name.lower() and path.is_file()]
    for wanted in (_model_name(encoder.path), ""):
        named = (path for path in towers if _model_name(path) == wanted)
        for path in sorted(named, key=lambda path: (-path.stat().st_size, path)):
            try:
                tower = open_checkpoint(path)
            except CheckpointError as error:
                logger.warning("%s goes without this vision tower: %s", encoder.name, error)
                continue
            if is_tower(tower) and _fits(encoder, tower):
                logger.info("%s takes its vision tower from %s.", encoder.name, tower.name)
                return _joined(encoder, tower)
    return encoder


def _model_name(path: Path) -> str:
    return re.sub(r"[\W_]", "", _NOT_THE_MODEL.sub("", model_stem(path).lower()))
