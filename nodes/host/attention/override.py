"""Serves the calls of attention in one try at a step, through the host's `optimized_attention_override`."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import comfy.ldm.modules.attention as host
import torch
from torch import Tensor, nn

from ....quant.errors import first_line
from ....quant.ops import Unsupported
from ....runtime.attention_check import Operands
from ....runtime.fusing.attention import Projected
from ....runtime.graph_ops import is_tracing
from ....runtime.modules import outside_graphs
from ....runtime.out_of_memory import is_out_of_memory
from . import deferred, in_graphs, kernels, report
from .calls import Call, CallForm, is_exact, is_the_hosts_default, name_of
from .checks import Checks, Pieces
from .report import Note
from .tokens import Kinds
from .verdicts import Site, Slot, Verdict

HOOK = "optimized_attention_override"

_MODULE_CALL = nn.Module._call_impl.__code__


@dataclass(frozen=True)
class Rules:
    """What the loader's inputs and the file come to, for one step."""

    device: torch.device
    kernels: str
    #: Why the named layer may not run in int8, if it may not.
    bar: Callable[[str], str | None]
    #: int8 was asked for. Its error is still measured, but only a result that is not finite fails.
    forced: bool = False
    #: The loader's input outranks the function that the host or another pack has chosen.
    explicit: bool = False


class Override:
    def __init__(self, rules: Rules, names: Mapping[nn.Module, str], kinds: Kinds, checks: Checks) -> None:
        self._rules, self._names, self._kinds = rules, names, kinds
        self._checks, self.attempt = checks, checks.attempt
        #: A pack may keep the options, and call attention with them after the step.
        self.is_open = True
        self.notes: report.Notes = {}

    def close(self) -> None:
        self.is_open = False
        self._checks.close()

    def __deepcopy__(self, _memo: Any) -> Override:
        return self

    def __call__(self, function: Callable[..., Tensor], /, *args: Any, **keywords: Any) -> Tensor:
        return (in_graphs.trace if is_tracing() else self._attend)(function, *args, **keywords)

    @outside_graphs
    def _attend(self, function: Callable[..., Tensor], /, *args: Any, **keywords: Any) -> Tensor:
        if not self.is_open:
            return function(*args, **keywords)
        name = self.calling_layer()
        if self._rules.explicit and not is_exact(function):
            function = host.attention_pytorch
        try:
            if not self._rules.explicit and not is_the_hosts_default(function):
                raise Unsupported("another pack has replaced the model's attention")
            call = Call(function, args, keywords)
        except Unsupported as refusal:
            report.add(self.notes, (name, str(refusal)), Note(_hosts(function), str(refusal)))
        else:
            if (result := deferred.record(call, self, name)) is not None:
                return result
            with deferred.at_once(function):
                return self.serve(name, call)
        with deferred.at_once(function):
            return function(*args, **keywords)

    def container_function(self, *args: Any, **keywords: Any) -> Tensor:
        """The host does not say here which of its functions was called."""
        return self(host.optimized_attention, *args, **keywords)

    def attend_directly(
        self, name: str, form: CallForm, options: Mapping[str, Any], operands: Operands, parts: Projected
    ) -> Tensor | None:
        """A fused block's attention in our int8, if all its items have passed and are watched.

        The operands' q and k still need the norm and the rope of `parts`. None changes nothing.
        """
        try:
            plan = self._int8(name, form).plan
        except Unsupported:
            return None
        site, items = self._site(name, form, options), len(operands.q)
        slots = self.attempt.slots(site, items)
        if plan is None or kernels.goes_by_heads(operands) or not self._checks.are_watched(slots):
            return None
        result = plan(parts.queries, parts.keys, operands.v, operands.scale, kernels.key_bias(operands.mask))
        self.attempt.advance(site, items)
        self._checks.judge(slots, operands, result)
        return result

    def attend_in_pieces(
        self, name: str, form: CallForm, options: Mapping[str, Any], pieces: Pieces
    ) -> Tensor | None:
        """The result of `pieces` in our int8, if it passes."""
        try:
            kernel = self._int8(name, form)
        except Unsupported:
            return None
        site = self._site(name, form, options)
        (slot,) = self.attempt.slots(site, 1)
        if kernel.plan is None or _has_failed(self.attempt.verdict(slot)):
            return None
        verdict, result = self._checks.judge_pieces(slot, kernel.plan, pieces)
        if verdict.problem:
            return None
        report.add(self.notes, (name, form), Note(kernel.name, None, verdict.error))
        self.attempt.advance(site, 1)
        return result

    def exact_in_pieces(
        self, name: str, form: CallForm, options: Mapping[str, Any]
    ) -> Callable[[Call], Tensor] | None:
        """What serves one item's queries in any pieces, if its call is settled on an exact kernel."""
        try:
            self._int8(name, form)
        except Unsupported as refusal:
            return functools.partial(self._serve_exactly, name, str(refusal), Verdict(str(refusal)))
        site = self._site(name, form, options)
        verdict = self.attempt.verdict(*self.attempt.slots(site, 1))
        if not verdict or not verdict.problem:
            return None
        self.attempt.advance(site, 1)
        return functools.partial(self._serve_exactly, name, form, verdict)

    def _site(self, name: str, form: CallForm, options: Mapping[str, Any]) -> Site:
        return Site(name, form, self._kinds.borders(form.queries, options))

    def calling_layer(self) -> str:
        """The innermost of the model's modules that is being called. Hooks would pass for another pack's."""
        # Its own frame would be a cycle, which keeps every caller's tensors until the collector runs.
        frame: FrameType | None = sys._getframe(1)
        while frame:
            if frame.f_code is _MODULE_CALL and (name := self._names.get(frame.f_locals["self"])):
                return name
            frame = frame.f_back
        # A graph of the whole model calls no module. Attention follows the layers that make its q, k and v.
        layer = in_graphs.layer_before.get()
        return "" if layer is None else self._names.get(layer, "").rpartition(".")[0]

    def _int8(self, name: str, form: CallForm) -> kernels.Int8:
        if reason := self._rules.bar(name):
            raise Unsupported(reason)
        if not self._rules.forced and kernels.cudnn_is_faster(form, self._rules.device):
            raise Unsupported("cuDNN is faster at this size")
        return kernels.choose_int8(form, self._rules.device, self._rules.kernels)

    def serve(self, name: str, call: Call) -> Tensor:
        try:
            if call.device != self._rules.device:
                raise Unsupported("it runs on another device than the model")
            kernel = self._int8(name, call.form)
        except Unsupported as refusal:
            return self._serve_exactly(name, str(refusal), Verdict(str(refusal)), call)
        return self._by_verdicts(name, call, kernel)

    def _serve_exactly(self, name: str, kind: Hashable, verdict: Verdict, call: Call) -> Tensor:
        result, used = _exact(call)
        report.add(self.notes, (name, kind), Note(used, verdict.problem, verdict.error))
        return result

    def _by_verdicts(self, name: str, call: Call, kernel: kernels.Int8) -> Tensor:
        site = self._site(name, call.form, call.options)
        slots = self.attempt.slots(site, call.items)
        self.attempt.advance(site, call.items)
        known = [self.attempt.verdict(slot) for slot in slots]
        verdicts, parts = self._in_int8(call, kernel, slots, known)
        failing = [items for fails, items in _runs(verdicts) if fails]
        if not parts:
            result, used = _exact(call)
        else:
            used = kernel.name
            for items in failing:
                parts[items.start], used = _exact(call, items)
            call.release()
            result = call.shaped(
                torch.cat([parts[start] for start in sorted(parts)]) if failing else parts[0]
            )
        for problem, error, _ in verdicts:
            report.add(self.notes, (name, call.form), Note(used if problem else kernel.name, problem, error))
        return result

    def _in_int8(
        self, call: Call, kernel: kernels.Int8, slots: list[Slot], known: list[Verdict | None]
    ) -> tuple[list[Verdict], dict[int, Tensor]]:
        """Every item's verdict, and the result of each run of items that pass, by its first."""
        verdicts, parts = [], dict[int, Tensor]()
        for has_failed, items in _runs(known):
            if has_failed:
                verdicts += [verdict for verdict in known[items] if verdict]
                continue
            operands = call.unrepeated(call.operands().of_items(items))
            judged, result = self._judge(kernel, operands, slots[items], known[items])
            verdicts += judged
            if result is not None:
                parts |= {items.start + run.start: result[run] for fails, run in _runs(judged) if not fails}
        return verdicts, parts

    def _judge(
        self, kernel: kernels.Int8, operands: Operands, slots: list[Slot], known: list[Verdict | None]
    ) -> tuple[list[Verdict], Tensor | None]:
        try:
            result = kernel.run(operands)
        except (Unsupported, RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error) or all(known):
                raise
            problem = f"{kernel.name} could not run it ({first_line(error)})"
            return [self.attempt.record(slot, Verdict(problem)) for slot in slots], None
        return self._checks.judge(slots, operands, result), result


def _has_failed(verdict: Verdict | None) -> bool:
    return bool(verdict and verdict.problem)


def _runs(verdicts: Sequence[Verdict | None]) -> list[tuple[bool, slice]]:
    """Of items that have failed, and of the others."""
    flags = list(map(_has_failed, verdicts))
    groups = [(flag, list(run)) for flag, run in itertools.groupby(range(len(flags)), flags.__getitem__)]
    return [(flag, slice(run[0], run[-1] + 1)) for flag, run in groups]


def _exact(call: Call, items: slice | None = None) -> tuple[Tensor, str]:
    """The result and the kernel's name. That of a whole call is in the shape that the model asked for."""
    if kernels.cudnn_gains(call.form, call.device):
        result = kernels.cudnn(call.operands().of_items(items or slice(None)))
        if result is not None:
            if not items:
                call.release()
            return result if items else call.shaped(result), "cuDNN"
    return call.items_on_host(items) if items else call.on_host(), _hosts(call.function)


def _hosts(function: Callable[..., Any]) -> str:
    return f"ComfyUI's {name_of(function)}"
