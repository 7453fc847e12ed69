"""Has the pack plan for another card, and pin as another machine would."""

from __future__ import annotations

import functools
import importlib
import inspect
from dataclasses import replace
from typing import Any

import comfy.model_management
import torch

import nodes

from .probe import COUNT, NONCE, Probe


def pack_module(name: str) -> Any:
    pack = nodes.NODE_CLASS_MAPPINGS["LoadQuantizedModel"].__module__.rpartition(".nodes.")[0]
    return importlib.import_module(f"{pack}.{name}")


class ProbePinning(Probe):
    """Sets the host's limit on pinned memory, and reports how much is pinned."""

    INPUTS = {"limit_mib": COUNT, "in_place": ("BOOLEAN", {}), "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, limit_mib: int, in_place: bool, nonce: str) -> dict[str, Any]:
        """Without `in_place`, models that load later find a driver that cannot lock a file's pages."""
        comfy.model_management.MAX_PINNED_MEMORY = limit_mib << 20
        if not in_place:
            device = comfy.model_management.get_torch_device()
            pack_module("aimdo").get_backend(device).locks_files = False
        return {"ui": {"pinned_bytes": [comfy.model_management.TOTAL_PINNED_MEMORY]}}


class ProbePlanFor(Probe):
    """Has the pack plan for another card, where 0 keeps the true value.

    A model keeps the plans made at its load, so this belongs in a prompt of its own on an emptied server.
    """

    INPUTS = {"multiprocessors": COUNT, "generation": COUNT, "nonce": NONCE}
    OUTPUT_NODE = True

    def run(self, multiprocessors: int, generation: int, nonce: str) -> tuple[()]:
        module = pack_module("quant.kernels.card")
        true_card = inspect.unwrap(module._describe)

        @functools.cache
        @functools.wraps(true_card)
        def describe(device: torch.device, capability: tuple[int, int] | None) -> Any:
            card = true_card(device, capability)
            return replace(
                card,
                multiprocessors=multiprocessors or card.multiprocessors,
                generation=generation if generation and capability is None else card.generation,
            )

        module._describe = describe
        return ()
