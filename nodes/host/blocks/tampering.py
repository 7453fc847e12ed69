"""Notices where another pack has changed a block: its parts, or the code of their classes.

A fused block calls few of its parts, so it would pass over such a change without a word.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import nn

from ..layers import Paged

_MODELS = "comfy.ldm."
# The fused blocks call the host's attention, so what is inside it may change freely.
_ATTENTION = "comfy.ldm.modules.attention"
_TRUSTED = ("comfy", "comfy_kitchen", "torch", "einops", "math", "builtins")


def subclass(host: type, **methods: Any) -> type:
    """It keeps the host's name, by which packs often find their blocks."""
    return type(host.__name__, (host,), {"__module__": host.__module__, "paged_quant_host": host, **methods})


def host_class(module: nn.Module) -> type:
    """The module's class, without the subclass that we may have given it."""
    kind: type = vars(type(module)).get("paged_quant_host", type(module))
    return kind


def is_replaced(module: nn.Module, name: str) -> bool:
    """Whether the instance has a method of its own. Taking a patch off leaves the class's in that place."""
    own = vars(module).get(name)
    if isinstance(own, MethodType) and own.__self__ is module:
        return own.__func__ is not getattr(type(module), name)
    return own is not None


class Parts:
    """A block's modules as they were built."""

    def __init__(self, block: nn.Module) -> None:
        # The block holds this, and a cycle would keep its file open until the collector runs.
        self._block = weakref.ref(block)
        self._whole = self._describe(block)
        self._parts = [(path, part, *self._describe(part)) for path, part in block.named_modules() if path]
        self._paged = [(path, part) for path, part, *_ in self._parts if isinstance(part, Paged)]
        self.classes = tuple(dict.fromkeys(map(host_class, block.modules())))

    @staticmethod
    def _describe(module: nn.Module) -> tuple[type, dict[str, Any], frozenset[str]]:
        methods = (
            name for name, value in vars(host_class(module)).items() if isinstance(value, FunctionType)
        )
        return type(module), dict(module._modules), frozenset(("forward", *methods))

    def changed(self, block: nn.Module) -> str | None:
        """What another pack has changed, if anything. Its hooks on the whole block run around ours."""
        kind, children, methods = self._whole
        if block is not self._block() or type(block) is not kind or block._modules != children:
            return "parts"
        for name in methods.intersection(vars(block)) - {"forward"}:
            if is_replaced(block, name):
                return name
        for path, part, kind, children, methods in self._parts:
            state = part.__dict__
            if (
                type(part) is not kind
                or state["_modules"] != children
                or state["_forward_hooks"]
                or state["_forward_pre_hooks"]
                or state.get("weight_function")
                or state.get("bias_function")
                or (not methods.isdisjoint(state) and any(is_replaced(part, name) for name in methods))
            ):
                return path
        return next(
            (path for path, part in self._paged if part._parameters["weight"] is not part._view), None
        )

    def merged(self) -> str | None:
        """A layer whose patch is merged into its weight on each call, and so would be for each piece."""
        for path, part in self._paged:
            layer = part.layer
            if layer is None or (layer.patch is not None and layer.patch.needs_dense):
                return path
        return None


def host_code(classes: Iterable[type]) -> tuple[CodeType, ...] | str:
    """The code that these classes' forwards run, or the name of a function there that is another pack's."""
    found: dict[CodeType, None] = {}
    waiting = [(kind, "forward", kind.forward) for kind in classes if kind.__module__.startswith(_MODELS)]  # type: ignore[attr-defined]
    while waiting:
        kind, name, function = waiting.pop()
        home = home_of(function)
        if home.partition(".")[0] not in _TRUSTED:
            return f"{kind.__name__}'s {name}"
        if not home.startswith(_MODELS) or home == _ATTENTION or function.__code__ in found:
            continue
        found[function.__code__] = None
        for used in names_in(function.__code__):
            for value in (function.__globals__.get(used), getattr(kind, used, None)):
                if callable(value) and not isinstance(value, type):
                    waiting.append((kind, used, value))
    return tuple(found)


def home_of(function: Any) -> str:
    """The module that a function was written in. `functools.wraps` copies `__module__`, but not this."""
    if isinstance(function, FunctionType):
        return str(function.__globals__.get("__name__"))
    return str(getattr(function, "__module__", None) or type(function).__module__)


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
