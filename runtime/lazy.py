"""A weight that has a shape and a dtype but no memory, and is decoded when somebody reads it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..quant import PackedWeight

Loader = Callable[[torch.device, torch.dtype], Tensor]
_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class LazyWeight(Tensor):
    """Stands in for `.weight`, for code that reads it without calling the layer.

    Packed bytes in that place would be cast by value and give a wrong picture without a word. This gives
    the decoded values to any torch operation, and refuses to be written. A slice or other view is a copy.
    """

    load: Loader
    #: Set where the values are exactly one packed weight's, so that a layer can adopt its bytes.
    packed: PackedWeight | None
    writes_are_ignored = False

    @staticmethod
    def __new__(
        cls: type[LazyWeight],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        load: Loader,
        packed: PackedWeight | None = None,
    ) -> LazyWeight:
        # A normal tensor serves inside and outside inference mode; an inference tensor does not.
        with torch.inference_mode(False):
            lazy: LazyWeight = Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=device)
        lazy.load, lazy.packed = load, packed
        return lazy

    @classmethod
    def of(cls, packed: PackedWeight, dtype: torch.dtype) -> LazyWeight:
        return cls(
            packed.shape, dtype, torch.device("cpu"), lambda d, t: decode_from_ram(packed, d, t), packed
        )

    def to(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """Decodes on the target device and straight to the target dtype, so it rounds once."""
        kwargs.pop("copy", None)
        device, dtype, *_ = torch._C._nn._parse_to(*args[:3], **kwargs)
        return self.load(device or self.device, dtype or self.dtype)

    def contiguous(self, *_: Any, **__: Any) -> Tensor:
        """Callers ask for this just before they take a pointer."""
        return self.to(self.device)

    def data_ptr(self) -> int:
        raise RuntimeError("A paged weight has no address until it is decoded: use `weight.contiguous()`.")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.contiguous().__dlpack__(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({list(self.shape)}, {self.dtype}, {self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.contiguous().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.contiguous()

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _ALIASES:
            return cls(args[0].shape, args[0].dtype, args[0].device, args[0].load, args[0].packed)
        for position, argument in enumerate(func._schema.arguments):
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            if isinstance(value, cls) and argument.alias_info is not None and argument.alias_info.is_write:
                if cls.writes_are_ignored:
                    return value
                raise RuntimeError(
                    f"{func} tried to change a paged weight in place, but pages are a cache of the file. "
                    "Apply the change as a patch, or load this model with the stock loader."
                )
        # Torch goes on to tie a view to its base, which is a normal tensor, so the view must be one too.
        with torch.inference_mode(False) if func.is_view else contextlib.nullcontext():
            args, kwargs = tree_map_only(LazyWeight, LazyWeight.contiguous, (args, kwargs))
            return func(*args, **kwargs)


def decode_from_ram(packed: PackedWeight, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A new tensor, which the caller may change. The packed bytes travel, not the decoded ones."""
    if packed.source is not None:
        packed.source.check_unchanged()
    moved = {name: tensor.to(device, copy=packed.is_plain) for name, tensor in packed.tensors.items()}
    return packed.with_tensors(moved).dequantize(dtype)
