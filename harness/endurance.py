"""Many random prompts in one server, which must repeat its results and not grow."""

from __future__ import annotations

import itertools
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import psutil
import torch

from .adapters import write_adapter
from .card import private_ram
from .checkpoints import ModelFolder
from .client import Json, PromptError
from .graph import Graph, Link, Sampling
from .launcher import Server

MIB = 2**20
# What allocators and caches may keep between two readings. A leak of a model or a file passes it quickly.
ALLOWED_GROWTH = {
    "private_ram": 128 * MIB,
    "vram": 64 * MIB,
    "threads": 2,
    "open_files": 2,
    "mapped_models": 0,
}
ADAPTERS = ((None, 0.0), ("lora", 1.0), ("lora", 0.5), ("lokr", 1.0), ("loha", 1.0), ("large", 1.0))
# With the testbed's small pages, a LoRA of this rank on its Flux is paged.
LARGE_RANK = 384
SIDES = (32, 64, 96)
# The smallest picture whose attention may run in int8.
LONG_SIDE = 512


class Job(NamedTuple):
    """Everything that may change a latent. The watermark and the kind of loader may not."""

    architecture: str
    format: str
    adapter: str | None
    strength: float
    side: int


@dataclass
class Report:
    prompts: int = 0
    repeated: int = 0  # latents that were compared with an earlier one
    polls: int = 0
    #: How many of the finished prompts used each fast path, and the switch.
    uses: Counter[str] = field(default_factory=Counter)
    interrupt_seconds: list[float] = field(default_factory=list)
    readings: list[dict[str, int]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class Endurance:
    """Where the server's switch is on, half of the prompts name the stock loader."""

    def __init__(
        self, server: Server, models: ModelFolder, flux: str, seed: int = 0, sides: Sequence[int] = SIDES
    ) -> None:
        self._server, self._models, self._sides = server, models, sides
        self._switch_is_on = server.get("/paged_quant/switch")["take_over"]
        self._random = random.Random(seed)
        self._files = [(flux, "fp8"), (flux, "int8_convrot"), (flux, "nvfp4+mxfp8+bf16"), ("wan_tiny", "fp8")]
        self._first: dict[Job, torch.Tensor] = {}
        self._report = Report()

    def run(self, prompts: int) -> Report:
        """Takes its first reading once each file has met each adapter, and then after every fifth part."""
        with self._part():
            for job in self._tour():
                self._prompt(job)
        for _ in range(5):
            with self._part():
                for _ in range(-(-prompts // 5)):
                    self._random_prompt()
        first, last = self._report.readings[0], self._report.readings[-1]
        for name, allowed in ALLOWED_GROWTH.items():
            if last[name] - first[name] > allowed:
                self._report.problems.append(f"{name} grew from {first[name]} to {last[name]}")
        return self._report

    @contextmanager
    def _part(self) -> Iterator[None]:
        with self._server.polled(clients=3, period=0.1) as answers:
            yield
        self._report.polls += sum(answers)
        self._read()

    def _tour(self) -> Iterator[Job]:
        pairs, sides = itertools.product(self._files, ADAPTERS), itertools.cycle(self._sides)
        return (Job._make((*file, *adapter, next(sides))) for file, adapter in pairs)

    def _random_prompt(self) -> None:
        choose = self._random.choice
        fresh = Job._make((*choose(self._files), *choose(ADAPTERS), choose(self._sides)))
        job = choose([fresh, choose(list(self._first) or [fresh])])
        luck = self._random.random()
        if luck < 0.05:
            self._server.free(forget=choose([False, True]))
        self._prompt(job, interrupt=luck > 0.85)

    def _prompt(self, job: Job, *, interrupt: bool = False) -> None:
        graph, queued = Graph(), time.time()
        by_switch = self._switch_is_on and self._random.random() < 0.5
        # An interrupted prompt has far more steps than can run before the interrupt arrives.
        latent = self._sample(graph, job, by_switch, steps=500 if interrupt else 2)
        graph.record(graph.stats(latent))
        sent_at: list[float] = []

        def send_interrupt() -> None:
            sent_at.append(time.monotonic())
            self._server.interrupt()

        self._report.prompts += 1
        try:
            result = self._server.run(graph, during=(latent, send_interrupt) if interrupt else None)
        except PromptError as error:
            if error.interrupted and sent_at:
                self._report.interrupt_seconds.append(time.monotonic() - sent_at[0])
            else:
                self._report.problems.append(f"{job}: {error}")
            return
        self._count_uses(job, by_switch, result.ui("vbar_stats")[0]["models"], queued)
        self._report.repeated += job in self._first
        if not torch.equal(self._first.setdefault(job, result.tensor), result.tensor):
            self._report.problems.append(f"{job}: prompt {self._report.prompts} differs from its first run")

    def _count_uses(self, job: Job, by_switch: bool, models: list[Json], queued: float) -> None:
        ran = [model for model in models if model["steps"] and model["steps"][-1]["time"] > queued]
        if not ran:
            self._report.problems.append(f"{job}: prompt {self._report.prompts} did not run on the pack")
        for model in ran:
            uses = self._report.uses
            uses["the switch"] += by_switch
            uses["fused blocks"] += any(row["reason"] is None for row in model["blocks"])
            uses["int8 attention"] += any(row["kernel"].startswith("int8") for row in model["attention"])

    def _sample(self, graph: Graph, job: Job, by_switch: bool, steps: int) -> Link:
        model = graph.model(self._models.model(job.architecture, job.format), paged=not by_switch)
        if job.adapter:
            kind, rank = ("lora", LARGE_RANK) if job.adapter == "large" else (job.adapter, 8)
            lora = write_adapter(self._models, job.architecture, kind, rank=rank)
            model = graph.lora(model, lora, job.strength)
        file_gib = self._models.path(job.architecture, job.format).stat().st_size / 2**30
        model = graph.watermark(model, self._random.choice([-1, 0, self._random.uniform(0, file_gib)]))
        size = Sampling(job.side, job.side, steps=steps)
        if job.architecture == "wan_tiny":
            size = replace(size, frames=5, context_dim=4096)
        return graph.sample(model, size)

    def _read(self) -> None:
        """Reads an emptied server, so that whatever is left is not a cache."""
        self._server.free()
        self._server.post("/history", {"clear": True})
        process = psutil.Process(self._server.pid)
        on_card = self._models.device.type == "cuda"
        free, total = torch.cuda.mem_get_info() if on_card else (0, 0)
        reading = {
            "private_ram": private_ram(process.pid),
            "vram": total - free - (torch.cuda.memory_reserved() if on_card else 0),
            "threads": process.num_threads(),
            "open_files": len(process.open_files()) + len(process.net_connections()),
            "mapped_models": sum(".safetensors" in m.path for m in process.memory_maps(grouped=False)),
        }
        self._report.readings.append(reading)
