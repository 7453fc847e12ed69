"""How each kind of case is timed. Every task returns `seconds`, the figure that it is there for."""

from __future__ import annotations

import hashlib
import os
import statistics
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from paged_quant.harness import Graph, Result, Server, newest_entry

from .cases import Case
from .workloads import Workloads

Measurement = dict[str, Any]

PROMPT_TIMEOUT = 90
# On an H100, a step of the long clip takes about 8 s, and one of the longest three times that.
_SPLIT_STEPS = {"usual": 4, "long": 2, "longest": 1}


@dataclass
class Trial:
    case: Case
    server: Server
    workloads: Workloads
    repeats: int
    settled_at: float  # on the monotonic clock: when the server must have noticed the card's size

    def measure(self) -> Measurement:
        if self.case.side == "profiled":
            return self.profile()
        measurement: Measurement = getattr(self, self.case.task)()
        return measurement

    def steps(self) -> Measurement:
        """The median step of a second prompt, without that prompt's first two steps."""
        count = 5 if self.case.model in ("wan", "triple") else 8
        first = self._sample(4 if self.case.replay else 2)
        self._settle()
        before = self._model_stats()
        result = self._sample(count)
        after = self._model_stats()
        steps = result.timing["step_seconds"][1:]
        measurement = {"seconds": statistics.median(steps), "samples": steps, **_fingerprint(result.tensor)}
        measurement |= {"first_step_seconds": _to_first_step(first), **result.timing["memory"]}
        if before and after:
            measurement["streamed_bytes"] = (after["bytes_streamed"] - before["bytes_streamed"]) / count
            measurement["stall_seconds"] = (after["stall_seconds"] - before["stall_seconds"]) / count
            measurement["staging_bytes"] = after["staging_bytes"]
            measurement["replays"] = (after.get("replay") or {}).get("replays", 0)
            measurement |= self._plans(after)
        return measurement

    def split(self) -> Measurement:
        """One prompt, whose first step loads the model and whose last is traced.

        The GPU limits these steps, so whatever disturbs one only adds to it, and the fastest counts.
        """
        self._settle()
        result = self._sample(_SPLIT_STEPS[self.case.clip])
        timing = result.timing
        steps = timing["step_seconds"] or [timing["loading_step_seconds"]]
        measurement = {"seconds": min(steps), "samples": steps, **_fingerprint(result.tensor)}
        measurement |= {"first_step_seconds": _to_first_step(result), **timing["memory"]}
        measurement |= {"trace": timing["kernels"], "comfy_kitchen": timing["comfy_kitchen"]}
        if entry := self._model_stats():
            measurement |= self._plans(entry)
            for step in entry["steps"][-1:]:
                measurement["streamed_bytes"] = step["ram_bytes"] + step["disk_bytes"]
                measurement["stall_seconds"] = step["stall_seconds"]
        return measurement

    def load(self) -> Measurement:
        """From queueing to the end of the first step, in a server that has forgotten the model."""
        samples = []
        os.sync()  # While the file is still being written back, the side that goes first is slowed.
        for _ in range(self.repeats):
            self.server.free()
            self._settle()
            samples.append(_to_first_step(self._sample(1)))
        return _median(samples)

    def strength(self) -> Measurement:
        """From queueing to the end of the first step, when nothing but a LoRA's strength has changed."""
        self._sample(1)
        self._settle()
        strengths = [0.9 - 0.01 * index for index in range(self.repeats + 1)]
        return _median([_to_first_step(self._sample(1, strength=value)) for value in strengths])

    def prompt(self) -> Measurement:
        """From queueing to the decoded picture, with new text, after a prompt that loaded all the models."""
        self._run(self.workloads.text_to_image(self.case, 2, "a lighthouse at dusk"))
        self._settle()
        texts = [f"a harbour with {count + 2} boats at dawn" for count in range(self.repeats)]
        results = [self._run(self.workloads.text_to_image(self.case, 20, text)) for text in texts]
        return {
            **_median([result.seconds for result in results]),
            **_fingerprint(results[0].tensor),
            "first_step_seconds": _to_first_step(results[-1]),
            "step_seconds": results[-1].timing["step_seconds"],
            "layers": self._layers(),
        }

    def polling(self) -> Measurement:
        """Mean steps, since a median would hide the few that a poll hits. The order cancels a drift."""
        self._sample(2)
        steps: dict[bool, list[float]] = {False: [], True: []}
        for polled in (False, True, True, False):
            with self.server.polled() if polled else nullcontext():
                steps[polled] += self._sample(16).timing["step_seconds"][1:]
        return {"seconds": statistics.mean(steps[True]), "unpolled_seconds": statistics.mean(steps[False])}

    def profile(self) -> Measurement:
        self._sample(2)
        return {"profile": self._sample(5, profile=True).timing["profile"]}

    def _sample(self, steps: int, *, strength: float = 1.0, profile: bool = False) -> Result:
        return self._run(self.workloads.sampling(self.case, steps, strength=strength, profile=profile))

    def _run(self, graph: Graph) -> Result:
        return self.server.run(graph, PROMPT_TIMEOUT)

    def _settle(self) -> None:
        time.sleep(max(0.0, self.settled_at - time.monotonic()))

    def _model_stats(self) -> dict[str, Any] | None:
        name = self.workloads.file(self.case.model).name
        return newest_entry(self.server.stats(), name) if self.case.paged else None

    def _plans(self, entry: dict[str, Any]) -> Measurement:
        kernels = Counter(f"{layer['format']}: {layer['kernel']}" for layer in self._layers())
        return {"kernels": kernels, "blocks": entry.get("blocks"), "attention": entry.get("attention")}

    def _layers(self) -> list[dict[str, Any]]:
        entry = self._model_stats()
        return list(self.server.get(f"/paged_quant/layers/{entry['id']}")["layers"]) if entry else []


def _to_first_step(result: Result) -> float:
    return float(result.timing["first_step_at"] - result.queued_at)


def _median(samples: list[float]) -> Measurement:
    return {"seconds": statistics.median(samples), "samples": samples}


def _fingerprint(output: torch.Tensor) -> Measurement:
    """A hash to compare bits with, and a few values to compare with stock's."""
    if not output.isfinite().all():
        raise ArithmeticError("The output is not finite.")
    values = output.flatten()
    picks = torch.randint(len(values), (256,), generator=torch.Generator().manual_seed(0))
    return {
        "sha256": hashlib.sha256(values.view(torch.uint8).numpy().data).hexdigest(),
        "output_sample": [round(value, 4) for value in values[picks].tolist()],
    }
