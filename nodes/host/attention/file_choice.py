"""A file's own choice of attention: `<layer>.comfy_attention.config`, a tensor of JSON.

Newer hosts keep it in a module, which a LoRA may replace. For older ones it is kept here.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .... import quant
from .calls import INT8, SOL, tau_in

log = logging.getLogger("paged_quant")

#: In newer hosts, the part of a layer that holds its choice.
CHOICE = "comfy_attention"
SUFFIX = f".{CHOICE}.config"
_PREFIXES = ("", "model.diffusion_model.", "model.", "net.")


class FileChoice:
    def __init__(self, modules: Mapping[str, nn.Module], files: Iterable[quant.Checkpoint]) -> None:
        """`modules` are those of the diffusion model, by name."""
        self._parts = {path: module._modules for path, module in modules.items() if module._modules}
        #: By the model's keys, for saving.
        self.tensors: dict[str, Tensor] = {}
        self._int8: list[str] = []
        self._taus: dict[str, float | None] = {}
        for file in files:
            for key, value in file.entries.items():
                if not key.endswith(SUFFIX) or not isinstance(value, Tensor):
                    continue
                paths = (key.removesuffix(SUFFIX).removeprefix(prefix) for prefix in _PREFIXES)
                if path := next((path for path in paths if path in modules), None):
                    self.tensors[path + SUFFIX] = value.clone()
                    self._take(path + ".", _choices(value, file.name, path))

    def _take(self, prefix: str, choices: list[tuple[Any, Any]]) -> None:
        """Int8 after the sparse kernel serves the calls that it declines. Before it, it serves all."""
        for method, settings in choices:
            if method == INT8:
                self._int8.append(prefix)
                return
            if method == SOL:
                self._taus.setdefault(prefix, tau_in(settings))

    def functions(self) -> list[Callable[..., Tensor]]:
        """What a newer host has made of the choices. Asked at each step, since a LoRA can bring some."""
        return [function for parts in self._parts.values() if (function := _function_in(parts))]

    def function_for(self, layer: str) -> Callable[..., Tensor] | None:
        """That of the innermost module, from the layer outwards, that has a place for a choice."""
        while layer and CHOICE not in self._parts.get(layer, ()):
            layer = layer.rpartition(".")[0]
        return _function_in(self._parts.get(layer, {}))

    def asks_for_int8(self, layer: str) -> bool:
        return (layer + ".").startswith(tuple(self._int8))

    def tau_for(self, layer: str) -> float | None:
        """If the file asks for sparse attention there."""
        return next((tau for prefix, tau in self._taus.items() if (layer + ".").startswith(prefix)), None)


def _function_in(parts: Mapping[str, Any]) -> Callable[..., Tensor] | None:
    return getattr(parts.get(CHOICE), "function", None)


def _choices(config: Tensor, file: str, layer: str) -> list[tuple[Any, Any]]:
    """Each method and its settings, in the file's order of preference."""
    try:
        choices = json.loads(config.flatten().view(torch.uint8).numpy().tobytes())
        return [(own.get("attention"), own) for own in (choices if isinstance(choices, list) else [choices])]
    except (AttributeError, RecursionError, ValueError):
        log.warning(
            "PagedQuant: %s: the comfy_attention.config of %s is not a JSON object, so its attention stays "
            "exact. Set the loader's attention to choose another.",
            *(file, layer),
        )
        return []
