"""Tells whether a step can be done again, and then gives what it would have given the first time.

A cache, or other code that keeps state, would answer the repeat from the result that was found bad, or count
the step twice. What another pack's code keeps cannot be known, so any of it inside the step forbids a repeat.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Container, Iterable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from ..attention.wishes import is_a_hosts_backend

Inputs = TypeVar("Inputs")

# The sampler's own. Its callbacks, and these kinds of wrapper, run outside the model's call.
_HARMLESS_OPTIONS = ("sigmas", "sample_sigmas", "uuids", "callbacks")
_OUTER_WRAPPERS = ("outer_sample", "prepare_sampling", "sampler_sample", "predict_noise", "calc_cond_batch")
_COMPILER = "torch.compile"
_PLAIN = str | int | float | torch.dtype | torch.device | frozenset | None
_KNOWN_CODE = ("comfy.", "torch.", __name__.removesuffix("nodes.host.step.repeats"))


class Repeats:
    """Of one model. It is given the model at each call, since the model holds this."""

    def __init__(self) -> None:
        self._keeps_state = self._code_is_known = False

    @contextlib.contextmanager
    def observing(self, model: nn.Module) -> Iterator[None]:
        """Around a step. Some of the host's own models keep keys and values for the next."""
        state, self._code_is_known = vars(model.diffusion_model), False
        before = list(map(id, state.values()))
        yield
        self._keeps_state |= before != list(map(id, state.values()))

    def obstacle(self, model: nn.Module, options: Mapping[str, Any]) -> str | None:
        if self._keeps_state:
            return "the model keeps state between steps"
        return _in_options(options) or (None if self._code_is_known else _in_code(model))

    def look_ahead(self, model: nn.Module) -> None:
        """For the next step. Going through the modules takes milliseconds, and now the GPU is still busy."""
        self._code_is_known = not _in_code(model)


def spare_copy(inputs: Inputs, device: torch.device) -> Inputs:
    """For the repeat, since a model may write to its inputs or use up their lists."""

    def copied(leaf: Any) -> Any:
        return leaf.clone() if type(leaf) is Tensor and leaf.device == device else leaf

    copy: Inputs = tree_map(copied, inputs)
    return copy


def _in_options(options: Mapping[str, Any]) -> str | None:
    for kind, wrappers in options.get("wrappers", {}).items():
        if kind not in _OUTER_WRAPPERS and any(own for key, own in wrappers.items() if key != _COMPILER):
            return "another node wraps the model"
    for key, value in options.items():
        is_known = key == "wrappers" or key in _HARMLESS_OPTIONS or is_a_hosts_backend(value)
        if not is_known and not all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(value)):
            return f"another node has given the model {key}"
    return None


def _in_code(model: Any) -> str | None:
    """It runs in each step, so it builds no names."""
    # An `apply_model` on the instance is ours, or lies outside ours.
    entries = type(model).apply_model, type(model)._apply_model
    if is_replaced(model, "_apply_model") or not all(map(is_known, entries)):
        return "another pack has changed how the model is called"
    return foreign_code([model.diffusion_model])


def foreign_code(roots: Iterable[Any], skipped: Container[Any] = ()) -> str | None:
    """What in these modules and their parts is another pack's, if anything."""
    modules, kinds = list(roots), set()
    for module in modules:
        if module is None or module in skipped:
            continue
        kind: type = type(module)
        state, methods = module.__dict__, _methods(kind)
        is_hooked = state["_forward_hooks"] or state["_forward_pre_hooks"]
        if is_hooked or (not methods.isdisjoint(state) and any(is_replaced(module, m) for m in methods)):
            return f"another pack has changed a {kind.__name__}"
        kinds.add(kind)
        modules += state["_modules"].values()
    for kind in {base for own in kinds for base in _bases(own)}:
        if not all(is_known(each) for each in vars(kind).values() if isinstance(each, FunctionType)):
            return f"another pack has changed the class {kind.__name__}"
    return None


def is_known(function: Any) -> bool:
    # `functools.wraps` copies `__module__`, but not the globals of the module that a function was written in.
    home = function.__globals__.get("__name__") if isinstance(function, FunctionType) else None
    return str(home or getattr(function, "__module__", None) or type(function).__module__).startswith(
        _KNOWN_CODE
    )


def is_replaced(module: Any, name: str) -> bool:
    """Whether the instance has a method of its own. Taking a patch off leaves the class's in that place."""
    own = vars(module).get(name)
    if isinstance(own, MethodType) and own.__self__ is module:
        return own.__func__ is not getattr(type(module), name)
    return own is not None


def _bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "builtins"))]


@functools.cache
def _methods(kind: type) -> frozenset[str]:
    attributes = (item for base in _bases(kind) for item in vars(base).items())
    own = (name for name, each in attributes if isinstance(each, FunctionType))
    return frozenset(("forward", "_conv_forward", *own))
