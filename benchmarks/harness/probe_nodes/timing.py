"""The host's Euler sampler, with a clock and profilers on its step callback."""

from __future__ import annotations

import cProfile
import io
import pstats
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from comfy.k_diffusion.sampling import sample_euler


class StepClock:
    """Marks the end of each step. On a GPU it waits only for the first, so later steps overlap as usual."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self._marks: list[Any] = []
        self._first_step_at = 0.0

    def mark(self) -> None:
        if self._cuda:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())
        if len(self._marks) == 1:
            self.wait()
            self._first_step_at = time.time()

    def wait(self) -> None:
        if self._cuda:
            self._marks[-1].synchronize()

    def report(self) -> dict[str, Any]:
        self.wait()
        pairs = pairwise(self._marks)
        seconds = [a.elapsed_time(b) / 1000 if self._cuda else b - a for a, b in pairs]
        return {"first_step_at": self._first_step_at, "step_seconds": seconds}


class StepProfiler:
    """Profiles the third step's Python and the fourth step's kernels; one profiler would skew the other."""

    def __init__(self, clock: StepClock, device: torch.device) -> None:
        self._clock = clock
        self._cuda = device.type == "cuda"
        self._python = cProfile.Profile()
        self._kernels = torch.profiler.profile()

    def after_step(self, index: int) -> None:
        if index == 1:
            self._clock.wait()
            self._python.enable()
        elif index == 2:
            self._python.disable()
            self._clock.wait()
            self._kernels.start()
        elif index == 3:
            self._clock.wait()
            self._kernels.stop()

    def tables(self) -> str:
        text = io.StringIO()
        order = "self_device_time_total" if self._cuda else "self_cpu_time_total"
        text.write(self._kernels.key_averages().table(order, row_limit=45, max_name_column_width=90))
        for column in ("tottime", "cumtime"):
            pstats.Stats(self._python, stream=text).sort_stats(column).print_stats(45)
        return text.getvalue()


def timed_euler(
    model: Any,
    x: torch.Tensor,
    sigmas: torch.Tensor,
    *,
    callback: Callable[[dict[str, Any]], None],
    profile: bool,
    report: dict[str, Any],
    **options: Any,
) -> torch.Tensor:
    clock = StepClock(x.device)
    profiler = StepProfiler(clock, x.device) if profile else None

    def after_step(state: dict[str, Any]) -> None:
        clock.mark()
        if profiler:
            profiler.after_step(state["i"])
        callback(state)

    report.clear()
    samples: torch.Tensor = sample_euler(model, x, sigmas, callback=after_step, **options)
    report.update(clock.report(), profile=profiler.tables() if profiler else None)
    return samples
