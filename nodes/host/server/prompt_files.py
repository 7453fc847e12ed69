"""The files that a prompt reads, and a place for those that the pack keeps for a while."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import folder_paths

from .folders import model_files


def models_named_in(prompt: dict[str, Any]) -> set[Path]:
    """A node's input does not say which folder it means, so each is tried."""
    suffixes = (*folder_paths.supported_pt_extensions, ".gguf", ".index.json")
    values = (value for node in prompt.values() for value in node.get("inputs", {}).values())
    names = {value for value in values if isinstance(value, str) and value.lower().endswith(suffixes)}
    folders = folder_paths.folder_names_and_paths
    return {path for name in names for folder in folders for path in model_files(folder, name)}


def temporary_folder() -> Path:
    """The host empties it when it starts and ends."""
    return Path(folder_paths.get_temp_directory())
