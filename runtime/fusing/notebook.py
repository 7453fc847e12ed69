"""Turns the calls that a recorder has caught into a trace, and gives placeholders for their results.

A step makes thousands of these calls, and nearly all have been seen before. Those take one look-up.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from . import placeholder
from .frames.geometry import Geometry
from .operations import DTYPES, SCALINGS
from .placeholder import Keeper, Placeholder
from .trace import Entry, Given, Group, Literal, Value, make_slice

_PLAIN = frozenset(
    (int, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format, Geometry, Given)
)
# A formula's meaning may rest on these. Any other float is given with each call, so that one which follows
# the timestep or the block's number needs no plan of its own.
_CONSTANTS = {value: Literal(float, value) for value in (0.0, 1.0, 2.0, 3.0, 0.5, -0.5)}
_BOOLS = Literal(bool, False), Literal(bool, True)
_GROUPS: dict[type, Callable[[Any], Any]] = {tuple: tuple, list: list, torch.Size: tuple}
_C: Any = torch._C
# A named tuple's own constructor is written in Python.
_new = tuple.__new__


class Unknown(Exception):
    """This call cannot be put off."""


def _is_float(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype.is_floating_point


class Notebook:
    """One trace is open at a time. Its entries, values and placeholders serve later ones too."""

    def __init__(self, device: torch.device, keeper: Keeper) -> None:
        self._device, self._keeper = device, keeper
        #: None for a call that cannot be put off.
        self.entries: dict[Hashable, Entry | None] = {}
        self._values: dict[Hashable, Value] = {}
        #: One that no block has kept is given out again, since making it costs most of a call.
        self._placeholders: dict[Value, Placeholder] = {}
        self._begin()

    def _begin(self) -> None:
        self.trace: list[Entry] = []
        self.given: list[Any] = []
        #: For the parameters and layers among those, by `id`.
        self._known: dict[int, Any] = {}
        self._numbers: dict[float, Given] = {}
        #: The memory of those that are written, by their `id`.
        self._hidden: dict[int, Tensor] = {}
        #: For each storage from outside, how many tensors have been seen in it, or -1 once one is written.
        self._storages: dict[int, int] = {}
        self._made: list[Placeholder] = []

    def note(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        """What the call would return, with placeholders for its new tensors. Raises `Unknown`."""
        trace = self.trace
        # As a float, an integer that follows the step or the block needs no kernel of its own.
        if function in SCALINGS and args and type(args[-1]) is int and args[-1] > 3 and _is_float(args[0]):
            args = *args[:-1], float(args[-1])
        names = tuple(kwargs) if kwargs else ()
        key = function, len(trace), names, self._keys((*kwargs.values(), *args) if kwargs else args)
        try:
            entry = self.entries[key]
        except KeyError:
            entry = self.entries[key] = self._entry_for(function, names, key[3])
        if entry is None:
            raise Unknown
        for target in entry.targets:
            if target.root.given:
                self._claim(self.given[target.root.given.place])
        if entry.results or entry.targets:
            trace.append(entry)
        if not entry.results:
            return args[0] if entry.returns_first else entry.container and entry.container()
        made = self._made
        for value in entry.results:
            if (result := self._placeholders.get(value)) is None:
                result = self._placeholders[value] = placeholder.make(value, self._keeper)
            made.append(result)
        return entry.container(made[-len(entry.results) :]) if entry.container else result

    def stand_in(self, own: object, kind: str, traits: Any) -> Given:
        """The argument for a layer, or for whatever serves attention."""
        known: Given | None = self._known.get(id(own))
        if known is None:
            known = self._known[id(own)] = _new(Given, (len(self.given), kind, traits))
            self.given.append(own)
        return known

    def close(self) -> tuple[tuple[Entry, ...], list[Any], list[Placeholder]]:
        """The trace, what it was given, which is plain again, and its placeholders that are still held."""
        trace, given, hidden = tuple(self.trace), self.given, self._hidden
        held = placeholder.in_use(self._made)
        for each in held:
            del self._placeholders[each.paged_quant_value]
        self._begin()
        for each in given:
            if type(each) is Placeholder:
                placeholder.release(each, hidden.get(id(each)))
        return trace, given, held

    def _entry_for(self, function: Any, names: tuple[str, ...], keys: tuple[Any, ...]) -> Entry | None:
        """The first keys are those of the keywords."""
        try:
            return Entry(function, keys[len(names) :], dict(zip(names, keys, strict=False)), self._device)
        except Exception:  # If the call is wrong, it now raises torch's own error for real tensors.
            return None

    def _keys(self, arguments: Iterable[Any]) -> tuple[Any, ...]:
        keys: list[Any] = []
        for each in arguments:
            kind = type(each)
            if kind is Placeholder and each.paged_quant_keeper is self._keeper:
                keys.append(each.paged_quant_value)
            elif kind in _PLAIN:
                keys.append(each)
            elif kind is Tensor or kind is nn.Parameter:
                keys.append(self._known.get(id(each)) or self._admit(each))
            elif kind in _GROUPS:
                keys.append(_new(Group, (_GROUPS[kind], self._keys(each))))
            elif kind is slice:
                bounds = each.start, each.stop, each.step
                is_plain = _PLAIN.issuperset(map(type, bounds))
                keys.append(_new(Group, (make_slice, bounds if is_plain else self._keys(bounds))))
            elif kind is bool:
                keys.append(_BOOLS[each])
            elif not isinstance(each, float):
                raise Unknown
            elif each in _CONSTANTS:
                keys.append(_CONSTANTS[each])
            else:
                if each not in self._numbers:
                    self._numbers[each] = Given(len(self.given), "number")
                    self.given.append(each)
                keys.append(self._numbers[each])
        return tuple(keys)

    def _admit(self, tensor: Tensor) -> Value:
        """A tensor from outside the trace."""
        if tensor.device != self._device or tensor.dtype not in DTYPES or tensor.layout is not torch.strided:
            raise Unknown
        try:
            storage, traits = _C._storage_id(tensor), (tensor.shape, tensor.stride(), tensor.dtype)
            key = len(self.given), traits, tensor.data_ptr() % 16 == 0
        except RuntimeError:
            raise Unknown from None
        seen = self._storages.get(storage, 0)
        if seen < 0:
            raise Unknown
        self._storages[storage] = seen + 1
        if (value := self._values.get(key)) is None:
            meta = torch.empty_strided(*traits[:2], dtype=tensor.dtype, device="meta")
            value = self._values[key] = Value(meta, self._device, None, Given(key[0], "tensor", key[2]))
        self.given.append(tensor)
        if type(tensor) is Tensor:
            placeholder.watch(tensor, value, self._keeper)
        else:
            self._known[id(tensor)] = value
        return value

    def _claim(self, tensor: Tensor) -> None:
        """Before a write to a tensor from outside. The trace would not know that another shares it."""
        if id(tensor) in self._hidden:
            return
        storage = _C._storage_id(tensor)
        if self._storages[storage] > 1 or type(tensor) is not Placeholder:
            raise Unknown
        self._storages[storage], self._hidden[id(tensor)] = -1, placeholder.hide(tensor)
