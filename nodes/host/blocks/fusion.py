"""Seats our forwards in a model's blocks, and reports on them.

For the length of a step, each block is given a subclass of its own class. The host's classes stay as they
are, other nodes see the blocks as the host built them, and a forward that one sets on a block outranks ours.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ....runtime import PagedModel
from ....runtime.modules import outside_graphs
from ....runtime.settings import settings
from ..layers import Paged
from . import flux, h3, krea2, ltx, qwen_image, wan, z_image
from .input_act import served_class
from .rehearsal import compile_ahead
from .seat import Seat
from .tampering import host_class, is_replaced, subclass
from .trial import TrialResult

log = logging.getLogger("paged_quant")

FAMILIES = {
    family.host: family
    for file in (flux, h3, krea2, ltx, qwen_image, wan, z_image)
    for family in file.FAMILIES
}


@functools.cache
def _seated_class(host: Any) -> type:
    @outside_graphs
    @functools.wraps(host.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.paged_quant_seat.run(self, host.forward, args, kwargs)

    return subclass(host, forward=forward)


class Fusion:
    def __init__(self, model: nn.Module, paged: PagedModel) -> None:
        self._paged = paged
        self._verdicts: dict[int, TrialResult] = {}
        self._seats: list[tuple[str, nn.Module, Seat]] = []
        #: Each module that has a subclass of ours during a step, with its own class and that one.
        self._swaps: list[tuple[nn.Module, type, type]] = []
        self._reasons: dict[str, str | None] = {}
        self._logged: set[str] = set()
        blocks = []
        for path, module in model.named_modules() if settings().fuse else ():
            kind: Any = type(module)
            family = FAMILIES.get(f"{kind.__module__}.{kind.__name__}")
            if ours := _seated_class(kind) if family else served_class(kind):
                self._swaps.append((module, kind, ours))
            if family:
                seat = vars(module)["paged_quant_seat"] = Seat(module, family, paged, self._verdicts)
                self._seats.append((path.removeprefix("diffusion_model."), module, seat))
                paged.likely_loops += [_layers_of(module, part) for part in family.in_pieces]
                blocks.append((module, family))
        attention: Any = getattr(model, "paged_attention", None)
        compile_ahead(blocks, paged, bool(attention and attention.may_take_int8))

    @contextlib.contextmanager
    def step(self, options: dict[str, Any], dtype: torch.dtype) -> Iterator[None]:
        """Around one call of the model, inside its pager's step."""
        self._verdicts.clear()
        with self._subclasses():
            replaced = {name for name, block, _ in self._seats if _is_taken(block)}
            if replaced:
                self._paged.expect_loops()
            for _, _, seat in self._seats:
                seat.was_called, seat.dtype = False, dtype
            yield
        # A block that a cache has skipped keeps what was last said of it.
        reasons = dict(self._reasons)
        for name, _, seat in self._seats:
            if seat.was_called:
                reasons[name] = seat.reason
            elif name in replaced:
                reasons[name] = "another pack has replaced its forward"
            elif any(options.get("patches_replace", {}).values()):
                reasons[name] = "another pack has replaced or skipped it"
        if reasons != self._reasons:
            self._reasons = reasons
            self._report()

    @contextlib.contextmanager
    def _subclasses(self) -> Iterator[None]:
        swapped = [swap for swap in self._swaps if type(swap[0]) is swap[1]]
        for module, _, ours in swapped:
            # Taking a patch off leaves the host's method on the instance, where it would hide ours.
            if "forward" in vars(module) and not is_replaced(module, "forward"):
                del vars(module)["forward"]
            object.__setattr__(module, "__class__", ours)
        try:
            yield
        finally:
            for module, host, ours in swapped:
                if type(module) is ours:
                    object.__setattr__(module, "__class__", host)

    def _report(self) -> None:
        def kind(name: str) -> tuple[str, str | None]:
            return name.rpartition(".")[0], self._reasons.get(name, "")

        report = []
        for (_, reason), run in itertools.groupby((name for name, _, _ in self._seats), kind):
            first, *others = run
            names = f"{first}-{others[-1].rpartition('.')[2]}" if others else first
            if reason != "":
                report.append(
                    {"names": names, "count": 1 + len(others), "fused": not reason, "reason": reason}
                )
            if reason and reason not in self._logged:
                self._logged.add(reason)
                log.info("PagedQuant: %s of %s runs unfused: %s.", names, self._paged.name, reason)
        self._paged.block_report = report


def _is_taken(block: nn.Module) -> bool:
    return host_class(block) is type(block) or "forward" in vars(block)


def _layers_of(block: nn.Module, part: str) -> frozenset[int]:
    """Empty where this ComfyUI's block has no such part."""
    try:
        inside = block.get_submodule(part).modules()
    except AttributeError:
        return frozenset()
    return frozenset(module.layer.index for module in inside if isinstance(module, Paged) and module.layer)
