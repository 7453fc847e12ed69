"""Whose choice of attention counts for a call, and what it comes to.

A node's outranks the loader's input, that the file's or a LoRA's, and those ComfyUI's flags. A wish says
what runs if the call is dense. Whether it is sparse instead depends on its form, and sparse.py decides that.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import comfy.ldm.modules.attention as host
from torch import Tensor

from ....quant.kernels.card import Card
from .calls import is_exact, is_int8, is_the_hosts, is_the_hosts_default, tau_of
from .file_choice import FileChoice

Function = Callable[..., Tensor]
BY_A_NODE = "another node has chosen the attention"


class Caller(NamedTuple):
    """A layer, and what is wanted of this call of it."""

    name: str
    #: Why it may not run in int8, if it may not.
    bar: str | None = None
    #: Somebody has asked for int8.
    asks: bool = False
    #: Somebody has asked for the host's sparse kernel, with this threshold.
    tau: float | None = None


class Wish(NamedTuple):
    caller: Caller
    #: What runs if the call stays exact. Unless the call `is_ours`, it runs in any case.
    function: Function
    is_ours: bool = True


class Backend:
    """The override of a node that names one function for all attention, as `ModelAttentionBackend` does.

    The host's own is a closure, which would hide that function from us, above all under a sparse node.
    """

    def __init__(self, function: Function) -> None:
        self.function = function
        if with_containers := getattr(function, "container_function", None):
            self.container_function = with_containers

    def __deepcopy__(self, _memo: Any) -> Backend:
        return self

    def __call__(self, usual: Function, /, *args: Any, **keywords: Any) -> Tensor:
        if isinstance(usual, HandBack):
            return usual.as_chosen(self.function, args, keywords)
        return self.function(*args, **keywords)


def is_a_hosts_backend(override: object) -> bool:
    """It then keeps no state, and runs nothing of another pack's."""
    return isinstance(override, Backend) and is_the_hosts(override.function)


class HandBack:
    """What another node's override is given as the host's function, for the calls that it declines."""

    def __init__(self, usual: Function, attend: Callable[..., Tensor]) -> None:
        """`attend` takes the function that a node has chosen or None, the arguments and the keywords."""
        self.__name__, self._attend, self.is_used = getattr(usual, "__name__", "attention"), attend, False

    def __call__(self, *args: Any, **keywords: Any) -> Tensor:
        return self.as_chosen(None, args, keywords)

    def as_chosen(self, chosen: Function | None, args: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
        self.is_used = True
        # Without the mark, the host's function would come to the override again.
        return self._attend(chosen, args, keywords | {"_inside_attn_wrapper": True})


@dataclass(frozen=True)
class Rules:
    """What the loader's inputs, the flags and the file come to, for one step."""

    card: Card
    kernels: str
    mode: str
    file: FileChoice
    #: Why a call for which nobody has chosen may not run in int8, if it may not.
    bar: str | None = None
    #: ComfyUI was started with its flag for int8.
    flag_asks: bool = False
    #: Another node has an override. A call that it hands back is dense in stock, whatever the file prefers.
    has_node: bool = False
    #: The loader's input is sparse, and the dense steps are over.
    is_sparse_step: bool = False
    #: Dense calls run as in stock, for the reason in `bar`.
    leaves_dense_calls: bool = False

    @property
    def forced(self) -> bool:
        """The error of int8 is still measured, but only a result that is not finite fails."""
        return self.mode == "int8"

    @property
    def has_only_the_twin(self) -> bool:
        """On a GPU that is slower than exact attention, so only the loader's input can ask for it."""
        return self.kernels == "torch" and self.card.is_cuda

    def wish(self, name: str, usual: Function, chosen: Function | None) -> Wish:
        """`usual` is what the model has called, and `chosen` what a node has put in its place."""
        if self.leaves_dense_calls:
            return Wish(Caller(name, self.bar), chosen or self.file.function_for(name) or usual, False)
        if chosen:
            return self._granted(name, usual, chosen, "another node")
        if self.mode != "auto":
            bar = None if self.forced else "attention is exact"
            return Wish(Caller(name, bar, self.forced), usual if is_exact(usual) else host.attention_pytorch)
        preferred = self.file.function_for(name)
        if preferred and (is_int8(preferred) or not self.has_node):
            return self._granted(name, usual, preferred, "the file or a LoRA")
        wish, tau = self._unchosen(name, usual), None if self.has_node else self.file.tau_for(name)
        return wish if tau is None else wish._replace(caller=wish.caller._replace(tau=tau))

    def _unchosen(self, name: str, usual: Function) -> Wish:
        if self.flag_asks or is_int8(usual) or self.file.asks_for_int8(name):
            return self._in_int8(name, usual)
        if not is_the_hosts_default(usual):
            by_a_pack = "another pack has replaced the model's attention"
            return Wish(Caller(name, (is_the_hosts(usual) and self.bar) or by_a_pack), usual, False)
        return Wish(Caller(name, self.bar), usual)

    def _granted(self, name: str, usual: Function, function: Function, asker: str) -> Wish:
        if is_int8(function):
            return self._in_int8(name, usual)
        if is_the_hosts_default(function):
            return Wish(Caller(name, f"{asker} asks for exact attention"), function)
        return Wish(Caller(name, f"{asker} has chosen the attention", tau=tau_of(function)), function, False)

    def _in_int8(self, name: str, usual: Function) -> Wish:
        is_slow = self.has_only_the_twin and not self.forced
        caller = Caller(name, "kernels is torch" if is_slow else None, True)
        return Wish(caller, usual if is_the_hosts_default(usual) else host.attention_pytorch)
