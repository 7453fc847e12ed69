"""One run of a workflow: the prompt that is queued for it, and what is measured meanwhile."""

from __future__ import annotations

import copy
import functools
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from ... import aimdo, runtime
from ...aimdo.ram import system_ram
from ..host.load import devices
from ..host.server import own_prompts
from . import results
from .hidden_nodes import Call, run_again
from .plan import STAGES, End, Plan, stage_of, title, uses_of_models

Json = dict[str, Any]


class Run:
    """It keeps its results only if it has a `folder`. The worker's thread writes, and any thread reads."""

    def __init__(self, plan: Plan, prompt: Json, folder: Path | None) -> None:
        self._workflow, self._folder = prompt, folder
        self._device = torch.device(devices.name_for_commands())
        self._calls = {"paged_quant.start": Call(self._start)}
        for index, end in enumerate(plan.ends):
            keep = functools.partial(self._keep, end if end in plan.results else None)
            self._calls[f"paged_quant.end.{index}"] = Call(keep, [end.node, end.slot])
        self.outputs = list(self._calls)
        self.prompt: Json = copy.deepcopy(prompt) | {key: call.node for key, call in self._calls.items()}
        for node_id, name in uses_of_models(prompt):
            inputs, again = self.prompt[node_id]["inputs"], f"paged_quant.again.{node_id}.{name}"
            self.prompt[again], inputs[name] = run_again(inputs[name]), [again, 0]

        #: How many prompts the host had begun when this one did.
        self.place: int | None = None
        self.results: dict[End, list[results.Result]] = {}
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._node: str | None = None
        self._since = self._began = 0.0
        self._step = 0.0, 1.0
        self._vram = self._ram = 0

    def elapsed(self) -> float:
        return time.perf_counter() - self._began if self._began else 0.0

    def progress(self) -> Json:
        node, (value, most) = self._node, self._step
        name = title(self._workflow, node) if node is not None and node in self._workflow else None
        return {"node": name, "value": value, "max": most}

    def sample_memory(self) -> None:
        """All that is in use counts, since stock's pages and ours both lie outside torch's allocator."""
        available, total = system_ram()
        # The system counts a file's pages as available even while they are locked.
        locked = sum(model.locked_file_bytes for model in runtime.live_models())
        self._ram = max(self._ram, min(total, total - available + locked))
        if self._device.type == "cuda":
            free, total = aimdo.device_memory(self._device)
            self._vram = max(self._vram, total - free)

    def measurements(self) -> Json:
        """The time that the comparison's own nodes took is left out."""
        nodes = [
            {"node": key, "type": kind, "stage": stage_of(kind), "seconds": self._seconds[key]}
            for key in self._seconds
            if key in self._workflow and (kind := self._workflow[key]["class_type"])
        ]
        stages = {stage: sum(node["seconds"] for node in nodes if node["stage"] == stage) for stage in STAGES}
        return {
            "seconds": sum(stages.values()),
            "stages": stages,
            "nodes": nodes,
            "vram_bytes": self._vram or None,
            "ram_bytes": self._ram,
        }

    def _start(self, _: None) -> None:
        """The host runs an output node as soon as it can, so this one comes first."""
        self.place = own_prompts.prompts_begun()
        self._since = self._began = time.perf_counter()
        own_prompts.watch_this_prompt(self._on_start, self._on_step, self._on_finish)

    def _on_start(self, node_id: str) -> None:
        self._charge()  # What the host does between two nodes, such as freeing RAM, counts for the first.
        self._node, self._step = node_id, (0.0, 1.0)

    def _on_step(self, value: float, most: float) -> None:
        self._step = value, most

    def _on_finish(self) -> None:
        # Only this stream: waiting for the whole device would stop copies that overlap the next node.
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        self._charge()
        self.sample_memory()
        self._since = time.perf_counter()

    def _charge(self) -> None:
        now = time.perf_counter()
        if self._node is not None:
            self._seconds[self._node] += now - self._since
        self._since = now

    def _keep(self, end: End | None, value: Any) -> None:
        """The host calls this once for each item of a list."""
        if end and self._folder:
            self.results.setdefault(end, []).extend(results.keep(value, self._folder))
