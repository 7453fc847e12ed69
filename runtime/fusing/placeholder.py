"""Tensors whose values are still to be computed, or whose memory has work waiting on it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .operations import QUERIES
from .trace import Value

#: In torch's error when compiled code asks for a placeholder's address.
NO_ADDRESS = "Cannot access data pointer"
_NUMBERS = torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default
(_IN_A_LIST,) = map(sys.getrefcount, [object()])


class Keeper(Protocol):
    def interrupt(self, cause: object) -> None:
        """Runs what is waiting, after which all its tensors are plain ones."""

    def refuse(self, reason: str) -> None:
        """Raises on the thread that it records."""


class Placeholder(Tensor):
    """On the recording thread, the recorder sees each use first. This class catches those that it cannot."""

    paged_quant_value: Value
    #: None once its work has failed.
    paged_quant_keeper: Keeper | None

    # A block asks for these more often than it computes, and through torch each would go past the recorder.
    shape = property(lambda self: self.paged_quant_value.shape)  # type: ignore[assignment]
    dtype = property(lambda self: self.paged_quant_value.dtype)  # type: ignore[assignment]
    device = property(lambda self: self.paged_quant_value.device)  # type: ignore[assignment]
    ndim = property(lambda self: len(self.paged_quant_value.shape))  # type: ignore[assignment]

    def __len__(self) -> int:
        shape = self.paged_quant_value.shape
        return shape[0] if shape else super().__len__()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in QUERIES:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        for each in _placeholders_in(args, kwargs):
            settle(each, func)
        return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for each in _placeholders_in(args, kwargs):
            # The caller is C++, which would go on with what the object was before. A number ends its use.
            if func not in _NUMBERS and (keeper := vars(each).get("paged_quant_keeper")):
                keeper.refuse("TorchScript or an extension computes with its tensors")
            settle(each, func)
        return func(*args, **kwargs or {})


def _placeholders_in(*arguments: Any) -> Iterator[Placeholder]:
    for each in tree_leaves(arguments, is_leaf=lambda each: isinstance(each, Tensor)):
        parts = (each.start, each.stop, each.step) if type(each) is slice else (each,)
        yield from (part for part in parts if type(part) is Placeholder)


def settle(tensor: object, cause: object) -> None:
    """Makes it a plain tensor, if it is a placeholder."""
    if type(tensor) is Placeholder and (keeper := vars(tensor).get("paged_quant_keeper")):
        keeper.interrupt(cause)
    if type(tensor) is Placeholder:
        raise RuntimeError("This tensor has no values, since the block that was to compute them has failed.")


def make(value: Value, keeper: Keeper) -> Placeholder:
    tensor: Placeholder = Tensor._make_wrapper_subclass(
        Placeholder, value.shape, value.strides, value.offset, dtype=value.dtype, device=value.device
    )
    # Compiled code would otherwise hand a null pointer to its kernel.
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    tensor.paged_quant_value, tensor.paged_quant_keeper = value, keeper
    return tensor


def in_use(tensors: list[Any]) -> list[Placeholder]:
    """Those that anything knows of beside this list and one dict, or that have been given an attribute."""
    counts = list(map(sys.getrefcount, tensors))
    return [
        each
        for count, each in zip(counts, tensors, strict=True)
        if count > _IN_A_LIST + 1
        or each._use_count() > 1
        or len(each.__dict__) > 2
        or weakref.getweakrefcount(each)
    ]


def watch(tensor: Any, value: Value, keeper: Keeper) -> None:
    """For a plain tensor, so that another thread's use of it comes after the work that waits on it."""
    tensor.paged_quant_value, tensor.paged_quant_keeper = value, keeper
    tensor.__class__ = Placeholder


def hide(tensor: Any) -> Tensor:
    """Takes a watched tensor's memory from it, so that C++ cannot read what a waiting write has outdated."""
    real: Any = make(tensor.paged_quant_value, tensor.paged_quant_keeper)
    torch._C._swap_tensor_impl(tensor, real)  # type: ignore[attr-defined]
    release(real)
    return cast(Tensor, real)


def release(tensor: Any, real: Tensor | None = None) -> None:
    """Whoever holds it now holds a plain tensor: the one that was watched, or `real`, which is used up."""
    if real is not None:
        torch._C._swap_tensor_impl(tensor, real)  # type: ignore[attr-defined]
    tensor.__class__ = Tensor
    del tensor.paged_quant_value, tensor.paged_quant_keeper
