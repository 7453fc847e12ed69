"""Sees to it that the host builds the text encoder that the file holds and that `type` asks for."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .... import quant
from ....quant.files.encoders import has_tower, language_width, qwen3_vl_tower_prefix
from . import refusals
from .witness import Sign

# The host's names for the encoders of each architecture that a file may declare.
_BUILT_AS = {
    **dict.fromkeys(("t5", "t5encoder"), r"(BY)?T5"),
    **dict.fromkeys(("llama", "mistral3"), r"LLAMA|MISTRAL|MINISTRAL"),
    **dict.fromkeys(("qwen2", "qwen2vl"), r"QWEN25"),
    "qwen3": r"QWEN3_",
    "qwen3vl": r"QWEN3VL",
    "gemma2": r"GEMMA_2",
    "gemma3": r"GEMMA_3",
}
# The types that name one encoder. Given another, the host builds that without a word.
_NEEDED_BY = {
    "krea2": "Qwen3-VL 4B",
    "mage": "Qwen3-VL 4B",
    "boogu": "Qwen3-VL 8B",
    "joyimage": "Qwen3-VL 8B",
    "minimax": "Qwen3-VL 32B, or MiniMax Music's encoder",
}


def signs(file: quant.Checkpoint) -> dict[str, Tensor]:
    """The host knows Qwen3-VL by two tensors of its vision tower, which text alone does not need."""
    width = language_width(file.entries)
    if file.architecture != "qwen3vl" or width is None:
        return {}

    def zeros(device: torch.device, dtype: torch.dtype) -> Tensor:
        return torch.zeros(width, device=device, dtype=dtype)

    prefix = qwen3_vl_tower_prefix(file.entries)
    keys = (prefix + "deepstack_merger_list.0.norm.weight", prefix + "merger.linear_fc2.weight")
    sign = Sign((width,), torch.float32, torch.device("cpu"), zeros)
    return {key: sign for key in keys if key not in file.entries}


def check_architecture(file: quant.Checkpoint) -> None:
    name = refusals.encoder_name(refusals.shapes_of(file) | signs(file))
    if name and not re.match(_BUILT_AS.get(file.architecture, ""), name):
        problem = (
            f"it holds a {file.architecture}, but ComfyUI takes it for {name}{refusals.suspicion([file])}"
        )
        fix = "ComfyUI knows each family in a few sizes only. Use the encoder that the workflow names."
        raise quant.UnsupportedFile(file.path, problem, fix)


@contextlib.contextmanager
def blaming_twins(files: Sequence[quant.Checkpoint]) -> Iterator[None]:
    """Given one encoder twice, the host leaves another empty, and the checks would blame a good file."""
    try:
        yield
    except quant.CheckpointError as error:
        for first, second in itertools.combinations(files, 2):
            if _matrices(first) == _matrices(second):
                is_one_file = first.path == second.path
                problem = "it is chosen twice" if is_one_file else "both files hold the same kind of encoder"
                fix = "Give each input another encoder, as `type` needs them."
                raise type(error)(refusals.names_of([first, second]), problem, fix) from error
        raise


def _matrices(file: quant.Checkpoint) -> dict[str, tuple[int, ...]]:
    """Of its blocks: those are the same in every format and release of an encoder."""
    shapes = {key: tuple(entry.shape) for key, entry in file.entries.items() if re.search(r"\.\d+\.", key)}
    return {key: shape for key, shape in shapes.items() if len(shape) == 2} or {file.name: ()}


def check_type(clip: Any, files: Sequence[quant.Checkpoint], clip_type: str) -> None:
    parts = (*type(clip.tokenizer).__mro__, *type(clip.cond_stage_model).__mro__)
    if clip_type not in _NEEDED_BY or any(clip_type in part.__module__ for part in parts):
        return
    name = " + ".join(refusals.encoder_name(refusals.shapes_of(file) | signs(file)) for file in files)
    problem = f"type {clip_type} needs {_NEEDED_BY[clip_type]}, and ComfyUI takes this for {name or 'CLIP-L'}"
    fix = "Choose that encoder, or the `type` that this one is for."
    if name.startswith(("QWEN3_", "MISTRAL")) and not any(map(has_tower, files)):
        fix += " If it is a Qwen3-VL without its vision tower, give its mmproj file as the second file."
    raise quant.UnsupportedFile(refusals.names_of(files), problem, fix)
