"""Runs cases one at a time on servers that stay up, and survives any case that fails."""

from __future__ import annotations

import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import groupby
from typing import Any

import psutil
import torch

from paged_quant.harness import PromptError, Server
from paged_quant.harness.card import Card, PeakMeter, link_rate, private_ram

from .cases import Case
from .sides import Sides
from .tasks import PROMPT_TIMEOUT, Measurement, Trial
from .workloads import Scale, Workloads
from .writing import Writing

# Stock's pager asks for the card's free memory at most every 2 s.
STOCK_POLL_SECONDS = 2.1
FREE_TIMEOUT = 30


class Runner:
    def __init__(self, sides: Sides, scale: Scale) -> None:
        self._sides = sides
        self._workloads = Workloads(sides.testbed.models, scale)
        cpu = not sides.testbed.on_gpu
        self.machine: dict[str, Any] = {
            "device": "CPU" if cpu else torch.cuda.get_device_name(),
            "link_bytes_per_second": None if cpu else link_rate(),
            "cores": psutil.cpu_count(),
            "ram_bytes": psutil.virtual_memory().total,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "comfyui": "unknown",
        }
        self.skipped: dict[str, str] = {}  # the reason for each side or model that was left out
        self.servers: dict[str, Server] = {}
        self._card = None if cpu else Card()
        self._admitted = False
        self._broken: dict[str, Measurement] = {}  # the error of each server that never came up
        self._idle_ram: dict[str, int] = {}  # of each server that has warmed up
        self._emptied_at: dict[str, float] = {}
        self._previous: Case | None = None
        self._settled_at = 0.0

    def run(self, cases: Sequence[Case], repeats: int, deadline: float) -> Iterator[tuple[Case, Measurement]]:
        """Yields each case's measurement, or its `error`. No case starts after the monotonic `deadline`."""
        cases = [case for case in cases if not self._skips(case.side, self._sides.missing(case.side))]
        by_server = {case.server: case for case in cases}
        for name, case in by_server.items():
            self.servers[name] = self._sides.server(case)
            self.servers[name].start()
        cases = [case for case in cases if not self._skips(case.model, self._workloads.missing(case.model))]
        groups = [list(group) for _, group in groupby(cases, lambda case: case.model)]
        if not groups:
            return
        upcoming = self._draft(groups[0])
        upcoming.start()
        for group, following in zip(groups, [*groups[1:], []], strict=True):
            current, upcoming = upcoming, self._draft(following)
            if not self._admitted:
                self._admit(list(by_server.values()))
            problem = self._wait_for(current, group[0])
            for case in group:
                if time.monotonic() > deadline:
                    upcoming.close()
                    return
                # These come last, and the GPU limits them, so a busy core does not show in their times.
                if case.traced:
                    upcoming.start()
                error = problem or self._broken.get(case.server)
                yield case, error or self._attempt(case, 1 if case.side == "fast" else repeats)
            if following:
                self._unload()
            self._workloads.file(group[0].model).unlink(missing_ok=True)  # all would fill a small disk

    def stop(self) -> None:
        for server in self.servers.values():
            server.stop()

    def _skips(self, what: str, reason: str | None) -> bool:
        if reason:
            self.skipped[what] = reason
        return reason is not None

    def _draft(self, cases: list[Case]) -> Writing:
        if not cases:
            return Writing(lambda: lambda: None)
        with self._card.borrowed() if self._card and self._admitted else nullcontext():
            return Writing(lambda: self._workloads.draft(cases))

    def _wait_for(self, writing: Writing, case: Case) -> Measurement | None:
        start = time.monotonic()
        try:
            writing.wait()
        except Exception as error:
            return {"error": f"Could not write the model: {_text(error)}"}
        print(f"waited {time.monotonic() - start:.0f} s for the file of {case.model}", flush=True)
        return None

    def _admit(self, one_of_each: Sequence[Case]) -> None:
        for case in one_of_each:
            server = self.servers[case.server]
            try:
                server.wait_ready()
                if case.paged:
                    server.check_pack()
                self.machine["comfyui"] = server.get("/system_stats")["system"]["comfyui_version"]
            except (RuntimeError, OSError) as error:
                server.stop()
                self._broken[case.server] = {"error": _text(error)}
        running = [name for name in self.servers if name not in self._broken]
        if self._card and running:
            self._card.admit(running)
        self._admitted = True

    def _attempt(self, case: Case, repeats: int) -> Measurement:
        server = self.servers[case.server]
        try:
            self._prepare(case)
            trial = Trial(case, server, self._workloads, repeats, self._settled_at)
            with PeakMeter(self._card, case.server, server.pid) as peak:
                measurement = trial.measure()
            measurement |= {"peak_vram_bytes": peak.vram, "peak_ram_bytes": peak.ram()}
            measurement["idle_ram_bytes"] = self._idle_ram.get(case.server)
            if case.paged:
                measurement["stats"] = server.stats()
        except Exception as error:  # whatever it was, the other cases are still worth their time
            self._unload(healthy=_leaves_it_healthy(error))
            return {"error": _text(error)}
        return measurement

    def _prepare(self, case: Case) -> None:
        previous = self._previous
        if previous and (previous.loader != case.loader or previous.card_size > case.card_size):
            self._unload()
        previous, self._previous = self._previous, case
        server = self.servers[case.server]
        if not server.running:
            server.start()
            server.wait_ready()
        if self._card and (previous is None or previous.card != case.card):
            self._card.resize(case.server, case.card)
            # A traced case has one prompt, whose first allocation polls unless the server has just worked.
            idle = case.traced and previous is None
            worked_at = self._emptied_at.get(case.server, 0) if idle else time.monotonic()
            self._settled_at = 0 if case.paged else worked_at + STOCK_POLL_SECONDS
        if case.traced:
            if case.paged and previous is None:
                server.run(self._workloads.planning(case), PROMPT_TIMEOUT)
        elif case.server not in self._idle_ram:
            server.run(self._workloads.warm_up(paged=case.paged), PROMPT_TIMEOUT)
            server.free()
            self._idle_ram[case.server] = private_ram(server.pid)

    def _unload(self, *, healthy: bool = True) -> None:
        """Empties the server that worked last. One that cannot is stopped, to start again when needed."""
        if self._previous is None:
            return
        name, self._previous = self._previous.server, None
        if not (healthy and _freed(self.servers[name])):
            self.servers[name].stop()
            self._idle_ram.pop(name, None)
        self._emptied_at[name] = time.monotonic()
        if self._card:
            self._card.held_by(name)


def _text(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _leaves_it_healthy(error: Exception) -> bool:
    """A fault in a kernel is a prompt's error too, but nothing works in that process after it."""
    if isinstance(error, PromptError):
        return not any(word in error.message.lower() for word in ("illegal", "misaligned", "launch fail"))
    return isinstance(error, ArithmeticError)


def _freed(server: Server) -> bool:
    try:
        server.free(timeout=FREE_TIMEOUT)
    except (RuntimeError, OSError):
        return False
    return True
