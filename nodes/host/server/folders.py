"""The host's model and output folders."""

from __future__ import annotations

import itertools
import os
import re
import time
from pathlib import Path

import folder_paths

from ....quant import CheckpointError
from ....quant.files import shards

_DATE = re.compile(r"%date:([^%]*)%")


def model_names(folder: str) -> list[str]:
    """What the stock menu lists, and GGUF files, which it leaves out."""
    names = set(folder_paths.get_filename_list(folder))
    for root in folder_paths.get_folder_paths(folder):
        files, _ = folder_paths.recursive_search(root, excluded_dir_names=[".git"])
        names.update(name for name in files if name.lower().endswith(".gguf"))
    return sorted(names)


def model_path(folder: str, name: str) -> Path:
    path = folder_paths.get_full_path(folder, name)
    if path is None:
        raise FileNotFoundError(f"{name} is not in models/{folder}. Put it there, or choose another file.")
    return Path(path)


def name_in_menu(folder: str, path: Path) -> str | None:
    """None if that folder's loaders do not look where the file lies."""
    roots = (Path(root).resolve() for root in folder_paths.get_folder_paths(folder))
    path = path.resolve()
    return next((str(path.relative_to(root)) for root in roots if path.is_relative_to(root)), None)


def model_files(folder: str, name: str) -> list[Path]:
    """The file, or all the shards that it stands for. It is empty for a model that cannot be found."""
    try:
        path = model_path(folder, name)
        return shards.indexed_shards(path) if shards.is_index(path) else shards.other_shards(path, ())
    except (OSError, CheckpointError):
        return []


def file_identity(folder: str, name: str) -> list[tuple[int, int, int] | None] | None:
    """Changes when a file of the model does, so that the host's cache does not serve the old model."""
    files = model_files(folder, name)
    if not files:
        return None
    path = files[0]
    if folder == "text_encoders" and path.suffix.lower() == ".gguf":  # its vision tower may lie beside it
        files += sorted(file for file in path.parent.iterdir() if "mmproj" in file.name.lower())
    return [identity(file) for file in files]


def identity(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def embedding_folders() -> list[str]:
    return list(folder_paths.get_folder_paths("embeddings"))


def settings_path() -> Path:
    return Path(folder_paths.get_system_user_directory("paged_quant"), "settings.json")


def output_path(filename_prefix: str, suffix: str) -> Path:
    """An unused name inside the output folder, numbered as stock nodes number theirs."""
    subfolder, stem = os.path.split(_DATE.sub(_now, filename_prefix.strip()))
    # The host would make a hidden file of a prefix that names no file.
    filename_prefix = os.path.join(subfolder, stem if stem.strip(". ") else "quantized")
    root = Path(folder_paths.get_output_directory())
    if not (root / filename_prefix).resolve().is_relative_to(root.resolve()):
        raise ValueError(
            f"filename_prefix {filename_prefix!r} leaves the output folder. Give a name inside it."
        )
    folder, name, first, _, _ = folder_paths.get_save_image_path(filename_prefix, str(root))
    paths = (Path(folder, f"{name}_{counter:05}_{suffix}") for counter in itertools.count(first))
    return next(path for path in paths if not path.exists())


def _now(date: re.Match[str]) -> str:
    """The frontend fills in dates, but not those of a prefix that comes through a link or from a script."""
    now = time.localtime()
    values = dict(zip("yMdhms", now, strict=False))

    def field(letters: re.Match[str]) -> str:
        text = str(values[letters[0][0]])
        return text[-2:] if letters[0] == "yy" else text.zfill(len(letters[0]))

    return re.sub(r"yyyy|yy|([Mdhms])\1?", field, date[1])
