"""Catches writes to a weight whose bytes are a file's, and sends them to a private copy or refuses them."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..quant.files.mapped import FileView, written_by
from . import lending

Loader = Callable[[torch.device, torch.dtype], Tensor]
_CPU = torch.device("cpu")
_DATA: Any = vars(torch._C.TensorBase)["data"]
_SET = torch.ops.aten.set_.source_Tensor


@dataclass(eq=False)
class Origin:
    """What a weight shares with its aliases and views: the file's values, until one of them is written."""

    read: Loader
    dtype: torch.dtype
    #: Called when the values stop being the file's.
    on_change: Callable[[], None] = lambda: None
    private: Tensor | None = None

    def load(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """A new tensor."""
        if self.private is None:
            return self.read(device, dtype)
        return self.private.to(device, dtype, copy=True)

    def own(self) -> Tensor:
        """The private copy. It lies in RAM, where it takes nothing from the budget of the pages."""
        if self.private is None:
            with torch.inference_mode(False):
                self.private = self.read(_CPU, self.dtype).contiguous()
            self.on_change()
        return self.private


class Guarded(Tensor):
    """Its writes go to its `source`. Without one, they raise its `refusal`."""

    source: Origin | None = None
    refusal: str | None = None
    #: Whether whoever asks for the values on their own device gets a copy there.
    gives_copies = False

    def values_now(self) -> Tensor:
        """A plain tensor, only to be read."""
        raise NotImplementedError

    def rebind(self, source: Origin, value: Tensor) -> None:
        """Takes the shape and the type of `value`, which `source` holds."""
        raise NotImplementedError

    def whole(self) -> tuple[torch.device, torch.dtype]:
        """The device and the type of the weight that this is a part of."""
        return self.device, self.dtype

    def part_of(self, whole: Tensor) -> Tensor:
        return whole

    def writable_source(self) -> Origin:
        if self.source is None:
            raise RuntimeError(
                self.refusal
                or "This paged weight cannot be changed in place: pages are a cache of the file. "
                "Apply the change as a patch, or load this model with the stock loader."
            )
        return self.source

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.assign(value)

    def assign(self, value: Tensor) -> None:
        """As in torch, aliases that were taken earlier keep the old values, and can be assigned back."""
        old = self.writable_source()
        private = value.clone() if isinstance(value, Guarded) else value.detach()
        self.rebind(Origin(old.read, private.dtype, old.on_change, private), private)
        old.on_change()

    def take_layout(self, other: Tensor) -> None:
        _DATA.__set__(self, other)

    def shared_values(self) -> Tensor:
        """Memory for another tensor to take. Nothing tells of a write to that, so this counts as one.

        It lies in RAM, as a stock weight does. A weight that cannot be written gives a copy.
        """
        if self.source is None:
            return self.values_now().to(self.device if self.gives_copies else _CPU, copy=True)
        with torch.inference_mode(False):
            self.source.private = self.source.own().to(_CPU, self.whole()[1])
        return self.part_of(self.source.private)

    def lend_to(self, target: Tensor) -> None:
        """Just before `target.data = self`, which takes whatever memory this has by then."""
        values = self.shared_values()
        # An inference tensor has no version counter, and would fail if it were made a normal one.
        with torch.inference_mode(target.is_inference()):
            self.take_layout(_lay_over(torch.empty(0, dtype=values.dtype, device=values.device), values))

    def numpy(self, *, force: bool = False) -> Any:
        """Nothing tells of a write to an array, so asking for one counts as a write."""
        if self.source is None:
            array = self.values_now().to(_CPU, copy=True).numpy()
            array.flags.writeable = False
            return array
        if self.whole()[0] != _CPU:
            return self.values_now().numpy(force=force)  # torch's refusal, or the copy that was asked for
        torch.empty(0, dtype=self.dtype).numpy()  # a type that numpy lacks is refused before any copy
        return self.shared_values().numpy()

    def tolist(self) -> Any:
        return self.values_now().tolist()

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is lending.CHECK:
            return lending.before_assignment(*args)
        if func is _SET:
            return _set(*args)
        if targets := guarded_targets(func, args, kwargs):
            return _write(func, targets, args, kwargs)
        return _read(func, args, kwargs)


class Window(Guarded):
    """Real memory that must not be written: a file's mapping, or a view of a weight's decoded copy."""

    _memory: Tensor
    _whole: tuple[torch.device, torch.dtype]
    _path: Callable[[Tensor], Tensor]
    #: Called when it starts to hold a copy of a file's bytes.
    on_copy: Callable[[], None] | None = None

    @staticmethod
    def __new__(
        cls: type[Window], values: Tensor, source: Origin | None = None, refusal: str | None = None
    ) -> Window:
        window = lending.lender(cls, (0,), values.dtype, values.device)
        with torch.inference_mode(False), torch._C._DisableTorchDispatch():
            _lay_over(window, values)
        window.source, window.refusal = source, refusal
        window._show(values)
        return window

    def _show(self, values: Tensor) -> None:
        self._memory, self._whole, self._path = values, (values.device, values.dtype), _itself

    def values_now(self) -> Tensor:
        if self.source is not None and (private := self.source.private) is not None:
            # Kept, so that an address stays valid. The view of a normal tensor must be a normal one.
            self._memory = self._path(private.to(*self._whole, copy=private.is_inference()))
        return self._memory

    def rebind(self, source: Origin, value: Tensor) -> None:
        self.take_layout(Window(value))
        self.source = source
        self._show(value)

    def whole(self) -> tuple[torch.device, torch.dtype]:
        return self._whole

    def part_of(self, whole: Tensor) -> Tensor:
        return self._path(whole)

    def lend_to(self, target: Tensor) -> None:
        super().lend_to(target)
        self._whole = self.device, self._whole[1]
        self._memory = self._memory.to(self.device)

    def data_ptr(self) -> int:
        return self._touchable().data_ptr()

    def untyped_storage(self) -> Any:
        return self._touchable().untyped_storage()

    def storage_offset(self) -> Any:
        return self._touchable().storage_offset()

    def _touchable(self) -> Tensor:
        """Whoever has an address reads from it at any later time, when the file may have changed."""
        if isinstance(self.values_now(), FileView):
            with torch.inference_mode(False):
                self._memory = self._memory.read()  # type: ignore[attr-defined]
            if self.on_copy is not None:
                self.on_copy()
        return self._memory

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.clone().__dlpack__(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.values_now())

    def __format__(self, specification: str) -> str:
        return format(self.values_now(), specification)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values_now().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def guarded_targets(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Guarded]:
    return [leaf for leaf in written_by(func, args, kwargs) if isinstance(leaf, Guarded)]


def _lay_over(tensor: Tensor, values: Tensor) -> Tensor:
    return tensor.set_(values.untyped_storage(), values.storage_offset(), values.shape, values.stride())


def _set(target: Tensor, value: Tensor) -> Tensor:
    if isinstance(target, Guarded):
        target.assign(value)
        return target
    assert isinstance(value, Guarded)
    return _lay_over(target, value.shared_values().to(target.device))


def _itself(whole: Tensor) -> Tensor:
    return whole


def _write(func: Any, targets: list[Guarded], args: Any, kwargs: dict[str, Any]) -> Any:
    if torch.Tag.inplace_view in func.tags:
        raise RuntimeError(
            f"{func} cannot change the shape or the storage of a paged weight in place. "
            "Assign the new tensor to `weight.data`."
        )
    sources = [target.writable_source() for target in targets]
    # It serves normal and inference tensors alike.
    with torch.inference_mode():
        # The operation runs on the device and in the type that its caller sees.
        wholes: dict[Origin, Tensor] = {}
        parts: dict[int, Tensor] = {}
        for source, target in zip(sources, targets, strict=True):
            if source not in wholes:
                wholes[source] = source.own().to(*target.whole())
            parts[id(target)] = target.part_of(wholes[source]).detach()
        args, kwargs = tree_map_only(
            Guarded, lambda own: parts[id(own)] if id(own) in parts else own.values_now(), (args, kwargs)
        )
        result = func(*args, **kwargs)
        if any(parts[id(target)].shape != target.shape for target in targets):
            raise RuntimeError(f"{func} cannot resize a paged weight. Assign the result to `weight.data`.")
        for source, whole in wholes.items():
            if whole is not source.private:
                source.own().copy_(whole)
    originals = {id(parts[id(target)]): target for target in targets}
    return tree_map_only(Tensor, lambda part: originals.get(id(part), part), result)


def _is_a_normal_copy(result: Any, values: Tensor) -> bool:
    is_plain = torch.is_inference_mode_enabled() and type(result) is Tensor
    return (
        is_plain
        and result.layout == torch.strided
        and result.untyped_storage() is not values.untyped_storage()
    )


def _read(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    # Torch goes on to tie a view to its base, which is a normal tensor, so the view must be one too.
    with torch.inference_mode(False) if func.is_view else contextlib.nullcontext():
        args, kwargs = tree_map_only(Guarded, lambda own: own.values_now(), (args, kwargs))
        result = func(*args, **kwargs)
    if func.is_view and _is_a_normal_copy(result, args[0]):
        # It was no view after all, and as the `.data` of an inference tensor it must be one too.
        return _lay_over(result.new_empty(0), result)
    if not isinstance(first, Guarded) or (first.source is None and first.refusal is None):
        return result
    memory, rest = args[0].untyped_storage(), args[1:]
    source, refusal, whole = first.source, first.refusal, first.whole()
    before = first._path if isinstance(first, Window) else _itself

    def guard(value: Any, pick: Callable[[Any], Tensor]) -> Any:
        # The schema does not tell: `reshape` and `to` return a view at some times and a copy at others.
        if (
            type(value) not in (Tensor, FileView)
            or value.layout != torch.strided
            or value.untyped_storage() is not memory
        ):
            return value
        window = Window(value, source, refusal)
        window._whole, window._path = whole, lambda root: pick(func(before(root), *rest, **kwargs))
        return window

    if isinstance(result, list):
        return [guard(value, operator.itemgetter(index)) for index, value in enumerate(result)]
    return guard(result, _itself)
