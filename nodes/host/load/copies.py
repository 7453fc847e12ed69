"""A deep copy of an adopted model is an ordinary one, with weights of its own in RAM.

Packs copy a VAE to change its padding, and the host copies a ControlNet for a second GPU.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Collection
from typing import Any

import comfy.model_patcher
import torch
from torch import nn

from ....runtime.modules import is_our_wrapper

_CPU = torch.device("cpu")


def without(original: Any, names: Collection[str], cls: Any, memo: dict[int, Any]) -> Any:
    """A deep copy of another class, which lacks some attributes."""
    twin = memo[id(original)] = cls.__new__(cls)
    vars(twin).update(copy.deepcopy({k: v for k, v in vars(original).items() if k not in names}, memo))
    return twin


def of_layer(layer: Any, cls: type, memo: dict[int, Any]) -> nn.Module:
    ours = [name for name in vars(layer) if name.startswith(("_view", "_bias_"))]
    ours += ["_parameters", "_slots", "_key", "_shape", "layer", "adoption"]
    twin: nn.Module = without(layer, ours, cls, memo)
    vars(twin)["_parameters"] = {
        name: None if own is None else nn.Parameter(own.to(_CPU, copy=True), requires_grad=False)
        for name, own in layer._parameters.items()
    }
    return twin


def make_copyable(model: nn.Module, earlier: Collection[str]) -> None:
    """Once it is paged. `earlier` names the attributes that it had before."""
    ours, reference = {*vars(model), "__deepcopy__"}.difference(earlier), weakref.ref(model)
    ours |= {name for name in earlier if name.startswith("dynamic_")}  # handles of the host's own pager

    def deep_copy(memo: dict[int, Any]) -> Any:
        twin = without(reference(), ours, type(reference()), memo)
        for module in twin.modules():  # A method that we have wrapped would still be the original's.
            for name, value in list(vars(module).items()):
                if is_our_wrapper(value):
                    delattr(module, name)
        # Its norms may lie on the card, and be marked as loaded.
        comfy.model_patcher.ModelPatcher(twin, _CPU, _CPU).unpatch_model(_CPU)
        return twin

    vars(model)["__deepcopy__"] = deep_copy
