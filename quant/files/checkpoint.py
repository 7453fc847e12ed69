"""Opening a model file of any supported dialect."""

from __future__ import annotations

import logging
import os
import traceback
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..collector import collector_paused
from ..errors import CheckpointError
from ..packed import Entry, PackedWeight
from .assemble import assemble, identify
from .block_order import Origin, modelopt_origin, restore_comfy_order
from .container import Container, read_container
from .declarations import ARCHITECTURE_KEY, HEADER_KEY, blaming
from .gather import gather_layers
from .makers import CONFIG_KEY, is_compressed_tensors
from .mapped import MappedFile
from .shapes import restore_shapes
from .tokenizer_bytes import restore_tokenizers

logger = logging.getLogger(__name__)

DECLARATION_KEYS = (HEADER_KEY, CONFIG_KEY)
_DIALECTS = {"markers": "per-layer markers", "header": "header metadata", "legacy": "legacy scaled fp8"}
_LOGGED_NOTES = 5


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model file. A quantized layer is one entry, "<layer>.weight"; all else is a view of the mapping."""

    file: MappedFile
    dialect: str
    metadata: dict[str, str] = field(repr=False)
    entries: dict[str, Entry] = field(repr=False)
    #: What was set aside or deduced, one sentence each.
    notes: tuple[str, ...] = ()
    #: Every file that the entries lie in: `file`, its other shards, and an encoder's vision tower.
    files: tuple[MappedFile, ...] = ()

    def __post_init__(self) -> None:
        if not self.files:
            object.__setattr__(self, "files", (self.file,))

    @property
    def architecture(self) -> str:
        """The family that a text encoder's GGUF file declares, such as "qwen3vl". Empty for other files."""
        return self.metadata.get(ARCHITECTURE_KEY, "")

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def name(self) -> str:
        return self.file.path.name


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Reads safetensors or GGUF, whatever the file's name, or raises `CheckpointError`.

    Any shard of a model, or its index, stands for the whole set. It reads the headers and the scales. The
    weights stay in the files.
    """
    try:
        return _open(Path(path))
    except CheckpointError as refusal:
        # The frames' variables would keep the file mapped, and Windows lets nobody write a new one over that.
        error: BaseException | None = refusal
        while error is not None:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__
        raise


def _open(path: Path) -> Checkpoint:
    notes: list[str] = []
    with collector_paused():
        container = read_container(path)
        dialect = _assemble_layers(container, notes)
        restore_shapes(container.tensors, container.is_gguf)
        restore_tokenizers(container.tensors)
    kept = {key: text for key, text in container.metadata.items() if key not in DECLARATION_KEYS}
    checkpoint = Checkpoint(container.file, dialect, kept, container.tensors, tuple(notes), container.files)
    for note in notes[:_LOGGED_NOTES]:
        logger.warning("%s: %s", checkpoint.name, note)
    return checkpoint


def _assemble_layers(container: Container, notes: list[str]) -> str:
    """Makes each quantized layer one entry, and returns the dialect."""
    file, metadata = container.file, container.metadata
    layers = gather_layers(file, container.tensors, metadata, notes)
    holders = {layer.name: container.holder(layer.tensors["weight"]) for layer in layers}
    origin = modelopt_origin(file, metadata, layers)
    maker = "NVIDIA ModelOpt" if origin is not Origin.NONE else ""
    if layers and not any(layer.declared_by for layer in layers) and is_compressed_tensors(file, metadata):
        maker = "compressed-tensors"
    identified = []
    for layer in layers:
        if maker and not layer.options:
            layer.options["convrot"] = False  # Neither has ConvRot, so no flag was lost.
        with blaming(holders[layer.name], layer.name):
            identified.append((layer, identify(layer)))
    restore_comfy_order(file, identified, origin, notes)

    dialects = set()
    for layer, layout in identified:
        with blaming(holders[layer.name], layer.name):
            entry = assemble(layer, layout, notes)
        if isinstance(entry, PackedWeight):
            entry = _tied_to(entry, holders[layer.name], container)
            dialects.update([_DIALECTS[source] for source in layer.declared_by] or ["undeclared scales"])
        container.tensors[layer.name + ".weight"] = entry
    found = maker or " and ".join(sorted(dialects))
    if container.is_gguf:
        return f"GGUF with {found}" if found else "GGUF"
    return found or "unquantized"


def _tied_to(weight: PackedWeight, holder: MappedFile, container: Container) -> PackedWeight:
    """A weight has one source, so scales that lie in another shard are copied."""
    others = [file for file in container.files if file is not holder]
    tensors = {
        suffix: tensor.clone() if any(file.offset_of(tensor) is not None for file in others) else tensor
        for suffix, tensor in weight.tensors.items()
    }
    return replace(weight, tensors=tensors, source=holder)
