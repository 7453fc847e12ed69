"""Notices where another pack has changed a block: its parts, or the code of their classes.

A fused block calls few of its parts, so it would pass over such a change without a word.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import nn

from ..attention.file_choice import CHOICE
from ..layers import Paged

_MODELS = "comfy.ldm."
# The fused blocks call the host's attention, so what is inside it may change freely.
_ATTENTION = "comfy.ldm.modules.attention"
_TRUSTED = ("comfy", "comfy_kitchen", "torch", "einops", "math", "builtins")
_OURS = Paged.__module__


def subclass(host: type, **methods: Any) -> type:
    """It keeps the host's name, by which packs often find their blocks."""
    return type(host.__name__, (host,), {"__module__": host.__module__, "paged_quant_host": host, **methods})


def host_class(module: Any) -> type:
    """The module's class, without the subclass that we may have given it."""
    kind: type = vars(type(module)).get("paged_quant_host", type(module))
    return kind


def is_replaced(module: Any, name: str) -> bool:
    """Whether the instance has a method of its own. Taking a patch off leaves the class's in that place."""
    own = vars(module).get(name)
    if isinstance(own, MethodType) and own.__self__ is module:
        return own.__func__ is not getattr(host_class(module), name)
    return own is not None


@functools.cache
def _methods_of(kind: Any) -> frozenset[str]:
    return frozenset(
        ("forward", *(name for name, value in vars(kind).items() if isinstance(value, FunctionType)))
    )


def _differ(children: dict[str, Any], built: dict[str, Any]) -> bool:
    """A LoRA may bring another choice of attention, which a fused block hands on as the host's would."""
    return children != built and children | {CHOICE: None} != built | {CHOICE: None}


class Parts:
    """A block's modules as they were built."""

    def __init__(self, block: nn.Module) -> None:
        # The block holds this, and a cycle would keep its file open until the collector runs.
        self._block = weakref.ref(block)
        self._whole = self._describe(block)
        self._parts = [(path, part, *self._describe(part)) for path, part in block.named_modules() if path]
        self._paged: list[tuple[str, Any]] = [
            (path, part) for path, part, *_ in self._parts if isinstance(part, Paged)
        ]
        self.classes = tuple(dict.fromkeys((type(block), *(kind for _, _, kind, *_ in self._parts))))

    @staticmethod
    def _describe(module: nn.Module) -> tuple[type, dict[str, Any], frozenset[str]]:
        kind: Any = type(module)
        return kind, dict(module._modules), _methods_of(kind)

    def changed(self, block: nn.Module) -> str | None:
        """What another pack has changed, if anything. Its hooks on the whole block run around ours."""
        kind, children, methods = self._whole
        if block is not self._block() or host_class(block) is not kind or _differ(block._modules, children):
            return "parts"
        for name in methods.intersection(vars(block)) - {"forward"}:
            if is_replaced(block, name):
                return name
        for path, part, kind, children, methods in self._parts:
            state = part.__dict__
            if (
                (type(part) is not kind and host_class(part) is not kind)
                or _differ(state["_modules"], children)
                or state["_forward_hooks"]
                or state["_forward_pre_hooks"]
                or state.get("weight_function")
                or state.get("bias_function")
                or (not methods.isdisjoint(state) and any(is_replaced(part, name) for name in methods))
            ):
                return path
        return next((path for path, part in self._paged if not part._has_files_values()), None)

    def merged(self) -> str | None:
        """A layer whose patch is merged into its weight on each call, and so would be for each piece."""
        return next(
            (path for path, part in self._paged if part.layer is None or part.layer.merges_patch), None
        )


def host_code(classes: Iterable[Any]) -> tuple[Any, ...] | str:
    """The code that these classes' forwards run, or the name of what in it is another pack's.

    Packs often wrap the host's general helpers, such as those of `comfy.ops`. Those are listed whoever wrote
    them, so that a change there leads to a new trial.
    """
    found: dict[Any, None] = {}
    waiting = []
    for kind in classes:
        if kind.__module__.startswith(_MODELS):
            waiting.append((kind, "forward", kind.forward))
        elif not _is_trusted(kind.__module__) and not kind.__module__.startswith(_OURS):
            return f"a part by its own {kind.__name__}"
    while waiting:
        kind, name, function = waiting.pop()
        home = home_of(function)
        if not _is_trusted(home):
            return f"{kind.__name__}'s {name}"
        if not home.startswith(_MODELS) or home == _ATTENTION or function.__code__ in found:
            continue
        found[function.__code__] = None
        names = tuple(dict.fromkeys(names_in(function.__code__)))
        for namespace in _namespaces(function.__globals__, names):
            own = namespace["__name__"].startswith(_MODELS)
            for used in names:
                value = namespace.get(used)
                if callable(value) and not isinstance(value, type):
                    if own:
                        waiting.append((kind, used, value))
                    else:
                        found[getattr(value, "__code__", type(value))] = None
        methods = ((used, getattr(kind, used, None)) for used in names)
        waiting += [(kind, used, value) for used, value in methods if isinstance(value, FunctionType)]
    return tuple(found)


def _namespaces(first: dict[str, Any], names: tuple[str, ...]) -> list[dict[str, Any]]:
    """A function's globals, and those of each of the host's modules that it may reach by these names."""
    reached = [first]
    for namespace in reached:
        for value in map(namespace.get, names):
            is_hosts = isinstance(value, ModuleType) and value.__name__.startswith("comfy")
            if is_hosts and not any(vars(value) is seen for seen in reached):
                reached.append(vars(value))
    return reached


def _is_trusted(module: str) -> bool:
    return module.partition(".")[0] in _TRUSTED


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
