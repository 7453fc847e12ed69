"""What a block did: its calls, and the tensors between them as the meta device sees them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import operations
from .frames import results as frames
from .layouts import Layout, box_of, fills

LINEAR, CONVOLUTION, ATTENTION = "paged linear", "paged convolution", "attention"
_META = torch.device("meta")
# No shape depends on a float, so any does for the meta device. Some operations take only small positive ones.
_ANY_FLOAT = 0.25
# Their meta kernels are written in Python, and a decoder asks the same of them hundreds of times.
_ALWAYS_NEW = frozenset((*operations.FORMULAS, *operations.JOINS, "normalize", "mean", "stack"))
_MOST_FORMS = 10_000
_forms: dict[Any, Tensor] = {}


class Value:
    """A tensor. Its root is the one that its memory was made for, or that came from outside."""

    __slots__ = ("device", "dtype", "given", "layout", "meta", "offset", "root", "shape", "strides")

    def __init__(
        self, meta: Tensor, device: torch.device, root: Value | None, given: Given | None = None
    ) -> None:
        self.meta, self.device, self.root, self.given = meta, device, root or self, given
        self.shape, self.strides, self.offset = meta.shape, meta.stride(), int(meta.storage_offset())
        self.dtype, self.layout = meta.dtype, Layout.of(self.shape, self.strides, self.offset)


class Given(NamedTuple):
    """Something that each call brings anew, by its place among those: a tensor, a float or a layer."""

    place: int
    kind: str
    #: What a plan may depend on.
    traits: Any = None


class Group(NamedTuple):
    """A tuple, a list or a slice among the arguments."""

    make: Callable[[Any], Any]
    items: tuple[Any, ...]


class Literal(NamedTuple):
    """A bool or a float, which would otherwise be taken for the int that it equals."""

    kind: type
    value: Any


def make_slice(items: Any) -> slice:
    return slice(*items)


def filled(argument: Any, fill: Callable[[Any], Any]) -> Any:
    """An argument as Python would write it, with `fill` applied to each leaf."""
    if type(argument) is Group:
        return argument.make([filled(item, fill) for item in argument.items])
    return argument.value if type(argument) is Literal else fill(argument)


def leaves(argument: Any) -> Iterator[Any]:
    if type(argument) is Group:
        for item in argument.items:
            yield from leaves(item)
    else:
        yield argument


class Entry:
    """One call. Raises for one that cannot be put off, or that torch would refuse."""

    def __init__(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device
    ) -> None:
        self.function, self.args, self.kwargs, self._device = function, args, kwargs, device
        name = function if isinstance(function, str) else operations.name_of(function)
        if name is None or kwargs.get("out") is not None:
            raise NotImplementedError
        # Only a dropout that drops nothing is put off.
        is_in_place = kwargs.pop("inplace", _FALSE) != _FALSE and name != "dropout"
        if is_in_place and name not in operations.FORMULAS:
            raise NotImplementedError
        self.name: str = name + "_" * is_in_place
        self._inputs = [
            each for own in (*args, *kwargs.values()) for each in leaves(own) if type(each) is Value
        ]
        result = self._on_meta()
        result = args[0].meta if is_in_place else result
        #: The views that it writes to.
        self.targets = self._targets()
        self.returns_first = type(args[0]) is Value and result is args[0].meta
        #: What holds its results, if it has several.
        self.container = type(result) if type(result) in (tuple, list) else None
        is_new = result is not None and not self.returns_first
        self.results = [self._value_of(each) for each in (result if self.container else [result]) if is_new]
        #: Whether it does more than make views.
        self.works = bool(self.targets) or any(each.root is each for each in self.results)

    def arguments(self, fill: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        return [filled(each, fill) for each in self.args], {
            name: filled(each, fill) for name, each in self.kwargs.items()
        }

    def _as_meta(self, leaf: Any) -> Any:
        if type(leaf) is Value:
            return leaf.meta
        if type(leaf) is Given:
            return _ANY_FLOAT if leaf.kind == "number" else leaf.traits
        if type(leaf) is torch.device:
            if leaf.type != self._device.type or leaf.index not in (None, self._device.index):
                raise NotImplementedError
            return _META
        return leaf

    def _on_meta(self) -> Any:
        args, kwargs = self.arguments(self._as_meta)
        if self.name == LINEAR:
            x, (rows, columns) = args
            if x.shape[-1] != columns or not x.numel() or x.dtype not in operations.FLOATS:
                raise NotImplementedError
            return x.new_empty((*x.shape[:-1], rows))
        if self.name == CONVOLUTION:
            return frames.convolved(*args[:2])
        if self.name == "interpolate":
            return frames.repeated(*args, **kwargs)
        if self.name == "group_norm":  # Torch's would undo the order that a convolution has given it.
            return frames.normed_in_groups(*args, **kwargs)
        if self.name == "pad":
            return frames.padded(args[0], self.function(*args, **kwargs))
        if self.name == ATTENTION:
            q = args[0]
            return q.new_empty((*q.shape[:2], q.shape[2] * q.shape[3]))
        if self.name in ("to", "type") and any(
            isinstance(each, str | int) for each in (*args, kwargs.get("device"))
        ):
            raise NotImplementedError  # A device by its name or number would be a real one.
        if self.name == "dropout" and kwargs.get("training", True):
            raise NotImplementedError
        if self.name == "zeros" and (kwargs.get("device") != _META or len(args[0]) != 5):
            raise NotImplementedError  # Only a clip's padding would pile up while work waits.
        if self.name == "__setitem__":
            return None
        if self.name.endswith(
            "adaln"
        ):  # Its meta kernel takes the result to be like x, whatever it is given.
            x, scale, shift = args[:3]
            if len({x.dtype, scale.dtype, shift.dtype}) > 1 or (x * scale + shift).shape != x.shape:
                raise NotImplementedError
        if self.name in _ALWAYS_NEW:
            forms = [_form_of(each) for each in self.args], [(k, _form_of(v)) for k, v in self.kwargs.items()]
            key = self.function, *map(tuple, forms)
            if key not in _forms:
                if len(_forms) > _MOST_FORMS:
                    _forms.clear()
                _forms[key] = frames.as_its_residual(self.name, self.function(*args, **kwargs), args)
            return torch.empty_strided(
                _forms[key].shape, _forms[key].stride(), dtype=_forms[key].dtype, device=_META
            )
        return self.function(*args, **kwargs)

    def _targets(self) -> list[Value]:
        if self.name == "__setitem__":
            (whole, index, source), _ = self.arguments(self._as_meta)
            targets = [self._value_of(whole[index])]
            if targets[0].root is targets[0] or type(self.args[2]) is not Value:
                raise NotImplementedError
            targets[0].meta.copy_(source)
        elif not operations.is_in_place(self.name):
            return []
        elif self.name == "copy_" and not (len(self.args) > 1 and type(self.args[1]) is Value):
            raise NotImplementedError
        elif turns := operations.TURNS.get(self.name[:-1]):
            targets = [turn.x for turn in turns(*self.args, **self.kwargs)]
        else:
            targets = [self.args[0]]
        for target in (each for each in targets if each.meta.numel()):
            buffer = target.root.layout
            box = None if buffer.overlaps_itself else box_of(target.layout, buffer)
            if box is None or not fills(target.layout, box):
                raise NotImplementedError
        return targets

    def _value_of(self, meta: Any) -> Value:
        if type(meta) is not Tensor or not meta.is_meta or meta.dtype not in operations.DTYPES:
            raise NotImplementedError
        memory = torch._C._storage_id(meta)  # type: ignore[attr-defined]
        source = next((each for each in self._inputs if torch._C._storage_id(each.meta) == memory), None)  # type: ignore[attr-defined]
        if source is None and not (
            meta.storage_offset() == 0 and Layout.of(meta.shape, meta.stride()).is_dense
        ):
            if meta.numel():
                raise NotImplementedError
        elif source is not None and source.dtype is not meta.dtype:
            raise NotImplementedError
        return Value(meta, self._device, source and source.root)


def _form_of(argument: Any) -> Any:
    """All that a meta kernel can see of it."""
    if type(argument) is Group:
        return argument.make, tuple(map(_form_of, argument.items))
    if type(argument) is Value:
        return argument.shape, argument.strides, argument.dtype
    return (argument.kind, argument.traits) if type(argument) is Given else argument


_FALSE = Literal(bool, False)
