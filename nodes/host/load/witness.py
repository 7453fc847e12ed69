"""Watches the host fill a model from a file: what it offered, what was missing and what went unused.

The host builds and fills a model in one call, logs what is missing and carries on. torch's own hooks reach
the modules in between. They are set for the length of that call, and heed only its thread.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.overrides import TorchFunctionMode

from ....quant import PackedWeight
from ....quant.files.shapes import regroups, reshaped
from ....runtime import LazyWeight

_OFFERS = "_paged_quant_offers"
_UNWRITTEN = "_paged_quant_unwritten"


class Sign(LazyWeight):
    """A key that is there only for the host's detection. The model never gets it."""


@dataclass
class Offer:
    """One call of `load_state_dict`, with keys as the module that got it names them."""

    #: What each offered key stands for, as the `id` of a file's entry.
    origins: dict[str, int]
    #: torch's own lists, which are whole once the call is over.
    missing: list[str]
    unexpected: list[str]
    #: Each key whose shape is not the model's, with both shapes.
    misfits: list[tuple[str, list[int], list[int]]] = field(default_factory=list)


def origin_of(value: Tensor) -> int:
    return id(value.packed if isinstance(value, LazyWeight) and value.packed is not None else value)


def take_offers(module: nn.Module) -> list[Offer]:
    offers: list[Offer] = vars(module).pop(_OFFERS, [])
    return offers


def is_unwritten(module: nn.Module, buffer: str) -> bool:
    """Whether a buffer was made as bare memory for the file to fill, where others are computed."""
    return buffer in vars(module).get(_UNWRITTEN, ())


@contextlib.contextmanager
def watching() -> Iterator[list[Offer]]:
    """Also gives each offered tensor the model's shape, where only its dimensions were dropped or folded."""
    thread, offers = threading.get_ident(), list[Offer]()
    watched: set[nn.Module] = set()

    def on_submodule(parent: nn.Module, *_: Any) -> None:
        if threading.get_ident() == thread and parent not in watched:
            watched.add(parent)
            stack.callback(parent.register_load_state_dict_pre_hook(on_load).remove)

    def on_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> None:
        if hasattr(buffer, _UNWRITTEN):
            vars(module).setdefault(_UNWRITTEN, set()).add(name)

    def on_load(module: nn.Module, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if not prefix:
            _metadata, _strict, missing, unexpected, _errors = arguments
            with unwatched():
                offers.append(_receive(module, state, missing, unexpected))
            vars(module).setdefault(_OFFERS, []).append(offers[-1])

    with contextlib.ExitStack() as stack, _MarkingBareMemory():
        stack.callback(watched.clear)
        stack.callback(hooks.register_module_module_registration_hook(on_submodule).remove)
        stack.callback(hooks.register_module_buffer_registration_hook(on_buffer).remove)
        yield offers


def unwatched() -> contextlib.AbstractContextManager[object]:
    """For our own code that makes no buffer. While it is watched, even reading a shape calls into Python."""
    suspended: contextlib.AbstractContextManager[object] = torch._C.DisableTorchFunction()
    return suspended


class _MarkingBareMemory(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.empty:
            setattr(result, _UNWRITTEN, True)
        return result


def _receive(module: nn.Module, state: dict[str, Any], missing: list[str], unexpected: list[str]) -> Offer:
    """`state` is torch's copy, from which it goes on to serve every submodule."""
    for key in [key for key, value in state.items() if isinstance(value, Sign)]:
        del state[key]
    offer = Offer({key: origin_of(value) for key, value in state.items()}, missing, unexpected)
    for key, own in (*module.named_parameters(), *module.named_buffers()):
        value = state.get(key)
        packed_for_stock = key.endswith("weight") and key.removesuffix("weight") + "comfy_quant" in state
        if not isinstance(value, Tensor) or value.shape == own.shape or packed_for_stock:
            continue
        if regroups(value.shape, own.shape):
            state[key] = _reshaped(value, own.shape)
        elif not isinstance(
            own, LazyWeight
        ):  # A paged layer may be padded, and is checked when it is adopted.
            offer.misfits.append((key, list(value.shape), list(own.shape)))
    return offer


def _reshaped(value: Tensor, shape: torch.Size) -> Tensor:
    packed = value.packed if isinstance(value, LazyWeight) else None
    entry = reshaped(packed or value, shape)
    return LazyWeight.of(entry, value.dtype) if isinstance(entry, PackedWeight) else entry
