"""Opening a model file of any supported dialect."""

from __future__ import annotations

import importlib.util
import logging
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import Tensor

from ..errors import CheckpointError
from ..packed import PackedWeight
from .assemble import assemble, identify
from .block_order import MODELOPT_KEY, Origin, modelopt_origin, restore_comfy_order
from .declarations import HEADER_KEY, blaming
from .layers import gather_layers
from .mapped import MappedFile
from .safetensors import read_safetensors

logger = logging.getLogger(__name__)

DECLARATION_KEYS = (HEADER_KEY, MODELOPT_KEY)
_DIALECTS = {"markers": "per-layer markers", "header": "header metadata", "legacy": "legacy scaled fp8"}
_LOGGED_NOTES = 5


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model file. A quantized layer is one entry, "<layer>.weight"; all else is a view of the mapping."""

    file: MappedFile
    dialect: str
    metadata: dict[str, str] = field(repr=False)
    entries: dict[str, Tensor | PackedWeight] = field(repr=False)
    #: What was set aside or deduced, one sentence each.
    notes: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def name(self) -> str:
        return self.file.path.name


def open_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Reads safetensors or GGUF, whatever the file's name, or raises `CheckpointError`.

    It reads the header and the scales. The weights stay in the file.
    """
    file = MappedFile(path)
    checkpoint = _open_gguf(file) if file.buffer[:4] == b"GGUF" else _open_safetensors(file)
    for note in checkpoint.notes[:_LOGGED_NOTES]:
        logger.warning("%s: %s", checkpoint.name, note)
    return checkpoint


def _open_gguf(file: MappedFile) -> Checkpoint:
    if importlib.util.find_spec("gguf") is None:
        fix = "Install it into the Python that runs this: `python -m pip install gguf`."
        raise CheckpointError(file.path, "reading GGUF needs the gguf package", fix)
    from .gguf_file import read_gguf

    entries, metadata = read_gguf(file)
    return Checkpoint(file, "GGUF", metadata, entries)


def _open_safetensors(file: MappedFile) -> Checkpoint:
    tensors, metadata = read_safetensors(file)
    notes: list[str] = []
    layers = gather_layers(file, tensors, metadata, notes)
    origin = modelopt_origin(file, metadata, layers)
    identified = []
    for layer in layers:
        if origin is not Origin.NONE and not layer.options:
            layer.options["convrot"] = False  # ModelOpt has no ConvRot, so no flag was lost.
        with blaming(file, layer.name):
            identified.append((layer, identify(layer)))
    restore_comfy_order(file, identified, origin, notes)

    entries: dict[str, Tensor | PackedWeight] = dict(tensors)
    dialects = set()
    for layer, layout in identified:
        with blaming(file, layer.name):
            entry = assemble(layer, layout, notes)
        if isinstance(entry, PackedWeight):
            entry = replace(entry, source=file)
            dialects.update([_DIALECTS[source] for source in layer.declared_by] or ["undeclared scales"])
        entries[layer.name + ".weight"] = entry
    dialect = (
        "NVIDIA ModelOpt" if origin is not Origin.NONE else " and ".join(sorted(dialects)) or "unquantized"
    )
    kept = {key: text for key, text in metadata.items() if key not in DECLARATION_KEYS}
    return Checkpoint(file, dialect, kept, entries, tuple(notes))
