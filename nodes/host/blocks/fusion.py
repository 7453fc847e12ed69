"""Seats our forwards in a model's blocks, and reports on them.

Each block is given a subclass of its own class. The host's classes stay as they are, and a forward that
another pack sets on the block outranks ours, or wraps it.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Any

from torch import nn

from ....runtime import PagedModel
from ....runtime.modules import outside_graphs
from ..layers import Paged
from . import flux, h3, input_act, krea2, ltx, qwen_image, wan, z_image
from .seat import Seat
from .tampering import is_replaced, subclass
from .trial import Verdict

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
        self._verdicts: dict[str, Verdict] = {}
        self._seats: list[tuple[str, nn.Module, Seat]] = []
        self._reasons: dict[str, str | None] = {}
        self._logged: set[str] = set()
        blocks = [
            (path.removeprefix("diffusion_model."), module, family)
            for path, module in model.named_modules()
            if (family := FAMILIES.get(f"{type(module).__module__}.{type(module).__name__}"))
        ]
        input_act.install(model, skip={block for _, block, _ in blocks})
        for name, block, family in blocks:
            block.__class__ = _seated_class(type(block))
            seat = vars(block)["paged_quant_seat"] = Seat(block, family, paged, self._verdicts)
            self._seats.append((name, block, seat))
            for part in filter(None, map(block._modules.get, family.feed_forwards)):
                layers = (each.layer for each in part.modules() if isinstance(each, Paged))
                paged.feed_forwards.append(frozenset(layer.index for layer in layers if layer))

    @contextlib.contextmanager
    def step(self, options: dict[str, Any]) -> Iterator[None]:
        """Around one call of the model, inside its pager's step."""
        self._verdicts.clear()
        replaced = {name for name, block, _ in self._seats if is_replaced(block, "forward")}
        if replaced:
            self._paged.expect_loops()
        for _, _, seat in self._seats:
            seat.was_called = False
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
