"""A weight that has a shape and a dtype but no memory, and is decoded when somebody reads it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..quant import PackedWeight
from ..quant.files.mapped import in_ram
from . import lending
from .writes import Guarded, Loader, Origin, Window, guarded_targets

_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class LazyWeight(Guarded):
    """Stands in for `.weight`, for code that reads it without calling the layer.

    Packed bytes in that place would be cast by value and give a wrong picture without a word. This gives
    the decoded values to any torch operation. It can be written only if it has a `source`.
    """

    load: Loader
    #: Set where the values are exactly one packed weight's, so that a layer can adopt its bytes.
    packed: PackedWeight | None
    writes_are_ignored = False
    #: What `to` returned last.
    _moved: ClassVar[list[weakref.ref[Tensor]]] = []

    @staticmethod
    def __new__(
        cls: type[LazyWeight],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        load: Loader,
        packed: PackedWeight | None = None,
    ) -> LazyWeight:
        lazy = lending.lender(cls, shape, dtype, device)
        lazy.load, lazy.packed = load, packed
        return lazy

    @classmethod
    def of(cls, packed: PackedWeight, dtype: torch.dtype) -> LazyWeight:
        return cls(
            packed.shape, dtype, torch.device("cpu"), lambda d, t: decode_from_ram(packed, d, t), packed
        )

    @classmethod
    def over(cls, source: Origin, shape: Sequence[int], device: torch.device) -> LazyWeight:
        lazy = cls(shape, source.dtype, device, source.load)
        lazy.source = source
        return lazy

    def values_now(self) -> Tensor:
        return self.load(self.device, self.dtype)

    def assign(self, value: Tensor) -> None:
        if self.writes_are_ignored or self._is_only_moved(value):
            return
        own = self.writable_source()
        if isinstance(value, LazyWeight) and value.source and value.source.on_change is own.on_change:
            self.rebind(value.source, value)  # an earlier alias, which may be the file's values again
            own.on_change()
        else:
            super().assign(value)

    def _is_only_moved(self, value: Tensor) -> bool:
        """Offloading packs say `p.data = p.data.to(device)` of every weight. That must copy nothing."""
        if not any(moved() is value for moved in self._moved) or value.dtype != self.dtype:
            return False
        return torch.equal(value, self.load(value.device, value.dtype))

    def rebind(self, source: Origin, value: Tensor) -> None:
        self.take_layout(LazyWeight(value.shape, value.dtype, self.device, source.load))
        self.source, self.load = source, source.load

    def to(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """Decodes on the target device and straight to the target dtype, so it rounds once.

        Where torch would return the tensor itself, a write to the result is one to the weight. Naming a GPU
        gives a copy all the same: callers expect one, since a stock weight lies in RAM.
        """
        device, dtype, copy = self.destination(*args, **kwargs)
        stays = device is None or device.type == self.device.type == "cpu"
        if (
            stays
            and dtype == self.dtype
            and not (copy or self.gives_copies)
            and (self.source or self.refusal)
        ):
            with torch.inference_mode(False):
                moved: Tensor = Window(self.values_now(), self.source, self.refusal)
        else:
            moved = self.load(device or self.device, dtype)
        self._moved[:] = [weakref.ref(moved)]
        return moved

    def destination(self, *args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype, bool]:
        """What the arguments of `to` ask for: a device if they name one, a type, and a copy or not."""
        flags = [argument for argument in args if isinstance(argument, bool)]  # non_blocking, copy
        copy = kwargs.pop("copy", flags[1:] == [True])
        device, dtype, *_ = torch._C._nn._parse_to(*args[: len(args) - len(flags)], **kwargs)
        return device, dtype or self.dtype, copy

    def contiguous(self, *_: Any, **__: Any) -> Tensor:
        """Callers ask for this just before they take a pointer."""
        return self.to(self.dtype)

    def data_ptr(self) -> int:
        raise RuntimeError("A paged weight has no address until it is decoded: use `weight.contiguous()`.")

    def untyped_storage(self) -> Any:
        """Savers and the host only look at it. Torch refuses to lay a tensor over one on `meta`."""
        return torch.UntypedStorage(self.nbytes, device="meta")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.values_now().__dlpack__(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({list(self.shape)}, {self.dtype}, {self.device})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values_now().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.values_now()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _ALIASES:
            own = args[0]
            alias = cls(own.shape, own.dtype, own.device, own.load, own.packed)
            alias.source, alias.refusal, alias.gives_copies = own.source, own.refusal, own.gives_copies
            return alias
        if cls.writes_are_ignored and (targets := guarded_targets(func, args, kwargs)):
            return targets[0]
        return super().__torch_dispatch__(func, types, args, kwargs)


def moved_to(packed: PackedWeight, device: torch.device, copy: bool = False) -> PackedWeight:
    """What lies in a file is read, since touching the mapping of a shortened file would end the process."""
    moved = {}
    for name, tensor in packed.tensors.items():
        values = in_ram(tensor)
        moved[name] = values.to(device, copy=copy and values is tensor)
    return packed.with_tensors(moved)


def decode_from_ram(packed: PackedWeight, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A new tensor, which the caller may change. The packed bytes travel, not the decoded ones."""
    if packed.source is not None:
        packed.source.check_unchanged()
    return moved_to(packed, device, copy=packed.is_plain).dequantize(dtype)
