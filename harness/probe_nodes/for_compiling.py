"""Lets a test tell the kernels that were compiled ahead from those that a step had to wait for."""

from __future__ import annotations

import threading
from typing import Any

from .probe import ANY, NONCE, Probe
from .slices import pack_module


class ProbeCompiled(Probe):
    """Waits for the compiling threads, and lists the kernels that the pack has asked for so far."""

    INPUTS = {"after": ANY, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, after: Any, nonce: str) -> dict[str, Any]:
        builds = pack_module("quant.kernels.builds")
        for thread in threading.enumerate():
            if thread.name == builds.THREAD_NAME:
                thread.join()
        return {"ui": {"compiled": [repr(source) for source, _, _ in builds._builds]}}
