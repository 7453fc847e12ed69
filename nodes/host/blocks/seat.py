"""Decides, for each call of one block, between our forward and the host's."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Hashable
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from torch import nn

from ....quant.ops import Unsupported
from ....runtime import PagedModel
from ....runtime.owner import Owner
from .family import Family
from .tampering import Parts, host_code, names_in
from .trial import TrialResult, try_block

# Blocks that are built alike and run the same code share one trial, in every model.
_TRIALS: dict[Hashable, TrialResult] = {}
# A number for each way to be built, since it is looked up on every call.
_BUILDS: dict[Hashable, int] = {}
_PLAIN = frozenset((bool, str, float))


def obstacle(paged: Owner) -> str | None:
    """Why no fused pass may run now, in any block."""
    if torch.is_grad_enabled() or getattr(comfy.model_management, "in_training", False):
        return "the model is being trained"
    if paged.device.type == "cuda" and paged.kernels in ("kitchen", "torch"):
        return f"kernels is {paged.kernels}"
    return None


class Seat:
    def __init__(
        self, block: nn.Module, family: Family, paged: PagedModel, verdicts: dict[int, TrialResult]
    ) -> None:
        self._family, self._paged, self._parts = family, paged, Parts(block)
        #: By `_build`, for the step that is running. Packs patch classes at any time.
        self._verdicts = verdicts
        self._build = _BUILDS.setdefault(tuple(map(_settings, block.modules())), len(_BUILDS))
        self.was_called = False
        #: What the step computes in, which a workflow may change.
        self.dtype = paged.dtype
        #: Why the last call went to the host.
        self.reason: str | None = None

    def __deepcopy__(self, _memo: Any) -> Seat:
        """A copy of the block finds that it is not the one that was seated, and runs the host's code."""
        return self

    def run(
        self,
        block: nn.Module,
        host_forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        self.was_called = True
        try:
            arguments = self._admit(block, host_forward, args, kwargs)
            comfy.ops.run_every_op()
            result = self._run_ours(block, arguments)
        except Unsupported as refusal:
            self.reason = str(refusal)
        else:
            self.reason = None
            return result
        return host_forward(block, *args, **kwargs)

    def _run_ours(self, block: nn.Module, arguments: dict[str, Any]) -> Any:
        try:
            return self._family.forward(block, **arguments)
        except Unsupported as refusal:
            # Its like would get as far and give up too, so they do not start in this step.
            self._verdicts[self._build] = TrialResult(str(refusal))
            raise

    def _admit(
        self,
        block: nn.Module,
        host_forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> dict[str, Any]:
        """The arguments for our forward, by name. Raises `Unsupported`."""
        if changed := self._parts.changed(block):
            self._paged.expect_loops()  # many such changes run the feed-forward in pieces
            raise Unsupported(f"another pack has changed its {changed}")
        if problem := obstacle(self._paged):
            raise Unsupported(problem)
        if merged := self._parts.merged():
            raise Unsupported(f"a patch is merged into its {merged} on each call")
        verdict = self._verdicts.get(self._build) or self._judge(block, host_forward)
        if verdict.problem:
            raise Unsupported(verdict.problem)

        names, defaults = _parameters(host_forward)
        arguments = dict(zip(names, args, strict=False), **kwargs)
        if len(arguments) != len(args) + len(kwargs):
            raise Unsupported("it was called with other arguments")
        ours, our_defaults = _parameters(self._family.forward)
        for name in arguments.keys() - ours:
            if name not in defaults or arguments.pop(name) is not defaults[name]:
                raise Unsupported(f"it was given {name}")
        options = arguments.get("transformer_options") or {}
        if "transformer_options" in ours:
            arguments["transformer_options"] = options
        if missing := set(ours) - our_defaults.keys() - arguments.keys():
            raise Unsupported(f"it was not given {min(missing)}")
        for *within, key in verdict.unknown_options:
            if key in (options.get(within[0], ()) if within else options):
                raise Unsupported(f"it has {'the patch' if within else 'the option'} {key}")
        return arguments

    def _judge(self, block: nn.Module, host_forward: Callable[..., Any]) -> TrialResult:
        code = host_code(self._parts.classes)
        if isinstance(code, str):
            self._paged.expect_loops()
            verdict = TrialResult(f"another pack has replaced {code}")
        elif self.dtype is torch.float16 and not self._family.guards_fp16 and _has_fp16_branch(code):
            verdict = TrialResult("this ComfyUI's block treats fp16 in a way of its own")
        else:
            if (self._build, code) not in _TRIALS:
                _TRIALS[self._build, code] = try_block(self._family, block, host_forward)
            verdict = _TRIALS[self._build, code]
        self._verdicts[self._build] = verdict
        return verdict


def _has_fp16_branch(code: tuple[Any, ...]) -> bool:
    of_models = (each for each in code if f"{os.sep}ldm{os.sep}" in getattr(each, "co_filename", ""))
    names = {name.lower() for each in of_models for name in names_in(each)}
    # The branch may lie in one of the host's general helpers, of which only the name shows here.
    return any(name in ("float16", "half") or "fp16" in name for name in names)


def _settings(module: nn.Module) -> tuple[Any, ...]:
    """What could make one block compute otherwise than another. Integers are its sizes, or its number."""
    state = vars(module)
    plain = tuple(item for item in state.items() if type(item[1]) in _PLAIN)
    shapes = tuple(own if own is None else own.shape for own in state["_parameters"].values())
    return type(module), tuple(state["_modules"]), plain, shapes


@functools.cache
def _parameters(forward: Callable[..., Any]) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The names that follow the block's, and their defaults."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return tuple(each.name for each in parameters), defaults
