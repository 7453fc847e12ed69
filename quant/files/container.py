"""A model's tensors as its files store them, whatever the container and however many the files."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import UnsupportedFile
from ..packed import Entry, PackedWeight
from .declarations import HEADER_KEY, blaming, header_declarations
from .mapped import MappedFile
from .safetensors import read_safetensors
from .shards import add_shard, indexed_shards, is_index, other_shards


@dataclass
class Container:
    #: The file that was chosen, and those that make up the model.
    file: MappedFile
    files: tuple[MappedFile, ...]
    is_gguf: bool
    #: Only GGUF's blocks are packed weights already.
    tensors: dict[str, Entry] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)

    def holder(self, entry: Entry) -> MappedFile:
        """The shard that a tensor lies in."""
        if isinstance(entry, PackedWeight):
            return entry.source or self.file
        others = (file for file in self.files if file is not self.file)
        return next((file for file in others if file.offset_of(entry) is not None), self.file)


def read_container(path: Path) -> Container:
    shards = indexed_shards(path) if is_index(path) else None
    file = MappedFile(shards[0] if shards else path)
    is_gguf = file.read_bytes(0, 4) == b"GGUF"
    own = None if is_gguf else read_safetensors(file)
    shards = shards or other_shards(path, own[0].keys() if own else ())
    files = tuple(file if shard == file.path else MappedFile(shard) for shard in shards)
    container = Container(file, files, is_gguf)
    if own is None:
        _read_gguf(container)
        return container
    parts = [own if shard is file else read_safetensors(shard) for shard in files]
    for shard, (tensors, metadata) in zip(files, parts, strict=True):
        add_shard(container.tensors, dict(tensors), shard)
        container.metadata = metadata | container.metadata
    if len(files) > 1:
        _merge_declarations(container, [metadata for _, metadata in parts])
    return container


def _read_gguf(container: Container) -> None:
    if importlib.util.find_spec("gguf") is None:
        fix = "Install it into the Python that runs this: `python -m pip install gguf`."
        raise UnsupportedFile(container.file.path, "reading GGUF needs the gguf package", fix)
    from .gguf.file import read_gguf

    container.tensors, container.metadata = read_gguf(container.files)


def _merge_declarations(container: Container, headers: Sequence[dict[str, str]]) -> None:
    """Each shard may declare only its own layers."""
    layers: dict[str, object] = {}
    for shard, metadata in zip(container.files, headers, strict=True):
        with blaming(shard, None):
            layers |= header_declarations(metadata)
    if layers:
        container.metadata[HEADER_KEY] = json.dumps({"layers": layers})
