"""A folder with generated models and the servers that share them, on the best device at hand."""

from __future__ import annotations

import signal
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from .checkpoints import ModelFolder
from .launcher import Server, find_comfy


class Testbed:
    __test__ = False  # pytest goes by the name

    def __init__(self, comfy: Path, root: Path) -> None:
        self.comfy, self._root = comfy, root
        self.on_gpu = torch.cuda.is_available()
        self.models = ModelFolder(comfy, root / "models", "cuda" if self.on_gpu else "cpu")
        # Together these give a model that is quick to run and still spans dozens of pages.
        self.small_flux = "flux_small" if self.on_gpu else "flux_tiny"
        self.small_pages = {"PAGED_QUANT_PAGE_SIZE": str(2**21 if self.on_gpu else 2**17)}

    def server(self, name: str, **options: Any) -> Server:
        """A server that has not been started. The options are `Server`'s."""
        return Server(self.comfy, self._root / name, self.models.root, cpu=not self.on_gpu, **options)


@contextmanager
def started(servers: Mapping[str, Server], logs: Path) -> Iterator[None]:
    """Starts them side by side, without waiting. Afterwards each has a log by its name in `logs`."""
    try:
        for server in servers.values():
            server.start()
        yield
    finally:
        for name, server in servers.items():
            server.stop()
            (logs / f"{name}.log").write_text(server.log(), encoding="utf-8")


@contextmanager
def temporary_testbed(parent: Path | None = None) -> Iterator[Testbed]:
    """For scripts: exits with a message where there is no ComfyUI, and cleans up when it is terminated."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    comfy = find_comfy()
    if comfy is None:
        raise SystemExit("Found no ComfyUI. Set COMFYUI_PATH, and run this with ComfyUI's Python.")
    with tempfile.TemporaryDirectory(prefix="paged-quant-", dir=parent) as root:
        yield Testbed(comfy.resolve(), Path(root).resolve())
