"""Catches a block's operations as its own Python makes them, and runs them when their values are needed."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...quant.collector import collector_paused
from ...quant.errors import first_line
from ...quant.kernels.errors import Unsupported
from ...quant.kernels.launcher import current_stream
from ..out_of_memory import is_out_of_memory
from . import placeholder
from .attention import Attend
from .frames.geometry import Geometry
from .notebook import Notebook, Unknown
from .operands import Context
from .operations import EQUALITIES, FACTORIES, LIKES, QUERIES, ROUTING
from .placeholder import Placeholder
from .planner import Plan, plan
from .trace import ATTENTION, CONVOLUTION, LINEAR, Entry

# A pack whose integers differ in every step would otherwise fill the memory with traces.
_MOST_ENTRIES = 20_000
_READS_MEMORY = "an extension of another pack reads its tensors without telling torch"
_USUAL_ERRORS = RuntimeError, TypeError, ValueError, IndexError, KeyError, AttributeError, AssertionError
_C: Any = torch._C


class _Thread(threading.local):
    recorder: Recorder | None = None


#: Its `recorder` is the one that is noting this thread's operations.
thread = _Thread()


class Unrecordable(Exception):
    """The block has failed in a way that may be the recording's fault. The message says how."""


def _may_be_ours(error: Exception) -> bool:
    """If it is the block's own, it comes again without a recorder. One of a pack's classes is meant."""
    return type(error) in _USUAL_ERRORS or isinstance(error, Unsupported)


class Recorder(TorchFunctionMode):
    """For the blocks of one model. Its traces and their plans outlast the calls."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.context, self._device = context, context.device
        self._served: Mapping[Any, Callable[..., Any]] = {}
        index = context.device.index if context.device.type == "cuda" else None
        self._current_stream: Callable[[], int] = (
            int if index is None else functools.partial(current_stream, index)
        )
        self._obstacle: str | None = None
        #: What work that ran early has raised.
        self._failures: list[BaseException] = []
        #: Called with its cause whenever work has to run before the block's end.
        self.on_break: Callable[[object], None] = lambda _: None
        #: Whether anything of this call has run, which a second try would run again.
        self.has_run = False
        self._lock = threading.RLock()
        self._start_afresh()
        self._stream: Any = None
        self._is_inference = self._has_routed = False

    def _start_afresh(self) -> None:
        # A cycle through the placeholders would keep the model's file open until the collector runs.
        self._notebook = Notebook(self._device, weakref.proxy(self))
        self._plans: dict[Hashable, Plan] = {}

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """All that it returns or keeps is plain by then. After `Unrecordable`, call it without this."""
        if len(self._notebook.entries) > _MOST_ENTRIES and not self._notebook.given:
            self._start_afresh()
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
            self._served = {}
            # A graph of this step holds what it reads.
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
        if not (self._has_routed or self._is_elsewhere()):
            try:
                with self._lock:
                    return self._notebook.note(func, args, kwargs)
            except Unknown:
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
            if any(entry.works for entry in self._notebook.trace):
                self.on_break(cause)
            try:
                self._end()
            except BaseException as error:
                self._failures.append(error)
                raise

    def paused(self, cause: object) -> contextlib.AbstractContextManager[None]:
        """What is waiting runs now, and nothing inside the result is recorded."""
        self.interrupt(cause)
        self.has_run = True
        return _Unrecorded()

    def _record_own(self, name: str, args: tuple[Any, ...], own: object, kind: str, traits: Any) -> Any:
        if self._has_routed or self._is_elsewhere():
            return None
        try:
            with self._lock, _C.DisableTorchFunction():
                notebook = self._notebook
                return notebook.note(name, (*args, notebook.stand_in(own, kind, traits)), None)
        except Unknown:
            return None

    def _is_elsewhere(self) -> bool:
        """Whether the block has changed something that a kernel which runs later would not see."""
        return (
            torch.is_grad_enabled() or _C._is_any_autocast_enabled() or self._current_stream() != self._stream
        )

    def _end(self, is_wanted: bool = True) -> None:
        with self._lock:
            if not self._notebook.given:
                return
            trace, given, held = self._notebook.close()
            try:
                if trace and is_wanted:
                    self._run(trace, given, held)
            finally:
                for each in held:
                    if type(each) is Placeholder:
                        each.paged_quant_keeper = None

    def _run(self, trace: tuple[Entry, ...], given: list[Any], held: list[Placeholder]) -> None:
        key = trace, tuple([each.paged_quant_value for each in held])
        with _Unrecorded(), self._as_at_the_start():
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


class _Unrecorded:
    """Takes the thread's recorder and torch function modes away. A generator would take twice as long."""

    def __enter__(self) -> None:
        self._modes = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
        self._outer, thread.recorder = thread.recorder, None

    def __exit__(self, *_: object) -> None:
        thread.recorder = self._outer
        for mode in reversed(self._modes):
            _C._push_on_torch_function_stack(mode)
