"""The host's bypass LoRAs as side branches, which compute the same and share their layer's passes."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from ..layers import Paged
from .patches import HostPatch, lora_of

#: The key of their injections, and of the attachment that holds those that we have taken.
BYPASS = "bypass_lora"


def take_loras(injections: Iterable[Any], modules: Mapping[str, Paged]) -> dict[str, HostPatch]:
    """Takes the plain LoRAs of linear layers out of the injections. Any other keeps its hook."""
    names = {module: name for name, module in modules.items() if module.role == "linear"}
    taken: dict[str, HostPatch] = {}
    for injection in (each for each in injections if inspect.isfunction(each.inject)):
        # The host gives no other way from an injection to the manager that made it.
        hooks = getattr(inspect.getclosurevars(injection.inject).nonlocals.get("self"), "hooks", [])
        for hook in list(hooks):
            patch = hook.multiplier, hook.adapter, 1.0, None, None
            if hook.module in names and lora_of(patch, hook.module.weight.shape):
                taken[f"{names[hook.module]}.weight"] = patch
                hooks.remove(hook)
    return taken
