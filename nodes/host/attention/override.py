"""Serves the calls of attention in one try at a step, through the host's `optimized_attention_override`."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import comfy.ldm.modules.attention as host
import torch
from torch import Tensor

from ....quant.attention import AttentionPlan, AttentionRequest, CallForm, Operands
from ....quant.attention.routes import goes_by_heads, key_bias
from ....quant.errors import first_line
from ....quant.kernels.card import describe
from ....quant.ops import Unsupported
from ....runtime.fusing.attention import Projected
from ....runtime.graph_ops import is_tracing
from ....runtime.modules import outside_graphs
from ....runtime.out_of_memory import is_out_of_memory
from . import deferred, in_graphs, kernels, report
from .callers import latest
from .calls import Call, is_the_hosts, name_of, out_of_containers
from .checks import Checks, Pieces, counting
from .foreign import Foreign
from .report import Note
from .sparse import Chooser
from .tokens import Kinds
from .verdicts import Site, Slot, Verdict
from .wishes import BY_A_NODE, Backend, Caller, Function, HandBack, Rules

HOOK = "optimized_attention_override"


class Override:
    def __init__(self, rules: Rules, node: Function | None, kinds: Kinds, checks: Checks) -> None:
        """`node` is the override that another node had put in the options."""
        self._rules, self.node, self._kinds = rules, node, kinds
        self._chosen = node.function if isinstance(node, Backend) else None
        self._foreign = Foreign(node) if node and not self._chosen else None
        self._checks, self.attempt = checks, checks.attempt
        self.sparse = Chooser(rules, kinds)
        #: A pack may keep the options, and call attention with them after the step.
        self.is_open = True
        self.notes: report.Notes = {}

    def close(self) -> None:
        self.is_open = False
        self._checks.close()

    def __deepcopy__(self, _memo: Any) -> Override:
        return self

    def __call__(self, function: Function, /, *args: Any, **keywords: Any) -> Tensor:
        if not is_tracing():
            return self._attend(function, args, keywords)
        result = None if self._foreign else in_graphs.trace(function, *args, **keywords)
        return self._without_us(function, args, keywords) if result is None else result

    def container_function(self, *args: Any, **keywords: Any) -> Tensor:
        """The host does not say here which of its functions was called."""
        return self(host.optimized_attention, *args, **keywords)

    def caller_without_options(self) -> Caller | None:
        """For a model that has come to torch's function past every override. None leaves the call alone."""
        wish = self._rules.wish(latest.name, host.attention_pytorch, self._chosen)
        return wish.caller if wish.is_ours else None

    def _without_us(self, function: Function, args: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
        if self.node is None:
            return function(*args, **keywords)
        return self.node(function, *out_of_containers(args), **keywords)

    @outside_graphs
    def _attend(self, function: Function, args: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
        if not self.is_open:
            return self._without_us(function, args, keywords)
        name = latest.name
        if self._foreign is None:
            return self._as_wished(name, function, self._chosen, args, keywords)
        hand_back = HandBack(function, functools.partial(self._as_wished, name, function))
        result = self._foreign(hand_back, *out_of_containers(args), **keywords)
        if not hand_back.is_used:
            report.add(self.notes, (name, BY_A_NODE), Note("another node's", BY_A_NODE))
        return result

    def _as_wished(
        self,
        name: str,
        usual: Function,
        chosen: Function | None,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> Tensor:
        if not self.is_open:
            return (chosen or usual)(*args, **keywords)
        caller, function, is_ours = self._rules.wish(name, usual, chosen)
        if not is_ours and self._is_sparse(caller, function, args, keywords):
            function, is_ours = host.attention_pytorch, True
        if not is_ours:
            report.add(self.notes, (name, caller.bar), Note(_title(function), caller.bar))
            if is_the_hosts(function):
                return deferred.pass_on(function, *args, **keywords)
            args = out_of_containers(args)
        else:
            try:
                call = Call(function, args, keywords)
            except Unsupported as refusal:
                report.add(self.notes, (name, str(refusal)), Note(_title(function), str(refusal)))
            else:
                if (result := deferred.record(call, self, caller)) is not None:
                    return result
                with deferred.at_once(function):
                    return self.serve(caller, call)
        with deferred.at_once(function):
            return function(*args, **keywords)

    def _is_sparse(
        self, caller: Caller, function: Function, args: tuple[Any, ...], keywords: dict[str, Any]
    ) -> bool:
        """For a call that would be another kernel's if it were dense."""
        if self._rules.is_sparse_step or caller.tau is not None:
            with contextlib.suppress(Unsupported):
                call = Call(function, args, keywords)
                return self.sparse.choose(caller, call.form, call.options) is not None
        return False

    def attend_directly(
        self, caller: Caller, form: CallForm, options: Mapping[str, Any], operands: Operands, parts: Projected
    ) -> Tensor | None:
        """A fused block's attention in our int8, if all its items have passed and are watched.

        The operands' q and k still need the norm and the rope of `parts`. None changes nothing.
        """
        try:
            kernel, site = self._choose(caller, form, options)
        except Unsupported:
            return None
        plan, items = kernel.codes, len(operands.q)
        slots = self.attempt.slots(site, items)
        if plan is None or goes_by_heads(operands) or not self._checks.are_watched(slots):
            return None
        sparsity, bias = counting(site, items, operands.q.device), key_bias(operands.mask)
        result = plan(parts.queries, parts.keys, operands.v, operands.scale, bias, sparsity=sparsity)
        self.attempt.advance(site, items)
        self._checks.judge(slots, operands._replace(sparsity=sparsity), result)
        return result

    def attend_in_pieces(
        self, caller: Caller, form: CallForm, options: Mapping[str, Any], pieces: Pieces
    ) -> Tensor | None:
        """The result of `pieces` in our int8, if it passes."""
        try:
            kernel, site = self._choose(caller, form, options)
        except Unsupported:
            return None
        (slot,) = self.attempt.slots(site, 1)
        if kernel.codes is None or _has_failed(self.attempt.verdict(slot)):
            return None
        sparsity = counting(site, 1, self._rules.card.device)
        verdict, result = self._checks.judge_pieces(slot, kernel.codes, sparsity, pieces)
        if verdict.problem:
            return None
        report.add(self.notes, site.topic, Note(kernel.name, None, verdict.error, verdict.density))
        self.attempt.advance(site, 1)
        return result

    def exact_in_pieces(
        self, caller: Caller, form: CallForm, options: Mapping[str, Any]
    ) -> Callable[[Call], Tensor] | None:
        """What serves one item's queries in any pieces, if its call is settled on an exact kernel."""
        try:
            _, site = self._choose(caller, form, options)
        except Unsupported as refusal:
            return functools.partial(self._serve_exactly, (caller.name, str(refusal)), Verdict(str(refusal)))
        verdict = self.attempt.verdict(*self.attempt.slots(site, 1))
        if not verdict or not verdict.problem:
            return None
        self.attempt.advance(site, 1)
        return functools.partial(self._serve_exactly, site.topic, verdict)

    def _choose(
        self, caller: Caller, form: CallForm, options: Mapping[str, Any]
    ) -> tuple[AttentionPlan, Site]:
        """A kernel in int8, sparse or dense. Raises `Unsupported`."""
        site = Site(caller.name, form, self._kinds.borders(form.queries, options))
        if choice := self.sparse.choose(caller, form, options):
            return choice.plan, site._replace(sparsity=choice.sparsity, is_scheduled=choice.is_scheduled)
        if caller.bar:
            raise Unsupported(caller.bar)
        rules = self._rules
        request = AttentionRequest(form, rules.card, rules.kernels, caller.asks)
        return kernels.choose_int8(request, rules.forced), site

    def serve(self, caller: Caller, call: Call) -> Tensor:
        try:
            if call.device != self._rules.card.device:
                raise Unsupported("it runs on another device than the model")
            kernel, site = self._choose(caller, call.form, call.options)
        except Unsupported as refusal:
            return self._serve_exactly((caller.name, str(refusal)), Verdict(str(refusal)), call)
        return self._by_verdicts(site, call, kernel)

    def _serve_exactly(self, topic: tuple[str, Hashable], verdict: Verdict, call: Call) -> Tensor:
        result, used = _exact(call)
        report.add(self.notes, topic, Note(used, verdict.problem, verdict.error))
        return result

    def _by_verdicts(self, site: Site, call: Call, kernel: AttentionPlan) -> Tensor:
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
        for problem, error, _, density in verdicts:
            report.add(
                self.notes, site.topic, Note(used if problem else kernel.name, problem, error, density)
            )
        return result

    def _in_int8(
        self, call: Call, kernel: AttentionPlan, slots: list[Slot], known: list[Verdict | None]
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
        self, kernel: AttentionPlan, operands: Operands, slots: list[Slot], known: list[Verdict | None]
    ) -> tuple[list[Verdict], Tensor | None]:
        operands = operands._replace(sparsity=counting(slots[0][1].site, len(slots), operands.q.device))
        try:
            result = kernel.attend(operands)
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
    if plan := kernels.choose_exact(AttentionRequest(call.form, describe(call.device))):
        result = kernels.try_exact(plan, call.operands().of_items(items or slice(None)))
        if result is not None:
            if not items:
                call.release()
            return result if items else call.shaped(result), plan.name
    return call.items_on_host(items) if items else call.on_host(), _title(call.function)


def _title(function: Callable[..., Any]) -> str:
    """A file's sparse kernel comes with its settings bound."""
    function = getattr(function, "func", function)
    return f"ComfyUI's {name_of(function)}" if is_the_hosts(function) else name_of(function)
