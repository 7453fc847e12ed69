"""Has the files of a prompt's next loader read while the model before it works.

The host runs a loader only when its model is needed. Without this, the disk would rest while an encoder or
Wan 2.2's first expert computes, and the next model would then wait for it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from .. import aimdo, quant, runtime
from ..workflows import PAGED_LOADERS, STOCK_LOADERS, stand_in_for
from .host.load import probe
from .host.server import folders, runs
from .host.step import safe_point

_LOADERS = {*PAGED_LOADERS, *map(stand_in_for, STOCK_LOADERS)}
#: The folder of each input that names a file. `clip_name` may have a number after it.
_FOLDERS = {
    "unet_name": "diffusion_models",
    "ckpt_name": "checkpoints",
    "clip_name": "text_encoders",
    "text_encoder": "text_encoders",
}

_ahead: list[aimdo.FileAhead] = []


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Wraps a loader's work. Its own model takes over from what was read ahead for it."""
    _stop()
    yield
    paths = [] if probe.missing_internal() else _next_files()
    if not paths:
        return
    from .host.memory import HostSurroundings  # subclasses what the probe has only now vouched for

    # A file that cannot be opened is reported by its own loader.
    with contextlib.suppress(quant.CheckpointError, aimdo.ReadError):
        for file in map(quant.MappedFile, paths):
            _ahead.append(aimdo.FileAhead(file, file.address, file.size, HostSurroundings.lock_budget))
    safe_point.after_the_prompts(_stop)  # The prompt may fail, or never need that loader.


def _stop() -> None:
    while _ahead:
        _ahead.pop().close()


def _next_files() -> list[Path]:
    """Those of the first loader to come that has not loaded them already."""
    loaded = {file.path for model in runtime.live_models() for file in model.files}
    for node in runs.nodes_to_come():
        if node["class_type"] in _LOADERS:
            paths = [
                path
                for name, value in node["inputs"].items()
                if isinstance(value, str) and (folder := _FOLDERS.get(name.rstrip("1234")))
                for path in folders.model_files(folder, value)
                if path not in loaded
            ]
            if paths:
                return paths
    return []
