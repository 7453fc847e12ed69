"""Has a model's blocks recorded for the length of a step, and reports on them.

Each block is given a `_call_impl` of its own, which torch's `__call__` goes through. So its hooks, and a
forward that another node has set on it, are inside the recording, and no class is changed. So are its
`forward_*` methods, which some models call directly.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import logging
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP
from comfy_execution.utils import get_executing_context
from torch import nn
from torch.nn import functional

from ....quant.kernels.card import describe
from ....runtime import PagedLayer, PagedModel
from ....runtime.fusing import foresight
from ....runtime.fusing.operands import Context
from ....runtime.fusing.payoff import TOO_SMALL, is_too_small_for
from ....runtime.fusing.recorder import Recorder, Unrecordable, thread
from ....runtime.settings import settings
from ....runtime.spill import Spill
from ..attention import deferred
from ..attention.override import HOOK, Override
from ..step.repeats import foreign_code
from .causes import describe_break
from .finding import REPLACED, WHOLE, block_at, entries_of, is_convolutional, layers_in, with_usual_strides

log = logging.getLogger("paged_quant")

_WRAPPER = "paged_quant"
# These kinds of patch are called inside a transformer's block.
_INNER_PATCHES = "attn", "middle_patch"


class Outcome(NamedTuple):
    #: Why the block ran unfused.
    reason: str | None = None
    #: What had its waiting work run before its end.
    breaks: tuple[str, ...] = ()


class RunAgain(Exception):
    """A block has turned out to be unrecordable halfway. It is not recorded in the step's next try."""


class Fusion:
    def __init__(
        self, blocks: Iterable[tuple[str, nn.Module]], paged: PagedModel, may_spill: bool = False
    ) -> None:
        """With `may_spill`, large frames take pages' room as they come, or else wait in RAM.

        That does not suit a model whose steps repeat: each would evict the pages that the next brings back.
        """
        self._paged, self._spill, self._may_spill = paged, Spill(paged), may_spill
        found = dict(blocks if settings().fuse else ())
        self._layers = {name: layers_in(block) for name, block in found.items()}
        self._convolutional = {name for name, block in found.items() if is_convolutional(block)}
        #: For the blocks, and for a whole model around them.
        self._recorders: tuple[Recorder, ...] = ()
        self._outcomes: dict[str, Outcome] = {}
        #: By the blocks' lists, for the length of a run.
        self._unrecordable: dict[str, str] = {}
        self._run: object = None
        self._loops: set[frozenset[str]] = set()
        self._logged: set[str] = set()

    def run_step(self, attempt: Callable[[], Any], shape: Hashable, estimate: int) -> Any:
        """Each try leaves one more list of blocks unrecorded, or more of the frames in RAM."""
        with self._spill.trying():
            while True:
                try:
                    return self._paged.run(attempt, shape, estimate)
                except RunAgain:
                    continue
                except torch.cuda.OutOfMemoryError:
                    if not self._spill.give_way():
                        raise

    def options_for(self, model: Any, options: dict[str, Any]) -> dict[str, Any]:
        """For one call of a diffusion model, whose blocks are then recorded."""
        if not self._layers:
            return options
        attention, override = model.paged_attention, options.get(HOOK)
        if override is None and not attention.is_left_to_the_host:
            options = options | {HOOK: deferred.pass_on}
        server = override if isinstance(override, Override) else None

        def wrapper(executor: Any, *args: Any, **kwargs: Any) -> Any:
            if executor.class_obj is not model:  # A patch has called another model with these options.
                return executor(*args, **kwargs)
            root, latent = model.diffusion_model, args[0].shape
            with self._recording(root, latent, server, attention.may_take_int8, options):
                return executor(*args, **kwargs)

        # The last wrapper is the innermost, so it finds the modules that a compile node has put in.
        wrappers = options.get("wrappers", {})
        own = wrappers.get(WrappersMP.APPLY_MODEL, {}) | {_WRAPPER: [wrapper]}
        return options | {"wrappers": wrappers | {WrappersMP.APPLY_MODEL: own}}

    def recording(self, root: nn.Module) -> contextlib.AbstractContextManager[None]:
        """For one step of a model that has no options, whose attention is therefore the host's."""
        return self._recording(root, (), None, False, {}) if self._layers else contextlib.nullcontext()

    @contextlib.contextmanager
    def _recording(
        self,
        root: nn.Module,
        latent: Sequence[int],
        server: Override | None,
        in_int8: bool,
        options: Mapping[str, Any],
    ) -> Iterator[None]:
        """Inside a step of the model's pager."""
        if self._run != (run := get_executing_context()):
            self._run, self._unrecordable = run, {}
        obstacle, outcomes, blocks = _obstacle(self._paged), dict[str, Outcome](), dict[nn.Module, str]()
        if not obstacle and WHOLE in self._layers and is_too_small_for(describe(self._paged.device), latent):
            obstacle = TOO_SMALL
        for name in self._layers:
            if isinstance(block := obstacle or block_at(root, name), str):
                outcomes[name] = Outcome(block)
            else:
                blocks[block] = name
        if WHOLE in self._layers and WHOLE not in outcomes and outcomes:  # Its recording would take those in.
            outcomes[blocks.pop(root)] = next(iter(outcomes.values()))
        if root in blocks and (reason := _foreign_code_between(blocks, root, options)):
            outcomes[blocks.pop(root)] = Outcome(reason)
        recorders = self._recorders_for(in_int8)
        entries = [
            (block, entry)
            for block in blocks
            for entry in entries_of(cast(Any, type(block)))
            if entry not in vars(block)
        ]
        for block, entry in entries:
            name, call = blocks[block], getattr(block, entry)
            call = functools.partial(with_usual_strides, call) if name in self._convolutional else call
            vars(block)[entry] = functools.partial(self._call, name, call, recorders[name == WHOLE], outcomes)
        served = {functional.scaled_dot_product_attention: functools.partial(deferred.record_sdpa, server)}
        try:
            with contextlib.ExitStack() as stack:
                for recorder in recorders if blocks else ():
                    stack.enter_context(recorder.step(served))
                yield
        finally:
            for block, entry in entries:
                del vars(block)[entry]
        if any(options.get("patches_replace", {}).values()):  # Other nodes stand in for some blocks.
            outcomes = dict.fromkeys(self._layers, Outcome(REPLACED)) | outcomes
        # A block that a cache has skipped keeps what was last said of it.
        if self._outcomes != (outcomes := self._outcomes | outcomes):
            self._outcomes = outcomes
            self._report()

    def _recorders_for(self, in_int8: bool) -> tuple[Recorder, ...]:
        paged = self._paged
        if not self._recorders or self._recorders[0].context.device != paged.device:
            # A cycle through the recorder would keep the model's file open until the collector runs.
            expect_loop = weakref.WeakMethod(self._expect_loop)
            context = Context(paged.device, paged, lambda layers: expect_loop()(layers))  # type: ignore[misc]
            context.lasting = paged.surroundings.lasting_allocations
            context.allocate = self._spill.empty if self._may_spill else None
            context.on_convolution = comfy.model_management.throw_exception_if_processing_interrupted
            self._recorders = tuple(Recorder(copy.copy(context)) for _ in range(1 + (WHOLE in self._layers)))
        for recorder in self._recorders if describe(paged.device).is_cuda else ():
            recorder.context.on_plan = functools.partial(foresight.compile_ahead, paged.device, in_int8)
        return self._recorders

    def _call(
        self,
        name: str,
        call: Any,
        recorder: Recorder,
        outcomes: dict[str, Outcome],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if torch.compiler.is_compiling() or thread.recorder is recorder:
            return call(*args, **kwargs)
        if thread.recorder in self._recorders:  # Blocks share their plans, which one trace of all would not.
            with thread.recorder.paused(None):  # type: ignore[union-attr]
                return self._call(name, call, recorder, outcomes, *args, **kwargs)
        if reason := self._unrecordable.get(_list_of(name)):
            outcomes[name] = Outcome(reason)
            return call(*args, **kwargs)
        breaks: list[str] = []
        recorder.on_break = lambda cause: None if cause is None else breaks.append(describe_break(cause))
        recorder.context.on_refusal = breaks.append
        try:
            with deferred.at_once(call):
                result = recorder.run(call, *args, **kwargs)
        except Unrecordable as error:
            # Its like have the same code.
            self._unrecordable[_list_of(name)] = str(error)
            if recorder.has_run:
                raise RunAgain from error
        else:
            outcomes[name] = Outcome(None, tuple(dict.fromkeys(breaks)))
            return result
        return self._call(name, call, recorder, outcomes, *args, **kwargs)

    def _expect_loop(self, layers: Sequence[PagedLayer]) -> None:
        """The same layers of the other blocks are about to run in pieces too."""
        if layers[0].is_in_a_loop:
            return
        for own in self._layers.values():
            paths = frozenset(path for path, layer in own.items() if layer in layers)
            if len(paths) == len(layers) and paths not in self._loops:
                self._loops.add(paths)
                alike = (each for each in self._layers.values() if paths <= each.keys())
                self._paged.likely_loops += [frozenset(each[path].index for path in paths) for each in alike]
        self._paged.expect_loops()

    def _report(self) -> None:
        report = []
        for (_, outcome), run in itertools.groupby(
            self._layers, lambda n: (_list_of(n), self._outcomes.get(n))
        ):
            if outcome is None:
                continue
            first, *others = run
            names, (reason, breaks) = f"{first}-{others[-1].rpartition('.')[2]}" if others else first, outcome
            report.append(
                {
                    "names": names,
                    "count": 1 + len(others),
                    "fused": not reason,
                    "reason": reason,
                    "breaks": list(breaks),
                }
            )
            lines = (
                [f"runs unfused: {reason}"]
                if reason
                else [f"is fused up to and after {each}" for each in breaks]
            )
            for line in (each for each in lines if each not in self._logged):
                self._logged.add(line)
                log.info("PagedQuant: %s of %s %s.", names, self._paged.name, line)
        self._paged.block_report = report


def _list_of(name: str) -> str:
    parent, _, own = name.rpartition(".")
    return parent if own.isdigit() else name


def _foreign_code_between(
    blocks: Iterable[nn.Module], root: nn.Module, options: Mapping[str, Any]
) -> str | None:
    """A UNet's recording would show it frames whose channels are last.

    It could not `view` them, would draw other noise like them, and would count a second try as a step.
    """
    patches = [own for kind, own in options.get("patches", {}).items() if not kind.startswith(_INNER_PATCHES)]
    patches += options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL, {}).values()
    if any("comfy_extras" not in str(getattr(each, "__module__", "")) for own in patches for each in own):
        return "another pack's code runs between its convolutions"
    return foreign_code([root], {*blocks} - {root})


def _obstacle(paged: PagedModel) -> str | None:
    """Why no fused pass may run now, in any block."""
    if torch.is_grad_enabled() or getattr(comfy.model_management, "in_training", False):
        return "the model is being trained"
    if paged.device.type == "cuda" and paged.kernels in ("kitchen", "torch"):
        return f"kernels is {paged.kernels}"
    return foresight.obstacle(paged.device)
