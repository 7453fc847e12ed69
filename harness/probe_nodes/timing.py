"""The host's Euler sampler, with a clock and profilers on its step callback."""

from __future__ import annotations

import cProfile
import io
import pstats
import time
from collections.abc import Callable
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

import torch
from comfy.k_diffusion.sampling import sample_euler

from .green_context import on_slice
from .usage import ActivationMeter, KernelTrace


class StepClock:
    """Marks the end of each step. On a GPU it waits only for the first, so later steps overlap as usual."""

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self._spans: list[tuple[Any, Any]] = []
        self._first_step_at = 0.0
        self.restart()

    def restart(self) -> None:
        """Leaves the time since the last mark out of the coming step."""
        self._last: Any = torch.cuda.Event(enable_timing=True) if self._cuda else time.perf_counter()
        if self._cuda:
            self._last.record()

    def mark(self) -> None:
        start = self._last
        self.restart()
        self._spans.append((start, self._last))
        if len(self._spans) == 1:
            self.wait()
            self._first_step_at = time.time()

    def wait(self) -> None:
        if self._cuda:
            self._last.synchronize()

    def report(self) -> dict[str, Any]:
        self.wait()
        first, *later = [a.elapsed_time(b) / 1000 if self._cuda else b - a for a, b in self._spans]
        return {"first_step_at": self._first_step_at, "loading_step_seconds": first, "step_seconds": later}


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
    trace: bool,
    multiprocessors: int,
    report: dict[str, Any],
    **options: Any,
) -> torch.Tensor:
    """`trace` records the last step's kernels. `multiprocessors` is the size of the slice, or 0."""
    report.clear()
    with ExitStack() as stack:
        stack.enter_context(on_slice(x.device, multiprocessors))
        clock, memory = StepClock(x.device), ActivationMeter(x.device)
        profiler = StepProfiler(clock, x.device) if profile else None
        kernel_trace = KernelTrace(x.device) if trace else None

        def before_step(index: int) -> None:
            if kernel_trace and index == len(sigmas) - 2:
                clock.wait()
                stack.enter_context(kernel_trace)
                clock.restart()

        def after_step(state: dict[str, Any]) -> None:
            clock.mark()
            if state["i"] == 0:
                memory.lap()
            if profiler:
                profiler.after_step(state["i"])
            callback(state)
            before_step(state["i"] + 1)

        before_step(0)
        samples: torch.Tensor = sample_euler(model, x, sigmas, callback=after_step, **options)
        report.update(clock.report(), memory=memory.report(), profile=profiler.tables() if profiler else None)
    if kernel_trace:
        report.update(kernels=kernel_trace.kernels(), comfy_kitchen=version("comfy-kitchen"))
    return samples
