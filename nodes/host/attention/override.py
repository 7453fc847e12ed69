"""Serves the calls of attention in one try at a step, through the host's `optimized_attention_override`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import comfy.ldm.modules.attention as host
import torch
from torch import Tensor, nn

from ....quant.attention import Heads
from ....quant.errors import first_line
from ....quant.ops import Unsupported
from ....runtime.attention_check import Operands
from ....runtime.modules import outside_graphs
from ....runtime.out_of_memory import is_out_of_memory
from . import kernels, report
from .calls import Call, CallForm, form_of, full_mask, is_exact, is_the_hosts_default, name_of
from .checks import Checks, Pieces
from .report import Note
from .tokens import Kinds
from .verdicts import Site, Slot, Verdict

HOOK = "optimized_attention_override"
#: A fused block calls none of its parts, so it names the layer in this keyword.
OWNER = "paged_quant_owner"
#: And in this one, how many times it has repeated each head of k and v for the host.
REPEATS = "paged_quant_repeats"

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


def attention_of(options: Mapping[str, Any]) -> Override | None:
    """Ours, if it is what the host would call. Another node may have put its own in that place since."""
    override = options.get(HOOK)
    return override if isinstance(override, Override) and override.is_open else None


class Override:
    def __init__(self, rules: Rules, names: Mapping[nn.Module, str], kinds: Kinds, checks: Checks) -> None:
        self._rules, self._names, self._kinds = rules, names, kinds
        self._checks, self.attempt = checks, checks.attempt
        #: A pack may keep the options, and call attention with them after the step.
        self.is_open = True
        self.notes: report.Notes = {}
        # The layers whose queries come in pieces, with the kind of the whole call and why it is exact.
        self._in_pieces: dict[str, tuple[Hashable, Verdict]] = {}

    def close(self) -> None:
        self.is_open = False
        self._checks.close()

    def __deepcopy__(self, _memo: Any) -> Override:
        return self

    @outside_graphs
    def __call__(self, function: Callable[..., Tensor], /, *args: Any, **keywords: Any) -> Tensor:
        owner, repeats = keywords.pop(OWNER, None), keywords.pop(REPEATS, 1)
        if not self.is_open:
            return function(*args, **keywords)
        name = self._layer(owner)
        if self._rules.explicit and not is_exact(function):
            function = host.attention_pytorch
        try:
            if not self._rules.explicit and not is_the_hosts_default(function):
                raise Unsupported("another pack has replaced the model's attention")
            call = Call(function, args, keywords, repeats)
        except Unsupported as refusal:
            report.add(self.notes, (name, str(refusal)), Note(_hosts(function), str(refusal)))
        else:
            return self._serve(name, call)
        return function(*args, **keywords)

    def container_function(self, *args: Any, **keywords: Any) -> Tensor:
        """The host does not say here which of its functions was called."""
        return self(host.optimized_attention, *args, **keywords)

    def attend_directly(
        self,
        owner: nn.Module,
        operands: Operands,
        queries: Sequence[Heads],
        keys: Sequence[Heads],
        options: Mapping[str, Any],
        mask: Any = None,
        **keywords: Any,
    ) -> Tensor | None:
        """A fused block's self-attention in our int8, if all its items have passed and are watched.

        `queries` and `keys` are the operands' q and k in runs, with the norm and the rope that they still
        need. The keywords are those for the host. None changes nothing: the call then goes through the host.
        """
        shape = operands.q.shape
        try:
            operands = operands._replace(mask=full_mask(mask))
            form = form_of(shape, shape, operands.q.dtype, operands.mask, keywords)
            site = self._site(self._layer(owner), form, options)
            plan = self._int8(site.layer, form).plan
        except Unsupported:
            return None
        slots = self.attempt.slots(site, shape[0])
        if plan is None or kernels.goes_by_heads(operands) or not self._checks.are_watched(slots):
            return None
        result = plan(queries, keys, operands.v, bias=kernels.key_bias(operands.mask))
        self.attempt.advance(site, shape[0])
        self._checks.judge(slots, operands, result)
        return result

    def attend_in_pieces(
        self,
        owner: nn.Module,
        shape: Sequence[int],
        dtype: torch.dtype,
        options: Mapping[str, Any],
        pieces: Pieces,
    ) -> Tensor | None:
        """The result of `pieces` in our int8, if it passes. `shape` is [1, tokens, heads, head]."""
        try:
            site = self._site(self._layer(owner), form_of(shape, shape, dtype, None, {}), options)
            kernel = self._int8(site.layer, site.form)
        except Unsupported:
            return None
        (slot,) = self.attempt.slots(site, 1)
        if kernel.plan is None or _has_failed(self.attempt.verdict(slot)):
            return None
        verdict, result = self._checks.judge_pieces(slot, kernel.plan, pieces)
        if verdict.problem:
            return None
        report.add(self.notes, (site.layer, site.form), Note(kernel.name, None, verdict.error))
        self.attempt.advance(site, 1)
        return result

    def takes_pieces(
        self,
        owner: nn.Module,
        q: Sequence[int],
        k: Sequence[int],
        dtype: torch.dtype,
        options: Mapping[str, Any],
    ) -> bool:
        """Whether this call is settled on an exact kernel. The caller must then make it, in any pieces."""
        name = self._layer(owner)
        self._in_pieces.pop(name, None)
        try:
            site = self._site(name, form_of(q, k, dtype, None, {}), options)
            self._int8(name, site.form)
        except Unsupported as refusal:
            self._in_pieces[name] = str(refusal), Verdict(str(refusal))
            return True
        verdicts = map(self.attempt.verdict, self.attempt.slots(site, q[0]))
        failed = [verdict for verdict in verdicts if verdict and verdict.problem]
        if len(failed) < q[0]:
            return False
        self.attempt.advance(site, q[0])
        self._in_pieces[name] = site.form, failed[0]
        return True

    def _site(self, name: str, form: CallForm, options: Mapping[str, Any]) -> Site:
        return Site(name, form, self._kinds.borders(form.queries, options))

    def _layer(self, owner: nn.Module | None) -> str:
        """The innermost of the model's modules that is being called. Hooks would unfuse the blocks."""
        # Its own frame would be a cycle, which keeps every caller's tensors until the collector runs.
        frame: FrameType | None = sys._getframe(1)
        while frame and (owner is None or owner not in self._names):
            owner = frame.f_locals["self"] if frame.f_code is _MODULE_CALL else None
            frame = frame.f_back
        return "" if owner is None else self._names.get(owner, "")

    def _int8(self, name: str, form: CallForm) -> kernels.Int8:
        if reason := self._rules.bar(name):
            raise Unsupported(reason)
        if not self._rules.forced and kernels.cudnn_is_faster(form, self._rules.device):
            raise Unsupported("cuDNN is faster at this size")
        return kernels.choose_int8(form, self._rules.device, self._rules.kernels)

    def _serve(self, name: str, call: Call) -> Tensor:
        kind: Hashable
        if name in self._in_pieces:
            kind, verdict = self._in_pieces[name]
        else:
            try:
                if call.device != self._rules.device:
                    raise Unsupported("it runs on another device than the model")
                kernel = self._int8(name, call.form)
            except Unsupported as refusal:
                kind, verdict = str(refusal), Verdict(str(refusal))
            else:
                return self._by_verdicts(name, call, kernel)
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
