"""Decides, for each step of one model, whether our override is put in its options and what it may do."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import comfy.cli_args
import comfy.ldm.modules.attention as host
import comfy.model_management
import torch
from comfy_execution.utils import get_executing_context
from torch import Tensor, nn

from .... import quant
from ....quant.attention.routes import has_cudnn
from ....quant.kernels.card import describe
from ....runtime import PagedModel
from . import callers, deferred, in_graphs, report, sparse, verdicts
from .calls import is_int8, is_the_hosts_default
from .checks import Checks, problem_with
from .file_choice import FileChoice
from .override import HOOK, Override
from .tokens import Kinds, place_of_text
from .watch import Watch
from .wishes import BY_A_NODE, Backend, Function, Rules

log = logging.getLogger("paged_quant")

_INT8_FLAG = "use_ck_attention"
_TRAINING = "the model is being trained"
_HABIT = "ComfyUI was started with --use-pytorch-cross-attention"
# The figures are those of FlashAttention 2 and our mma kernel, for heads of 128, in docs/attention.md.
_COST_OF_HABIT = (
    "That flag keeps long layers out of int8. On an H100, their attention then takes 1.3 to 1.5 times as "
    "long. Start ComfyUI without the flag, or set attention to int8 on the loader or the switch."
)


class Attention:
    def __init__(
        self, model: nn.Module, paged: PagedModel, mode: str, files: Iterable[quant.Checkpoint]
    ) -> None:
        """`model` is the diffusion model proper."""
        self._paged, self._mode = paged, mode
        modules = dict(model.named_modules())
        callers.name_parts(modules)
        self.file_choice = FileChoice(modules, files)
        self.text_place = place_of_text(modules)
        self._node: Any = None
        #: As of the latest step.
        self.may_take_int8 = False
        self._logged: str | None = None
        self._logged_obstacle: str | None = None
        #: What the watch writes to. It is kept between steps only for the graphs that know its address.
        self._memory: Tensor | None = None
        #: Grows whenever a step has waited or failed. A graph is then captured from no such step.
        self._unrepeatable_steps = 0
        self._forget_run()

    @property
    def is_left_to_the_host(self) -> bool:
        """Whether the host would choose otherwise if the options held any override, even an idle one."""
        has_own_way = getattr(host.optimized_attention, "container_function", None)
        return bool(has_own_way or self.file_choice.tensors or self.file_choice.functions())

    def begin_run(self) -> None:
        self._paged.begin_run()
        self._forget_run()

    def _forget_run(self) -> None:
        self._run, self._notes = verdicts.Run(), report.Notes()
        self._quantizes = _quantizes_inputs(self._paged)
        self._why_dense = sparse.TOO_EARLY

    def step(
        self,
        shape: Sequence[int],
        options: dict[str, Any],
        kinds: Kinds,
        obstacle: Callable[[], str | None],
        is_late: Callable[[], bool],
    ) -> Step:
        """Once for each call of the model, however often it has to be tried.

        `obstacle` says why the step could not be done again. It must then wait in each layer. `is_late` says
        whether the steps that always stay dense are over.
        """
        # A pack may call the model without a sampler, which would have begun a run.
        if self._node != (node := get_executing_context()):
            self._node = node
            self.begin_run()
        self.may_take_int8 = False
        override = _nodes_override(options)
        rules = self._rules(override)
        if self._mode == "sparse":
            rules = self._with_sparse(rules, override, is_late)
        if isinstance(rules, str):
            if not self._notes:  # A sampler may go back to a dense step after sparse ones.
                self._publish(report.whole_model(rules, self._advice(rules)))
            return Step(self, None, kinds, [], 0, None)
        batch = self._run.batch(shape, options)
        watch = Watch(batch, rules.is_sparse_step)
        if watch.floats and (reason := obstacle()):
            if reason != self._logged_obstacle:
                self._logged_obstacle = reason
                log.info(
                    "PagedQuant: %s waits for its attention's check in each layer, and replays no step: %s.",
                    *(self._paged.name, reason),
                )
            return Step(self, rules, kinds, batch, shape[0], None)
        return Step(self, rules, kinds, batch, shape[0], watch)

    def _rules(self, node: Function | None) -> Rules | str:
        """For dense calls, or why they are left to the host."""
        mode, file, kernels, card = (
            "auto" if self._mode == "sparse" else self._mode,
            self.file_choice,
            self._paged.kernels,
            describe(self._paged.device),
        )
        if mode == "host":
            return "attention is host"
        if torch.is_grad_enabled() or getattr(comfy.model_management, "in_training", False):
            return _TRAINING
        if mode == "auto" and self._paged.matmul == "exact":
            return "matmul is exact"
        node_asks = isinstance(node, Backend) and is_int8(node.function)
        if mode != "auto":
            self.may_take_int8 = mode == "int8" or node_asks
            return Rules(card, kernels, mode, file)

        flag_asks = getattr(comfy.cli_args.args, _INT8_FLAG, False)
        users_choice, file_chooses = _users_choice(), bool(file.tensors or file.functions())
        bar = users_choice
        if not bar and file_chooses:
            bar = "the file or a LoRA chooses its layers' attention, and asks for no int8 here"
        if not bar and not self._quantizes:
            bar = "the model's matmuls do not quantize their inputs"
        if not bar and kernels == "torch" and card.is_cuda:
            bar = "kernels is torch"
        if bar and not (node or flag_asks or file_chooses) and (users_choice or not has_cudnn(card)):
            return bar
        self.may_take_int8 = not bar or node_asks or flag_asks or file_chooses
        return Rules(card, kernels, mode, file, bar, flag_asks, bool(node))

    def _with_sparse(
        self, dense: Rules | str, node: Function | None, is_late: Callable[[], bool]
    ) -> Rules | str:
        """A node that only names a function chooses for the dense calls, as under ComfyUI's sparse node."""
        if dense == _TRAINING or (node and not isinstance(node, Backend)):
            self._why_dense = _TRAINING if dense == _TRAINING else BY_A_NODE
            return dense
        if not is_late():
            return dense
        if isinstance(dense, str):
            card, kernels = describe(self._paged.device), self._paged.kernels
            dense = Rules(card, kernels, "auto", self.file_choice, dense, leaves_dense_calls=True)
        return dataclasses.replace(dense, is_sparse_step=True)

    def _advice(self, reason: str) -> str | None:
        """Many launchers have that flag from the days when it was faster."""
        return _COST_OF_HABIT if reason == _HABIT and self._quantizes else None

    def _room_for(self, floats: int) -> Tensor:
        memory, device = self._memory, self._paged.device
        if memory is None or len(memory) < floats or memory.device != device:
            memory = torch.empty(floats, dtype=torch.float32, device=device)
        self._memory = memory if self._paged.replays else None
        return memory

    def _note(self, notes: Iterable[tuple[tuple[str, Hashable], report.Note]], why_dense: str) -> None:
        is_news = why_dense not in ("", self._why_dense)
        self._why_dense = why_dense or self._why_dense
        if sum(report.add(self._notes, key, note) for key, note in notes) or is_news:
            self._publish(report.rows(self._notes))

    def _publish(self, rows: list[dict[str, Any]]) -> None:
        if self._mode == "sparse" and rows and all(row["density"] is None for row in rows):
            rows[0]["why_dense"] = self._why_dense
        self._paged.attention_report = rows
        # Without the figures, which differ in every step.
        if (gist := report.sentence(rows, with_figures=False)) != self._logged:
            self._logged = gist
            log.info("PagedQuant: the attention of %s is %s.", self._paged.name, report.sentence(rows))


class Step:
    def __init__(
        self,
        attention: Attention,
        rules: Rules | None,
        kinds: Kinds,
        batch: list[verdicts.Conditioning],
        items: int,
        watch: Watch | None,
    ) -> None:
        """Without a `watch`, the step waits in each layer."""
        self._attention, self._rules, self._kinds = attention, rules, kinds
        self._batch, self._items, self._watch = batch, items, watch
        self._finished: Override | None = None

    @property
    def may_be_repeated(self) -> bool:
        return bool(self._watch and self._watch.floats)

    def prepare(self) -> str:
        """Before each try, outside any graph. Gives what a graph of this step depends on.

        That differs wherever the kernels could, and never comes twice for a step that waits.
        """
        attention, address = self._attention, 0
        if self._watch and self._watch.floats:
            memory = attention._room_for(self._watch.floats)
            self._watch.lay_out(memory)
            address = memory.data_ptr()
        if self._rules is None or not attention._paged.replays:
            return ""
        text, settled = verdicts.summary(self._batch, self._rules.is_sparse_step)
        return f"{text} {address} {'' if settled and self._watch else attention._unrepeatable_steps}"

    @contextlib.contextmanager
    def attempt(self, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Gives the options for one try. The caller's are left as they are."""
        node = _nodes_override(options)
        if self._rules is None:
            # A patch of another model of ours may call this one with its own options.
            if options.get(HOOK) is not node:
                options = {key: value for key, value in options.items() if key != HOOK}
                options |= {HOOK: node} if node else {}
            yield options
            return
        attention = self._attention
        checks = Checks(
            verdicts.Attempt(self._batch, self._items),
            self._watch or Watch(),
            self._rules.forced,
            attention._paged.surroundings.lasting_allocations,
        )
        override = Override(self._rules, node, self._kinds, checks)
        is_repeatable, callers.latest.name = False, ""
        try:
            with in_graphs.serving(options := options | {HOOK: override}):
                yield options
            self._finished, is_repeatable = override, not override.attempt.has_waited
        finally:
            override.close()
            attention._unrepeatable_steps += not is_repeatable

    def finish(self) -> bool:
        """Whether the result stands. If not, nothing of this try counts, and the next waits in each layer."""
        attention, finished, self._finished = self._attention, self._finished, None
        notes = []
        if self._rules is None:
            return True
        for site, error, density in self._watch.read() if self._watch else ():
            if problem := problem_with(site, error, self._rules.forced, has_passed=True):
                log.info(
                    "PagedQuant: %s does a step again, for the attention of %s: %s.",
                    *(attention._paged.name, site.layer or "the model", problem),
                )
                self._watch = None
                return False
            notes.append((site.topic, report.Note(attention._notes[site.topic].kernel, None, error, density)))
        if finished:  # a replayed step has run no Python
            finished.attempt.commit(self._rules.is_sparse_step)
            notes += finished.notes.items()
        attention._note(notes, finished.sparse.why_dense if finished else "")
        return True


def _nodes_override(options: dict[str, Any]) -> Function | None:
    """Without any of ours around it."""
    override: Function | None = options.get(HOOK)
    if isinstance(override, Override):
        return override.node
    return None if override is deferred.pass_on else override


def _quantizes_inputs(paged: PagedModel) -> bool:
    """By most of the weights: files keep their first, last and modulation layers in floats."""
    pairs = zip(paged.paged_layers, paged.plans, strict=True)
    sizes = [
        (math.prod(layer.shape), plan.quantizes_input) for layer, plan in pairs if layer.role == "linear"
    ]
    return 2 * sum(size for size, quantizes in sizes if quantizes) > sum(size for size, _ in sizes)


def _users_choice() -> str | None:
    for name, value in vars(comfy.cli_args.args).items():
        if value is True and name.startswith("use_") and name.endswith("_attention") and name != _INT8_FLAG:
            return f"ComfyUI was started with --{name.replace('_', '-')}"
    if not is_the_hosts_default(host.optimized_attention) and not is_int8(host.optimized_attention):
        return "another pack has replaced ComfyUI's attention"
    return None
