"""A comparison from its start to its last try, and the state that clients show."""

from __future__ import annotations

import asyncio
import logging
import shutil
import uuid
from collections.abc import Iterator
from typing import Any

from aiohttp import web

from .. import record, switch
from ..host.server import own_prompts, prompt_files
from ..take_over import take_over
from . import words
from .distance import LEVELS
from .plan import CannotCompare, End, Plan, title
from .results import Result
from .run import Run
from .side import Cancelled, Side

Json = dict[str, Any]

log = logging.getLogger("paged_quant")


class Comparison:
    """Lives on the server's event loop."""

    def __init__(self, name: str, prompt: Any, changes: Json, machine: list[str]) -> None:
        self.id, self._name = uuid.uuid4().hex, name
        self.status, self._problem = "running", ""
        self._options = {name: switch.current()[name] for name in switch.OPTIONS}
        self._plan = Plan(prompt, self._options)
        self.paid_nodes = self._plan.paid_nodes()
        self._changes = changes
        self._facts = [*machine, f"Models: {', '.join(self._plan.files(self._options)) or 'named by links'}"]
        if left := [self._plan.prompt[node_id]["class_type"] for node_id in self._plan.left_alone]:
            self._facts.append(f"Not taken over: {', '.join(left)}")
        self._folder = prompt_files.temporary_folder() / "paged_quant_compare" / self.id
        stock_prompt, self._stock_notes = self._plan.stock()
        self._stock = Side("Stock", stock_prompt, {"take_over": False}, None)
        #: The sides that are measured, stock first, and what clients are told of each.
        self._sides: list[Side] = []
        self._shown: list[Json] = []
        self._offered: list[Json] = []
        self._coming: list[Side] = []
        self._task: asyncio.Task[None] | None = None

    async def check(self) -> None:
        """Before anything is unloaded. A prompt that is wrong only in its stock form is a finding."""
        try:
            await own_prompts.check(self._checkable(take_over(self._plan.paged({}), self._options)[0]))
        except own_prompts.Refused as refusal:
            raise CannotCompare(f"ComfyUI would not run this workflow. {refusal}") from None
        try:
            await own_prompts.check(self._checkable(self._stock.prompt))
        except own_prompts.Refused as refusal:
            self._stock.refuse(refusal)

    def start(self, asker: web.Request, extra_data: Json, changes: Json | None = None) -> None:
        """The pack goes first, so that what a process pays only once never counts in its favour."""
        ours = self._side(self._changes | (changes or {}))
        self._coming = [ours] if self._sides else [ours, self._stock]
        self.status, self._problem = "running", ""
        self._task = asyncio.create_task(self._measure(asker, extra_data))

    def cancel(self) -> None:
        for side in self._coming:
            side.is_cancelled = True

    def discard(self) -> None:
        # On Windows a file stays while a request still reads it, until the host empties the folder.
        shutil.rmtree(self._folder, ignore_errors=True)

    def result(self, side: int, index: int) -> Result:
        return [result for _, result in self._listed(self._sides[side].results)][index]

    def has_results(self) -> bool:
        return bool(self._sides)

    def state(self) -> Json:
        return {
            "id": self.id,
            "name": self._name,
            "status": self.status,
            "problem": self._problem or None,
            "progress": self._progress(),
            "sides": self._shown,
            "offers": self._offered,
            "notes": [*self._plan.left_alone.values(), *self._stock_notes],
            "report": words.report(self._facts, self._shown) if self._shown else None,
        }

    def _checkable(self, prompt: Json) -> Json:
        return Run(self._plan, prompt, None).prompt

    def _side(self, changes: Json) -> Side:
        request, settings = {"take_over": True, **self._options, **changes}, self._settings(changes)
        return Side(words.label(settings), self._plan.paged(changes), request, settings)

    def _settings(self, changes: Json) -> Json:
        return record.settings_of(take_over(self._plan.paged(changes), self._options | changes)[0]) or {}

    async def _measure(self, asker: web.Request, extra_data: Json) -> None:
        try:
            measured = list(self._coming)
            for side in measured:
                if side.is_cancelled:
                    raise Cancelled
                if side.error is None:
                    await side.measure(self._plan, asker, extra_data, self._folder)
                if side is not measured[-1]:
                    self._coming.remove(side)
            side.activity = "Comparing the results"
            measured.reverse()
            shown = [await asyncio.to_thread(self._describe, each) for each in measured]
            self._sides, self._shown = self._sides + measured, self._shown + shown
            self.status, self._offered = "done", list(self._offers())
        except Cancelled:
            self.status = "cancelled"
        except Exception as error:
            log.exception("PagedQuant's comparison failed")
            self.status, self._problem = "failed", f"{type(error).__name__}: {error}"
        self._coming = []

    def _progress(self) -> Json | None:
        if not self._coming:
            return None
        side = self._coming[0]
        step = side.running.progress() if side.running else {"node": None, "value": 0, "max": 1}
        total = 1 if self._sides else 2
        place = {"side": side.label, "number": total + 1 - len(self._coming), "of": total}
        return {**place, "activity": side.activity, **step}

    def _offers(self) -> Iterator[Json]:
        tried = [side.settings for side in self._sides[1:] if side.settings]
        for settings in switch.settings_by_value().values():
            # A workflow that has only an encoder has no `attention`.
            changes = {name: value for name, value in settings.items() if tried[0][name]}
            if self._settings(self._changes | changes) not in tried:
                yield {"label": words.offer(changes), "settings": changes}

    def _listed(self, results: dict[End, list[Result]]) -> Iterator[tuple[tuple[End, int], Result]]:
        for end in self._plan.results:
            yield from (((end, number), result) for number, result in enumerate(results.get(end, ())))

    def _describe(self, side: Side) -> Json:
        """Reads every frame, so it runs on a thread of its own."""
        stock = None if side is self._stock else self._stock
        stocks = {key: (index, each) for index, (key, each) in enumerate(self._listed(self._stock.results))}
        repeated = dict(self._listed(side.repeated))
        results: list[Json] = []
        for key, result in self._listed(side.results):
            stock_index, reference = stocks.get(key, (None, None)) if stock else (None, None)
            results.append(
                {
                    "title": f"{title(self._plan.prompt, key[0].node)} (node {key[0].node})",
                    "kind": result.kind,
                    "shape": result.shape,
                    "rate": result.rate,
                    "is_finite": result.is_finite,
                    "stock_index": stock_index,
                    "distance": result.distance_from(reference)._asdict() if reference else None,
                    "repeat": repeated[key].distance_from(result)._asdict() if key in repeated else None,
                }
            )
        for result in repeated.values():
            result.path.unlink()
        shown: Json = {
            "label": side.label,
            "settings": side.settings,
            "first": side.first,
            "next": side.next,
            "error": side.error,
            "results": results,
            "warnings": [
                *words.warnings(side.label, results, side.left_to_stock, side.was_disturbed),
                *words.unsteadiness(side.label, side.first, side.next),
            ],
        }
        if stock is None:
            return shown
        if side.why_dense:
            shown["warnings"].append(f"{side.label} made no layer sparse: {side.why_dense}.")
        if side.first and not results:
            shown["warnings"].append(
                "Only the times are compared, since nothing that this workflow makes can be."
            )
        distances = [result["distance"] for result in results if result["distance"]]
        worst = max(distances, key=lambda each: LEVELS.index(each["level"]), default=None)
        return shown | words.verdict(stock.next, side.next) | {"distance": worst}
