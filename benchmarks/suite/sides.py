"""The servers that are compared: what each has installed, and why one cannot be had."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from paged_quant.harness import Server
from paged_quant.harness.launcher import PACK
from paged_quant.harness.testbed import Testbed

from .cases import Case, Side


def tuned_server(testbed: Testbed, name: str, kitchen: Path | None) -> Server:
    """Stock with its int8 attention, from the comfy-kitchen in that folder or else the installed one."""
    paths = [str(path) for path in (kitchen, os.getenv("PYTHONPATH")) if path]
    env = {"PYTHONPATH": os.pathsep.join(paths)}
    return testbed.server(name, args=["--use-ck-attention"], env=env, pack=None)


@dataclass(frozen=True)
class Sides:
    testbed: Testbed
    gguf: Path  # ComfyUI-GGUF, which may not exist
    kitchen: Path | None  # a folder with another comfy-kitchen, for stock's int8 attention

    def missing(self, side: Side) -> str | None:
        if side == "gguf" and not self.gguf.is_dir():
            return "ComfyUI-GGUF is not installed, and no --gguf was given"
        if side == "int8_attention" and not self.testbed.on_gpu:
            return "comfy-kitchen's int8 attention needs a GPU"
        return None

    def server(self, case: Case) -> Server:
        if case.side == "int8_attention":
            return tuned_server(self.testbed, case.server, self.kitchen)
        packs = {"ours": PACK, "profiled": PACK, "gguf": self.gguf}
        return self.testbed.server(
            case.server, args=["--fast"] * (case.side == "fast"), pack=packs.get(case.side)
        )
