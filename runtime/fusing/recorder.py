"""Notes a block's operations as its own Python makes them, and runs them when their values are needed."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...quant.collector import collector_paused
from ...quant.errors import first_line
from ...quant.kernels.errors import Unsupported
from ..out_of_memory import is_out_of_memory
from . import placeholder
from .attention import Attend
from .frames.geometry import Geometry
from .operands import Context
from .operations import DTYPES, EQUALITIES, FACTORIES, LIKES, QUERIES, ROUTING, SCALINGS
from .placeholder import Placeholder
from .planner import Plan, plan
from .trace import ATTENTION, CONVOLUTION, LINEAR, Entry, Given, Group, Literal, Value, make_slice

# A pack whose integers differ in every step would otherwise fill the memory with traces.
_MOST_ENTRIES = 20_000
_PLAIN = frozenset(
    (int, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format, Geometry)
)
# A formula's meaning may rest on these. Any other float is given with each call, so that one which follows
# the timestep or the block's number needs no plan of its own.
_CONSTANTS = {value: Literal(float, value) for value in (0.0, 1.0, 2.0, 3.0, 0.5, -0.5)}
_BOOLS = Literal(bool, False), Literal(bool, True)
_GROUPS: dict[type, Callable[[Any], Any]] = {tuple: tuple, list: list, torch.Size: tuple}
_READS_MEMORY = "an extension of another pack reads its tensors without telling torch"
_USUAL_ERRORS = RuntimeError, TypeError, ValueError, IndexError, KeyError, AttributeError, AssertionError
_C: Any = torch._C
# A named tuple's own constructor is written in Python.
_new = tuple.__new__


class _Thread(threading.local):
    recorder: Recorder | None = None


#: Its `recorder` is the one that is noting this thread's operations.
thread = _Thread()


class _Unknown(Exception):
    """This call cannot be put off."""


class Unrecordable(Exception):
    """The block has failed in a way that may be the recording's fault. The message says how."""


def _is_float(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype.is_floating_point


def _may_be_ours(error: Exception) -> bool:
    """If it is the block's own, it comes again without a recorder. One of a pack's classes is meant."""
    return type(error) in _USUAL_ERRORS or isinstance(error, Unsupported)


class Recorder(TorchFunctionMode):
    """For the blocks of one model. Its traces and their plans outlast the calls."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, self._device = context, context.device
        self._served: Mapping[Any, Callable[..., Any]] = {}
        self._index = context.device.index if context.device.type == "cuda" else None
        self._obstacle: str | None = None
        #: What work that ran early has raised.
        self._failures: list[BaseException] = []
        #: Called with its cause whenever work has to run before the block's end.
        self.on_break: Callable[[object], None] = lambda _: None
        #: Whether anything of this call has run, which a second try would run again.
        self.has_run = False
        self._lock = threading.RLock()
        self._values: dict[Hashable, Value] = {}
        self._entries: dict[Hashable, Entry | None] = {}
        self._plans: dict[Hashable, Plan] = {}
        #: Placeholders that nobody kept. The next block takes them, since making one costs most of a call.
        self._spare: dict[Entry, list[Placeholder]] = {}
        self._stream: Any = None
        self._is_inference = self._has_routed = False
        self._begin()

    def _begin(self) -> None:
        self._trace: list[Entry] = []
        self._given: list[Any] = []
        #: For the parameters and layers among those, by `id`.
        self._known: dict[int, Any] = {}
        self._numbers: dict[float, Given] = {}
        #: The memory of those that are written, by their `id`.
        self._hidden: dict[int, Tensor] = {}
        #: For each storage from outside, how many tensors have been seen in it, or -1 once one is written.
        self._storages: dict[int, int] = {}
        self._made: dict[Entry, list[Placeholder]] = {}

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """All that it returns or keeps is plain by then. After `Unrecordable`, call it without this."""
        if len(self._entries) > _MOST_ENTRIES:
            self._values, self._entries, self._plans, self._spare = {}, {}, {}, {}
        self._stream, self._is_inference = self._current_stream(), torch.is_inference_mode_enabled()
        outer, thread.recorder, self.has_run = thread.recorder, self, False
        self._obstacle, self._has_routed = None, False
        try:
            try:
                result = self._noting(function, args, kwargs)
            except Exception as error:
                # Another try must find nothing done, nor a layer checked by a plan of half a block.
                if self._obstacle or is_out_of_memory(error) or _may_be_ours(error):
                    self._end(is_wanted=False)
                raise
            finally:
                thread.recorder = outer
                self._end(is_wanted=not self._obstacle)
        except Exception as error:
            if not self._obstacle and (is_out_of_memory(error) or not _may_be_ours(error)):
                raise
            is_read = placeholder.NO_ADDRESS in str(error)
            reason = _READS_MEMORY if is_read else f"it cannot be recorded ({first_line(error)})"
            raise Unrecordable(self._obstacle or reason) from error
        if self._obstacle:  # The block has caught the error, and gone on without the values.
            raise Unrecordable(self._obstacle)
        return result

    def _noting(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            # A block may take a lack of memory for its own operation's, and go on with tensors that are lost.
            del self._failures[1:]
            if self._failures:
                raise self._failures.pop()

    @contextlib.contextmanager
    def step(self, served: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
        """Around the blocks of one call of the model.

        Each function in `served` is recorded as whatever its stand-in does, unless that returns None.
        """
        from torch._dynamo import callback_handler  # A layer's first call imports it anyway.

        self._served = served
        callback_handler.register_start_callback(self._refuse_compiler)
        try:
            yield
        finally:
            with contextlib.suppress(ValueError):  # A reset of the compiler removes it.
                callback_handler.remove_start_callback(self._refuse_compiler)
            # A graph of this step holds what it reads.
            self._served, self._spare = {}, {}
            self.context.entries.clear()

    def _refuse_compiler(self, *_: object) -> None:
        """Torch compiles anew under any mode, so this precedes each compiled function that a block calls."""
        self.refuse("a part of it is compiled by torch.compile")

    def refuse(self, reason: str) -> None:
        """Raises on the recording thread."""
        if thread.recorder is self:
            self._obstacle = reason
            raise Unrecordable(reason)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in QUERIES:
            with _C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs) if kwargs else func(*args)
        if func in self._served:
            with self:
                if (result := self._served[func](*args, **kwargs or {})) is not None:
                    return result
        try:
            return self._record(func, args, kwargs)
        except _Unknown:
            pass
        if func in EQUALITIES and isinstance(args[-1], str):  # as a cache is compared with a marker
            return func is not Tensor.__eq__
        if func in LIKES and args and type(args[0]) is Placeholder:
            like = args[0].paged_quant_value
            kwargs = (kwargs or {}) | {"device": (kwargs or {}).get("device") or like.device}
            return func(like.meta, *args[1:], **kwargs)
        is_harmless = (func in FACTORIES or func in LIKES) and "out" not in (kwargs or ())
        if not is_harmless and func is not _C._set_grad_enabled:
            self.interrupt(func)
            self.has_run, self._has_routed = True, self._has_routed or func in ROUTING
        return func(*args, **kwargs or {})

    def linear(self, layer: Any, x: Tensor) -> Tensor | None:
        """None where the layer has to run at once."""
        return self._record_own(LINEAR, (x,), layer, "layer", layer.shape)

    def convolution(self, layer: Any, x: Tensor, geometry: Geometry) -> Tensor | None:
        """The same."""
        return self._record_own(CONVOLUTION, (x, geometry), layer, "layer", layer.shape)

    def attention(
        self, attend: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None
    ) -> Tensor | None:
        """From [items, tokens, heads, head] to [items, queries, heads * head]. None as for `linear`."""
        return self._record_own(ATTENTION, (q, k, v, mask), attend, "attention", None)

    def interrupt(self, cause: object) -> None:
        with self._lock:
            if any(entry.works for entry in self._trace):
                self.on_break(cause)
            try:
                self._end()
            except BaseException as error:
                self._failures.append(error)
                raise

    @contextlib.contextmanager
    def paused(self, cause: object) -> Iterator[None]:
        """What is waiting runs, and nothing inside is recorded."""
        self.interrupt(cause)
        self.has_run = True
        with _unrecorded():
            yield

    def _record_own(self, name: str, args: tuple[Any, ...], own: object, kind: str, traits: Any) -> Any:
        modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
        try:
            with self._lock:
                if id(own) not in self._known:
                    self._known[id(own)] = Given(len(self._given), kind, traits)
                    self._given.append(own)
                return self._record(name, (*args, self._known[id(own)]), None)
        except _Unknown:
            return None
        finally:
            for mode in reversed(modes):
                _C._push_on_torch_function_stack(mode)

    def _record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None) -> Any:
        if self._has_routed or self._is_elsewhere():
            raise _Unknown
        with self._lock:
            trace = self._trace
            # As a float, an integer that follows the step or the block needs no kernel of its own.
            if (
                function in SCALINGS
                and args
                and type(args[-1]) is int
                and args[-1] > 3
                and _is_float(args[0])
            ):
                args = *args[:-1], float(args[-1])
            names, values = (tuple(kwargs), self._keys(kwargs.values())) if kwargs else ((), ())
            key = function, len(trace), self._keys(args), names, values
            try:
                entry = self._entries[key]
            except KeyError:
                named = dict(zip(names, values, strict=True))
                entry = self._entries[key] = self._entry_for(function, key[2], named)
            if entry is None:
                raise _Unknown
            for target in entry.targets:
                if target.root.given:
                    self._claim(self._given[target.root.given.place])
            if entry.results or entry.targets:
                trace.append(entry)
            if not entry.results:
                return args[0] if entry.returns_first else entry.container and entry.container()
            results = self._spare.pop(entry, None) or [placeholder.make(each, self) for each in entry.results]
            self._made[entry] = results
            return entry.container(results) if entry.container else results[0]

    def _entry_for(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry | None:
        try:
            return Entry(function, args, kwargs, self._device)
        except Exception:  # If the call is wrong, it now raises torch's own error for real tensors.
            return None

    def _keys(self, arguments: Any) -> tuple[Any, ...]:
        keys: list[Any] = []
        for each in arguments:
            kind = type(each)
            if kind is Placeholder and each.paged_quant_keeper is self:
                keys.append(each.paged_quant_value)
            elif kind in _PLAIN or kind is Given:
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
                raise _Unknown
            elif each in _CONSTANTS:
                keys.append(_CONSTANTS[each])
            else:
                if each not in self._numbers:
                    self._numbers[each] = Given(len(self._given), "number")
                    self._given.append(each)
                keys.append(self._numbers[each])
        return tuple(keys)

    def _admit(self, tensor: Tensor) -> Value:
        """A tensor from outside the trace."""
        if tensor.device != self._device or tensor.dtype not in DTYPES or tensor.layout is not torch.strided:
            raise _Unknown
        try:
            storage, traits = _C._storage_id(tensor), (tensor.shape, tensor.stride(), tensor.dtype)
            key = len(self._given), traits, tensor.data_ptr() % 16 == 0
        except RuntimeError:
            raise _Unknown from None
        seen = self._storages.get(storage, 0)
        if seen < 0:
            raise _Unknown
        self._storages[storage] = seen + 1
        if (value := self._values.get(key)) is None:
            meta = torch.empty_strided(*traits[:2], dtype=tensor.dtype, device="meta")
            value = self._values[key] = Value(meta, self._device, None, Given(key[0], "tensor", key[2]))
        self._given.append(tensor)
        if type(tensor) is Tensor:
            placeholder.watch(tensor, value, self)
        else:
            self._known[id(tensor)] = value
        return value

    def _claim(self, tensor: Tensor) -> None:
        """Before a write to a tensor from outside. The trace would not know that another shares it."""
        if id(tensor) in self._hidden:
            return
        storage = _C._storage_id(tensor)
        if self._storages[storage] > 1 or type(tensor) is not Placeholder:
            raise _Unknown
        self._storages[storage], self._hidden[id(tensor)] = -1, placeholder.hide(tensor)

    def _current_stream(self) -> int:
        return 0 if self._index is None else _C._cuda_getCurrentRawStream(self._index)

    def _is_elsewhere(self) -> bool:
        """Whether the block has changed something that a kernel which runs later would not see."""
        return (
            torch.is_grad_enabled() or _C._is_any_autocast_enabled() or self._current_stream() != self._stream
        )

    def _end(self, is_wanted: bool = True) -> None:
        with self._lock:
            if not self._given:
                return
            trace, given, hidden = tuple(self._trace), self._given, self._hidden
            held = []
            for entry, results in self._made.items():
                if own := placeholder.in_use(results):
                    held += own
                else:
                    self._spare[entry] = results
            self._begin()
            for each in given:
                if type(each) is Placeholder:
                    placeholder.release(each, hidden.get(id(each)))
            try:
                if trace and is_wanted:
                    self._run(trace, given, held)
            finally:
                for each in held:
                    if type(each) is Placeholder:
                        each.paged_quant_keeper = None

    def _run(self, trace: tuple[Entry, ...], given: list[Any], held: list[Placeholder]) -> None:
        key = trace, tuple([each.paged_quant_value for each in held])
        with _unrecorded(), self._as_at_the_start():
            if (own := self._plans.get(key)) is None:
                with collector_paused():
                    own = self._plans[key] = plan(*key)
            self.has_run = True
            for each, real in zip(held, own.run(given, self.context), strict=True):
                placeholder.release(each, real)

    def _as_at_the_start(self) -> contextlib.AbstractContextManager[Any]:
        if not self._is_elsewhere() and torch.is_inference_mode_enabled() == self._is_inference:
            return contextlib.nullcontext()
        stack, device = contextlib.ExitStack(), self._device
        for manager in (torch.inference_mode(self._is_inference), torch.no_grad(), _C._DisableAutocast()):
            stack.enter_context(manager)
        if self._current_stream() != self._stream:
            own = (
                torch.cuda.ExternalStream(self._stream, device)
                if self._stream
                else torch.cuda.default_stream(device)
            )
            # The block ordered its other stream after this work when the work was not queued yet.
            stack.callback(torch.cuda.current_stream(device).wait_stream, own)
            stack.enter_context(torch.cuda.stream(own))
        return stack


@contextlib.contextmanager
def _unrecorded() -> Iterator[None]:
    modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    outer, thread.recorder = thread.recorder, None
    try:
        yield
    finally:
        thread.recorder = outer
        for mode in reversed(modes):
            _C._push_on_torch_function_stack(mode)
