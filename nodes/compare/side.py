"""One side of a comparison: stock, or the pack with some settings. Every side goes through the same runs."""

from __future__ import annotations

import asyncio
import copy
from pathlib import Path
from typing import Any

from aiohttp import web

from ... import runtime
from ...aimdo.ram import system_ram
from ...runtime import merged_store
from ..host.load import declined
from ..host.server import own_prompts, prompt_files
from ..host.server.progress import progress
from .hidden_nodes import Call
from .plan import End, Plan
from .results import Result
from .run import Run

Json = dict[str, Any]

_POLL_SECONDS = 0.1
# A short run is noisy, so three follow the first and their median counts. One long one is enough.
MOST_RUNS, _LONG_SECONDS = 4, 10.0
_READ_BYTES = 2**24


class Cancelled(Exception):
    """By the comparison's button, or by the host's own."""


class Side:
    def __init__(self, label: str, prompt: Json, request: Json, settings: Json | None) -> None:
        """`request` is what the prompts ask of the switch, and `settings` what the loaders then get."""
        self.label, self.prompt, self.request, self.settings = label, prompt, request, settings
        self.first: Json | None = None
        self.next: Json | None = None
        #: `message` may hold paths and prompt text. `brief` does not.
        self.error: Json | None = None
        self.left_to_stock: list[dict[str, str]] = []
        self.was_disturbed = False
        #: Why `attention=sparse` made no layer sparse, if it made none.
        self.why_dense: str | None = None
        #: Of the first run, and of the one after it.
        self.results: dict[End, list[Result]] = {}
        self.repeated: dict[End, list[Result]] = {}
        self.activity = "Waiting for the queue"
        self.running: Run | None = None
        self._unloaded_at = 0
        self.is_cancelled = False

    async def measure(self, plan: Plan, asker: web.Request, extra_data: Json, folder: Path) -> None:
        """Queues everything at once, so that the user's own prompts run before or after, and not between."""
        calls = [Call(self._unload), Call(self._prepare)]
        runs = [Run(plan, self.prompt, folder if index < 2 else None) for index in range(MOST_RUNS)]
        queued: dict[str, Run | None] = {}
        try:
            for call in calls:
                queued[await own_prompts.submit(asker, {"1": call.node}, ["1"], {})] = None
            for run in runs:
                data = copy.deepcopy(extra_data) | {"paged_quant": self.request, "preview_method": "none"}
                queued[await own_prompts.submit(asker, run.prompt, run.outputs, data)] = run
            await self._follow(queued)
        except own_prompts.Refused as refusal:
            self.refuse(refusal)
        finally:
            self.running = None
            await _abandon(list(queued))

    def refuse(self, refusal: own_prompts.Refused) -> None:
        self.error = {"message": str(refusal), "brief": "ComfyUI refused the prompt"}

    async def _follow(self, queued: dict[str, Run | None]) -> None:
        ids = list(queued)
        done: list[Run] = []
        for position, (prompt_id, run) in enumerate(queued.items()):
            is_last = False
            while own_prompts.is_queued(prompt_id):
                if self.is_cancelled:
                    raise Cancelled
                if run and run.place is not None:
                    self.activity, self.running = "Next run" if done else "First run", run
                    run.sample_memory()
                    if done and run.elapsed() > _LONG_SECONDS:
                        own_prompts.withdraw(ids[position + 1 :])
                        is_last = True
                await asyncio.sleep(_POLL_SECONDS)
            event, detail = own_prompts.take_ending(prompt_id)
            if event == "execution_interrupted":
                raise Cancelled
            if event == "execution_error":
                self._fail(detail)
                break
            if run:
                done.append(run)
                entries = declined.entries() if self.settings else []
                self.left_to_stock = [entry for entry in entries if entry["loader"] != declined.HOST]
                self.why_dense = _why_dense() if self.settings else None
            if is_last:
                break
        self._note(done)

    def _fail(self, detail: Json) -> None:
        node, kind = detail["node_type"], detail["exception_type"].rpartition(".")[2]
        message = f"{node} (node {detail['node_id']}): {detail['exception_message'].strip()}"
        self.error = {"message": message, "brief": f"{kind} in {node}"}

    def _note(self, done: list[Run]) -> None:
        if done:
            self.first, self.results = done[0].measurements(), done[0].results
            self.was_disturbed = done[-1].place != self._unloaded_at + 1 + len(done)
        if later := sorted((run.measurements() for run in done[1:]), key=lambda each: each["seconds"]):
            self.next = later[(len(later) - 1) // 2] | {"all_seconds": [each["seconds"] for each in later]}
            self.repeated = done[1].results

    def _unload(self, _: None) -> None:
        self.activity, self._unloaded_at = "Unloading the models", own_prompts.prompts_begun()
        own_prompts.free_after_this_prompt()

    def _prepare(self, _: None) -> None:
        """Without this reading, one side would wait for the disk and fill the file cache for the other."""
        self.activity = "Reading the files"
        merged_store.drop_all()
        for model in runtime.live_models():
            model.unlock_ram()
            model.attention_report = []  # or an earlier run's would speak for this side
        paths = sorted(
            prompt_files.models_named_in(self.prompt), key=lambda path: (path.stat().st_size, path)
        )
        room = min(system_ram()[0], sum(path.stat().st_size for path in paths))
        report, buffer, read = progress(room), bytearray(_READ_BYTES), 0
        for path in paths:
            with path.open("rb", buffering=0) as file:
                while read < room and (count := file.readinto(buffer)):
                    read += count
                    report(read)


def _why_dense() -> str | None:
    rows = [row for model in runtime.live_models() for row in model.attention_report]
    reasons = (row["why_dense"] for row in rows if "why_dense" in row)
    return None if any(row["density"] for row in rows) else next(reasons, None)


async def _abandon(prompt_ids: list[str]) -> None:
    """Leaves none of the prompts in the queue or in the history."""
    own_prompts.withdraw(prompt_ids)
    # The host forgets an interrupt that comes just as a prompt begins.
    while any(map(own_prompts.is_queued, prompt_ids)):
        own_prompts.interrupt(prompt_ids)
        await asyncio.sleep(_POLL_SECONDS)
    for prompt_id in prompt_ids:
        own_prompts.take_ending(prompt_id)
