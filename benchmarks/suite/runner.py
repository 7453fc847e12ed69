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
from harness import PromptError, Server
from harness.card import Card, PeakMeter, link_rate, private_ram
from harness.launcher import PACK
from harness.testbed import Testbed

from .cases import Case, Side
from .tasks import PROMPT_TIMEOUT, Measurement, Trial
from .workloads import Scale, Workloads

# Stock's pager asks for the card's free memory at most every 2 s.
STOCK_POLL_SECONDS = 2.1


class Runner:
    def __init__(self, testbed: Testbed, scale: Scale) -> None:
        self._testbed = testbed
        self._workloads = Workloads(testbed.models, scale)
        cpu = not testbed.on_gpu
        self.machine: dict[str, Any] = {
            "device": "CPU" if cpu else torch.cuda.get_device_name(),
            "link_bytes_per_second": None if cpu else link_rate(),
            "cores": psutil.cpu_count(),
            "ram_bytes": psutil.virtual_memory().total,
            "python": platform.python_version(),
            "torch": torch.__version__,
        }
        self._card = None if cpu else Card()
        self.servers: dict[Side, Server] = {}
        self._idle_ram: dict[Side, int] = {}  # of each server that has warmed up
        self._previous: Case | None = None
        self._settled_at = 0.0

    def run(self, cases: Sequence[Case], repeats: int, deadline: float) -> Iterator[tuple[Case, Measurement]]:
        """Yields each case's measurement, or its `error`. No case starts after the monotonic `deadline`."""
        for side in dict.fromkeys(case.side for case in cases):
            self._start(side)
        for index, (model, group) in enumerate(groupby(cases, lambda case: case.model)):
            of_model = list(group)
            if time.monotonic() > deadline:
                return
            problem = self._write(of_model, servers_starting=index == 0)
            for case in of_model:
                if time.monotonic() > deadline:
                    break
                yield case, problem or self._attempt(case, 1 if case.side == "fast" else repeats)
            self._unload()
            self._workloads.file(model).unlink(missing_ok=True)  # together they would fill a small disk

    def stop(self) -> None:
        for server in self.servers.values():
            server.stop()

    def _start(self, side: Side) -> None:
        # Profiling has a server to itself: the profiler slows kernel launches ever after.
        self.servers[side] = self._testbed.server(
            side,
            args=["--fast"] if side == "fast" else [],
            pack=None if side in ("stock", "fast") else PACK,
        )
        self.servers[side].start()

    def _write(self, cases: list[Case], *, servers_starting: bool) -> Measurement | None:
        start, problem = time.monotonic(), None
        try:
            with self._card.borrowed() if self._card and not servers_starting else nullcontext():
                self._workloads.write(cases)
        except OSError as error:
            problem = {"error": f"Could not write the model: {error}"}
        print(f"wrote {cases[0].model} in {time.monotonic() - start:.0f} s")
        if servers_starting:
            for server in self.servers.values():
                server.wait_ready()
            self.servers["ours"].check_pack()
            self.machine["comfyui"] = server.get("/system_stats")["system"]["comfyui_version"]
            if self._card:
                self._card.admit(list(self.servers))
        return problem

    def _attempt(self, case: Case, repeats: int) -> Measurement:
        server = self.servers[case.side]
        try:
            self._prepare(case)
            trial = Trial(case, server, self._workloads, repeats, self._settled_at)
            with PeakMeter(self._card, case.side, server.pid) as peak:
                measurement = trial.measure()
            measurement |= {"peak_vram_bytes": peak.vram, "peak_ram_bytes": peak.ram()}
            measurement["idle_ram_bytes"] = self._idle_ram[case.side]
            if case.paged:
                measurement["stats"] = server.stats()
        except Exception as error:  # whatever it was, the other cases are still worth their time
            self._unload(healthy=isinstance(error, PromptError))
            return {"error": f"{type(error).__name__}: {error}"}
        return measurement

    def _prepare(self, case: Case) -> None:
        previous = self._previous
        if previous and (previous.loader != case.loader or previous.card_size > case.card_size):
            self._unload()
        resize = self._previous is None or self._previous.card != case.card
        self._previous = case
        server = self.servers[case.side]
        if not server.running:
            server.start()
            server.wait_ready()
        if self._card and resize:
            self._card.resize(case.side, case.card)
            self._settled_at = 0 if case.paged else time.monotonic() + STOCK_POLL_SECONDS
        if case.side not in self._idle_ram:
            server.run(self._workloads.warm_up(paged=case.paged), PROMPT_TIMEOUT)
            server.free()
            self._idle_ram[case.side] = private_ram(server.pid)

    def _unload(self, *, healthy: bool = True) -> None:
        """Empties the server that worked last. One that cannot is stopped, to start again when needed."""
        if self._previous is None:
            return
        side, self._previous = self._previous.side, None
        if not (healthy and _freed(self.servers[side])):
            self.servers[side].stop()
            self._idle_ram.pop(side, None)
        if self._card:
            self._card.held_by(side)


def _freed(server: Server) -> bool:
    try:
        server.free()
    except (RuntimeError, OSError):
        return False
    return True
