"""Keeps the layers that are rewritten as int8 within `auto`'s promise: balanced, and checked in each run.

Both happen at a layer's first call with many rows, while its bytes are on the device anyway.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import quant
from ..quant.balance import BALANCE, Balance, shape_of_vectors, survey
from ..quant.ops.ratings import REWRITE_ERROR, USUAL_ALLOWANCE
from ..quant.ops.rewrite import checked_tokens
from ..quant.packed import Tensors
from .kept_codes import KeptCodes, has_room_for_codes
from .lazy import decode_from_ram
from .shared_input import Input

log = logging.getLogger("paged_quant")

_MOST_NAMES_IN_THE_LOG = 8
# A joint balance reads this many runs of rows, since each head of attention favours columns of its own.
_RUNS, _RUN_ROWS = 16, 16


class Verdict(NamedTuple):
    #: The balance that the layer runs with. None if it erred too much, and takes its next route.
    balance: Balance | None
    #: Its error over stock's, where there is a promise to keep.
    ratio: float | None


class Guard:
    """The balance of one weight. It does not hold the weight, so that a verdict keeps no file open."""

    def __init__(self, weight: quant.PackedWeight) -> None:
        self._shape = shape_of_vectors(weight.shape[1])
        self.codes = KeptCodes(weight.shape[0]) if has_room_for_codes(weight) else None
        self.nbytes = 4 * self._shape[0] * self._shape[1] + (self.codes.nbytes if self.codes else 0)
        self._own: Balance | None = None
        self._taken: Balance | None = None
        # The GPU idles while a layer is judged, so nothing is worked out twice.
        self._energy, self._gains = 1.0, dict[Balance, float]()
        self._in_ram: Tensor | None = None
        self._staged: Tensor | None = None

    def stage(self, device: torch.device) -> Tensor:
        if self._staged is None:
            space = torch.empty(self._shape, dtype=torch.float32, device=device)
            self._staged = space if self._in_ram is None else space.copy_(self._in_ram)
        if self.codes:
            self.codes.stage(device)
        return self._staged

    def unstage(self) -> None:
        self._staged = None
        if self.codes:
            self.codes.unstage()

    def judge(
        self,
        weight: quant.PackedWeight,
        plan: quant.LinearPlan,
        tensors: Tensors,
        x: Tensor | Input,
        offers: Sequence[Balance] = (),
    ) -> Verdict:
        """`tensors` hold the staged vectors, which are the verdict's balance afterwards."""
        assert plan.rewrite is not None and plan.arithmetic is not None
        if self._own is None:
            self._own = Balance.of(plan.rewrite.survey(tensors), weight.shape[0])
        own, allowance = self._own, plan.arithmetic.allowance
        # A sibling's balance saves a pass over the input, but only one that is safe for any input will do.
        most_gain = (allowance.added if allowance else USUAL_ALLOWANCE) / REWRITE_ERROR
        for offer in offers:
            if offer not in self._gains:
                self._gains[offer] = own.worst_gain(offer)
        taken = next((offer for offer in offers if self._gains[offer] <= most_gain), own)
        if taken is not self._taken:
            if self.codes:
                self.codes.outdate()
            self._taken, self._in_ram = None, own.vectors(weight, taken)
            with torch.inference_mode():  # they may have been staged in that mode, which alone may then write
                tensors[BALANCE].copy_(self._in_ram, non_blocking=True)
            self._taken, self._energy = taken, own.energy(taken)
        if allowance is None:
            return Verdict(taken, None)
        rows = x.sample() if isinstance(x, Input) else _sample(x)
        added = plan.rewrite.error(tensors, rows, self._energy)
        return Verdict(taken if added <= allowance.added else None, allowance.ratio(added))


class Rewrites:
    """The verdicts of one model's latest run, none of which reaches the next."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self.verdicts: dict[Guard, Verdict] = {}
        self._failed: list[dict[str, Any]] = []
        #: The `joint_balance` of each group of siblings, which depends on their weights alone.
        self.joints: dict[tuple[Guard | None, ...], list[Balance]] = {}
        #: The codes that this step has written for the first time.
        self.unsaved: list[KeptCodes] = []
        #: For the statistics. Replaced whole, since any thread reads it.
        self.report: dict[str, Any] | None = None
        self._is_reported = True
        self._logged: list[str] = []

    def begin_run(self) -> None:
        self.verdicts.clear()
        self._failed = []

    @property
    def state(self) -> Hashable:
        """A step that leaves this as it was has checked nothing, and may be replayed while it stays so."""
        return len(self.verdicts), tuple(row["name"] for row in self._failed)

    def record(self, guard: Guard, verdict: Verdict, name: str, kernel: str) -> None:
        """`kernel` is what the layer runs on from now."""
        if verdict.balance is None:
            self._failed.append({"name": name, "kernel": kernel, "ratio": verdict.ratio})
        self.verdicts[guard], self._is_reported = verdict, False

    def end_step(self) -> None:
        while self.unsaved:
            self.unsaved.pop().save()
        if self._is_reported:
            return
        self._is_reported, names = True, [row["name"] for row in self._failed]
        kept = [ratio for balance, ratio in self.verdicts.values() if balance and ratio]
        if kept or names:
            self.report = {"kept": len(kept), "ratio": max(kept, default=None), "failed": list(self._failed)}
        if names and names != self._logged:
            log.info(
                "PagedQuant: in %s, %d of %d layers erred too much in int8, and take a slower route: %s.",
                *(self._model_name, len(names), len(names) + len(kept), _listed(names)),
            )
        self._logged = names


def joint_balance(weights: Sequence[quant.PackedWeight], device: torch.device) -> list[Balance]:
    """One for all of them, or none. It comes from a few rows in RAM, as only the first has arrived."""
    if len(weights) < 2:
        return []
    balances = []
    for weight in weights:
        rows = _runs_of_rows(weight.shape[0])
        if (sample := weight.take_rows(rows)) is None:
            return []
        balances.append(Balance.of(survey(decode_from_ram(sample, device, torch.float32)), len(rows)))
    return [Balance.joint(balances)]


@functools.lru_cache(maxsize=64)
def _runs_of_rows(count: int) -> Tensor:
    starts = torch.arange(_RUNS, device="cpu") * count // _RUNS
    return (starts[:, None] + torch.arange(_RUN_ROWS, device="cpu")).clamp(max=count - 1).unique()


def _sample(x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows[checked_tokens(len(rows))]


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES_IN_THE_LOG
    return ", ".join(names[:_MOST_NAMES_IN_THE_LOG]) + f" and {more} more" * (more > 0)
