"""Serves the host's `linear_input_act` from our layers, in any model.

The host folds an activation, a norm and a residual only into its own class of weight, and offers no hook. So
a module whose method calls that function is given, during each step, a subclass that runs the same code with
another `comfy` among its globals. Nothing changes for any other model.
"""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn

from ....quant.fusion import Norm, Prologue, Residual
from ....quant.ops import Unsupported
from ....runtime import fused
from ....runtime.modules import outside_graphs
from ..layers import Paged
from .family import Samples
from .seat import obstacle
from .tampering import home_of, is_replaced, subclass
from .trial import StandIn, agree
from .vocabulary import norm_of, on, require

_NAME = "linear_input_act"


class _Overlay:
    """A module with some of its names changed."""

    def __init__(self, module: Any, **changed: Any) -> None:
        vars(self).update(changed, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


@functools.cache
def served_class(host: Any) -> type | None:
    if not host.__module__.startswith("comfy."):
        return None
    members = {name: value for base in reversed(host.__mro__) for name, value in vars(base).items()}
    callers = [name for name, value in members.items() if _calls_it(value)]
    return subclass(host, **{name: _served_method(host, name) for name in callers}) if callers else None


def _calls_it(function: Any) -> bool:
    if not isinstance(function, FunctionType) or _NAME not in function.__code__.co_names:
        return False
    return not _writes_globals(function)


@functools.cache
def _writes_globals(function: FunctionType) -> bool:
    """Such a write would go to the copy, and be lost."""
    return any(step.opname == "STORE_GLOBAL" for step in dis.get_instructions(function))


def _served_method(host: type, name: str) -> Callable[..., Any]:
    @outside_graphs
    @functools.wraps(getattr(host, name))
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Made afresh for each call, so that it follows what other packs do to the class or to its module.
        function = getattr(host, name)
        if _calls_it(function):
            names = function.__globals__ | {"comfy": _COMFY}
            own = FunctionType(function.__code__, names, name, function.__defaults__, function.__closure__)
            own.__kwdefaults__, function = function.__kwdefaults__, own
        return function(self, *args, **kwargs)

    return method


def linear_input_act(linear: Any, x: Tensor, input_act: str | None = None, *args: Any, **kwargs: Any) -> Any:
    hosts = comfy.ops.linear_input_act
    if _is_open(linear, x) and _agrees(hosts, input_act, len(args), tuple(kwargs)):
        comfy.ops.run_every_op()
        try:
            return _fused(linear, x, input_act, *args, **kwargs)
        except Unsupported:
            pass  # The host's function computes the same, in more passes.
    return hosts(linear, x, input_act, *args, **kwargs)


_COMFY = _Overlay(comfy, ops=_Overlay(comfy.ops, linear_input_act=linear_input_act))


def _is_open(linear: Any, x: Tensor) -> bool:
    """Whether the layer may be multiplied without being called."""
    if (
        not isinstance(linear, Paged)
        or linear.layer is None
        or linear.role != "linear"
        or not linear._is_ours()
    ):
        return False
    model = linear.layer.model
    hooked = linear._forward_hooks or linear._forward_pre_hooks or is_replaced(linear, "forward")
    return not (hooked or linear.layer.merges_patch or obstacle(model)) and x.device == model.device


def _fused(
    linear: Any,
    x: Tensor,
    input_act: str | None,
    act_weight: Any = None,
    act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> Tensor:
    require(x.ndim in (2, 3), "the input is not tokens")
    rows = x if x.ndim == 3 else x[None]
    if input_act == "swiglu":
        gates, values = rows.chunk(2, dim=2)
        source = Prologue(gates, activation="silu", times=values)
    elif input_act == "gelu_tanh":
        source = Prologue(rows, activation="gelu")
    elif input_act == "rms_norm" and isinstance(act_weight, nn.Module):
        require(not getattr(act_weight, "weight_function", None), "the norm is patched")
        source = Prologue(rows, norm_of(act_weight, x))
    elif input_act == "rms_norm":
        source = Prologue(rows, Norm(act_eps, None if act_weight is None else on(x, act_weight)))
    else:
        require(input_act is None, "the activation is not known")
        source = Prologue(rows)

    shape = (*x.shape[:-1], linear.out_features)
    require((residual is None) == (residual_scale is None), "a residual comes with a scale")
    if residual is None or residual_scale is None:
        return fused.linear(linear.layer, source).view(shape)
    gate = residual_scale[(None,) * (3 - residual_scale.ndim)]
    per_item = gate.ndim == 3 and gate.shape[1:] == (1, shape[-1]) and len(gate) in (1, len(rows))
    if per_item and residual.shape == shape and residual.dtype is gate.dtype is x.dtype:
        return fused.linear(linear.layer, source, Residual(residual.view(len(rows), *shape[-2:]), gate)).view(
            shape
        )
    return torch.addcmul(residual, fused.linear(linear.layer, source).view(shape), residual_scale)


@functools.cache
def _agrees(
    hosts: Callable[..., Any], input_act: str | None, positional: int, keywords: tuple[str, ...]
) -> bool:
    """Tries this kind of call against the host's function, as a block is tried against the host's."""
    if home_of(hosts) != "comfy.ops":
        return False
    draw = Samples()
    layer, x = StandIn(16, 32, draw), draw.tokens(2, 3, 64 if input_act == "swiglu" else 32)
    known: dict[str, Any] = {
        "act_weight": draw.normal(32),
        "act_eps": 1e-5,
        "residual": draw.normal(2, 3, 16),
        "residual_scale": draw.normal(2, 1, 16),
    }
    try:
        args, kwargs = (
            [known[name] for name in list(known)[:positional]],
            {name: known[name] for name in keywords},
        )
        ours, theirs = (
            function(layer, x.clone(), input_act, *args, **kwargs) for function in (_fused, hosts)
        )
    except Exception:  # An argument or an activation that is new to us, or one that the host has dropped.
        return False
    return positional <= len(known) and agree(ours, theirs)
