"""A paged layer as one operation in a graph of torch.compile's, which then knows no page's address."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Sequence  # noqa: UP035 (torch's schemas know only this one)

import torch
from torch import Tensor

#: A CUDA graph would keep the addresses. Where torch has no such tag, the key on the CPU prevents one.
UNCAPTURED = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}

_methods: dict[int, weakref.WeakMethod[Callable[[Tensor, torch.dtype], Tensor]]] = {}
_numbers = itertools.count()


def key_for(method: Callable[[Tensor, torch.dtype], Tensor]) -> Tensor:
    """A tensor is an input of the graph, so like blocks share one. A number would be compiled in."""
    number = next(_numbers)
    _methods[number] = weakref.WeakMethod(method, lambda _: _methods.pop(number))
    return torch.tensor([number], device="cpu")


@torch.library.custom_op("paged_quant::layer", mutates_args=(), **UNCAPTURED)  # type: ignore[call-overload, untyped-decorator]
def _layer(x: Tensor, key: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    method = _methods[int(key)]()
    assert method is not None
    return method(x, dtype).to(dtype).contiguous()


@_layer.register_fake  # type: ignore[untyped-decorator]
def _(x: Tensor, key: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return x.new_empty(shape, dtype=dtype)


class _Traced:
    #: That of the last layer in the order of the code, which the compiler's schedule does not keep.
    key = torch.tensor([-1], device="cpu")


traced = _Traced()


class _Step(threading.local):
    def __init__(self) -> None:
        #: Attention is an operation of ours in this step's graphs. Otherwise its kernel is compiled in.
        self.serves_attention = False


step = _Step()


def layer(x: Tensor, key: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    # Torch checks whatever a branch has read, so a graph is not reused in a step of the other kind.
    if step.serves_attention:
        traced.key = key
    result: Tensor = _layer(x, key, shape, dtype)
    return result


def owner_of(key: Tensor) -> object:
    """The module, or None."""
    reference = _methods.get(int(key))
    return getattr(reference and reference(), "__self__", None)


def is_tracing() -> bool:
    """The operation has no backward pass, so a model that is trained breaks its graph at each layer."""
    return torch.compiler.is_compiling() and not torch.is_grad_enabled()
