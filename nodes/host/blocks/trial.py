"""Holds a fused block against the host's own, before it is trusted.

Both run on a miniature of the real block: the same classes and settings, with cheap random stand-ins for its
weights, on a few tokens, in f32 on the CPU. Quantization cannot hide a difference there, no weight is
streamed for it, and nothing of it reaches a picture.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import comfy.ldm.modules.attention
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ....quant.fusion import Residual
from ....quant.ops.products import finish
from ....runtime.shared_input import Input
from ..layers import Paged
from .family import Family, Samples

# Two orders of f32 arithmetic differ by a hundredth of this.
TOLERANCE = 1e-4
#: An option's key, or "patches" and the name of a patch.
Option = tuple[str, ...]


@dataclass(frozen=True)
class TrialResult:
    problem: str | None = None
    #: The options that the host's block looks at and ours does not. A call that has one goes to the host.
    unknown_options: tuple[Option, ...] = ()


class StandIn(nn.Module):
    """A linear layer in which each output mixes two inputs. It serves as its own paged layer."""

    comfy_force_forward = True

    def __init__(self, out_features: int, in_features: int, draw: Samples) -> None:
        super().__init__()
        self.shape = self.out_features, self.in_features = out_features, in_features
        self.weight = torch.empty(self.shape, device="meta")
        self._sources = draw.indices(in_features, 2 * out_features)
        self._factors, self._offsets = 0.7 * draw.normal(2, out_features), 0.1 * draw.normal(out_features)

    @property
    def layer(self) -> StandIn:
        return self

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.index_select(-1, self._sources).chunk(2, dim=-1)
        return first * self._factors[0] + second * self._factors[1] + self._offsets

    def takes_floats(self, dtype: torch.dtype) -> bool:
        return True

    def form(self, x: Input) -> None:
        return None

    def multiply(self, x: Input, out: Tensor | None, residual: Residual | None) -> Tensor:
        return finish(self(x.prepared(None).values), out, residual)


class _Watched(dict[str, Any]):
    """Options that note which of them are asked for."""

    def __init__(self, values: dict[str, Any], asked: set[Option], path: Option = ()) -> None:
        super().__init__(values)
        self._asked, self._path = asked, path

    def __contains__(self, key: Any) -> bool:
        self._asked.add((*self._path, key))
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self._asked.add((*self._path, key))
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 (that would be this method)

    def copy(self) -> _Watched:
        return _Watched(dict(self.items()), self._asked, self._path)


def try_block(family: Family, block: nn.Module, host_forward: Callable[..., Any]) -> TrialResult:
    """`host_forward` takes the block as its first argument."""
    draw, theirs, ours = Samples(), set[Option](), set[Option]()
    try:
        miniature = miniature_of(block, draw, lambda layer: StandIn(*layer.weight.shape, draw))  # type: ignore[call-arg]
        calls = [call for call in family.samples(miniature, draw) if _takes(host_forward, call)]
        for call in calls:
            expected = call_block(host_forward, miniature, call, theirs)
            if not agree(call_block(family.forward, miniature, call, ours), expected):
                return TrialResult("this ComfyUI's block computes something else")
    except (
        Exception
    ) as error:  # The host's code, given inputs that it may no longer take, can raise anything.
        return TrialResult(
            f"it could not be tried against this ComfyUI's block ({type(error).__name__}: {error})"
        )
    if not calls:
        return TrialResult("this ComfyUI's block takes other arguments")
    return TrialResult(None, tuple(sorted(theirs - ours - {("patches",), ("block_index",)})))


def _takes(forward: Callable[..., Any], call: dict[str, Any]) -> bool:
    """Hosts differ in their arguments, and a family has samples for each that it knows."""
    try:
        inspect.signature(forward).bind(None, **call)
    except TypeError:
        return False
    return True


def agree(result: Any, expected: Any) -> bool:
    """Token by token, so that one which differs is not drowned by the others."""
    results, references = tree_leaves(result), tree_leaves(expected)
    return len(results) == len(references) and all(
        a.shape == b.shape and bool(((a - b).norm(dim=-1) <= TOLERANCE * b.norm(dim=-1)).all())
        for a, b in zip(results, references, strict=True)
    )


def call_block(
    forward: Callable[..., Any], block: nn.Module, call: dict[str, Any], asked: set[Option]
) -> Any:
    def exact_attention(_chosen: Any, *args: Any, **kwargs: Any) -> Any:
        """The user's choice may run only on a GPU."""
        return comfy.ldm.modules.attention.attention_pytorch(*args, **kwargs)

    options = {
        "optimized_attention_override": exact_attention,
        "patches": _Watched({}, asked, ("patches",)),
        "block_index": 0,
        **call.get("transformer_options", {}),
    }
    arguments = tree_map_only(Tensor, Tensor.clone, call)  # the host writes to some
    if "transformer_options" in inspect.signature(forward).parameters:
        arguments["transformer_options"] = _Watched(options, asked)
    return forward(block, **arguments)


def miniature_of(module: Any, draw: Samples, stand_in: Callable[[Any], nn.Module]) -> Any:
    if isinstance(module, Paged):
        return stand_in(module)
    twin = copy.copy(module)
    state = vars(twin)
    state["_modules"] = {
        name: None if child is None else miniature_of(child, draw, stand_in)
        for name, child in module._modules.items()
    }
    state["_parameters"] = {
        name: None if own is None else 0.5 + 0.3 * draw.normal(*own.shape)
        for name, own in module._parameters.items()
    }
    # A patch that was taken off leaves the method behind, bound to the real module.
    for name in [name for name, value in state.items() if inspect.ismethod(value)]:
        del state[name]
    return twin
