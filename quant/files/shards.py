"""Finds the other files of a model that was published in parts, and joins their tensors."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import torch

from ..errors import CheckpointError, excerpt
from ..packed import Entry, PackedWeight
from .bounded_json import parse_json
from .mapped import MappedFile
from .safetensors import MAX_HEADER_BYTES

# Padded numbers only: "epoch-3-of-10" is a whole model.
_NUMBERED = re.compile(r"(?P<stem>.*[-_.])(?P<number>\d{4,6})(?P<rest>-of-(?P<total>\d{4,6})(?:\.\w+)+)")
_INDEX = "*.index*.json"


def is_index(path: Path) -> bool:
    return path.match(_INDEX)


def model_stem(path: Path) -> str:
    """The file's name without its ending, and without a shard's number."""
    numbered = _NUMBERED.fullmatch(path.name)
    if numbered:
        return numbered["stem"][:-1]
    return path.name.partition(".safetensors.index")[0] if is_index(path) else path.stem


def indexed_shards(index: Path) -> list[Path]:
    names = sorted(set(_weight_map(index).values()))
    if not names:
        raise CheckpointError(
            index, "this index cannot be read, or lists no shards", "Choose a shard itself."
        )
    return _present(index, names, "")


def other_shards(path: Path, keys: Collection[str]) -> list[Path]:
    """The set that the file with these tensors is in, in order. A whole model is a set of one."""
    if numbered := _NUMBERED.fullmatch(path.name):
        width, total = len(numbered["number"]), int(numbered["total"])
        zeroth, *names = (f"{numbered['stem']}{n:0{width}}{numbered['rest']}" for n in range(total + 1))
        if path.with_name(zeroth).exists():  # Some publishers count from 0, and end at the total or before.
            names = [zeroth, *(names if names and path.with_name(names[-1]).exists() else names[:-1])]
        if path.name in names:
            return _present(
                path, names, " If this file holds the whole model, take the numbers off its name."
            )
    for index in sorted(path.parent.glob(_INDEX)) if keys else ():
        weight_map = _weight_map(index)
        # Names such as model.safetensors recur, so the index must also agree on what this file holds.
        if {key for key, name in weight_map.items() if name == path.name} == set(keys):
            return _present(path, sorted(set(weight_map.values())), "")
    return [path]


def _present(chosen: Path, names: Iterable[str], advice: str) -> list[Path]:
    shards = [chosen.parent / name for name in names]
    if missing := [shard.name for shard in shards if not shard.exists()]:
        more = f", and so are {len(missing) - 1} more" if len(missing) > 1 else ""
        problem = f"the model has {len(shards)} shards, and {excerpt(missing[0], 200)} is missing{more}"
        raise CheckpointError(
            chosen, problem, "Put all of them in one folder, under their own names." + advice
        )
    return shards


def _weight_map(index: Path) -> dict[str, str]:
    """Each tensor's file, which must lie beside the index. Empty for a file that is no index."""
    try:
        with index.open("rb") as stream:
            weight_map = parse_json(stream.read(MAX_HEADER_BYTES))["weight_map"]
        return {key: Path(name).name for key, name in weight_map.items()}
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}


def add_shard(tensors: dict[str, Entry], more: dict[str, Entry], shard: MappedFile) -> None:
    for key in sorted(tensors.keys() & more.keys()):
        if not _same(tensors[key], more[key]):
            problem = f"{excerpt(key, 200)} is also in another shard, with other values"
            raise CheckpointError(shard.path, problem, "Keep each model's shards in a folder of their own.")
    tensors.update(more)


def _same(first: Entry, second: Entry) -> bool:
    if isinstance(first, PackedWeight) or isinstance(second, PackedWeight):
        return False
    alike = (first.dtype, first.shape) == (second.dtype, second.shape)
    return alike and torch.equal(first.reshape(-1).view(torch.uint8), second.reshape(-1).view(torch.uint8))
