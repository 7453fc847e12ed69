"""Nodes for tests of torch.compile."""

from __future__ import annotations

from typing import Any

import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper

from .probe import MODEL, NONCE, Probe


class ProbeCompileBlocks(Probe):
    """Compiles each member of some lists as one graph, or else the whole model."""

    INPUTS = {"model": MODEL, "lists": ("STRING", {}), "backend": ("STRING", {})}
    RETURN_TYPES = ("MODEL",)

    def run(self, model: Any, lists: str, backend: str) -> tuple[Any]:
        clone, paths = model.clone(), [f"diffusion_model.{each}" for each in lists.split()]
        keys = [f"{path}.{index}" for path in paths for index in range(len(model.get_model_object(path)))]
        set_torch_compile_wrapper(clone, backend, fullgraph=True, keys=keys)
        return (clone,)


class ProbeResetCompiler(Probe):
    INPUTS = {"nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, nonce: str) -> tuple[()]:
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        return ()
