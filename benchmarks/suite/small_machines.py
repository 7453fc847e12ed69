"""The cases of machines with little RAM, or whose driver cannot lock a file. Each side has a fresh server."""

from __future__ import annotations

import hashlib
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO

import psutil

from paged_quant.harness import SAMPLING, Graph, PromptError, Result, Sampling, Server, ServerGoneError
from paged_quant.harness.card import GIB, Card
from paged_quant.harness.launcher import PACK
from paged_quant.harness.machine import chill, disk_rate, limited_ram
from paged_quant.harness.testbed import Testbed

from .cases import STOCK, Model
from .runner import STOCK_POLL_SECONDS
from .tasks import Measurement
from .workloads import RECIPES, Scale

# Windows' limit on a machine of 32 GiB.
_WINDOWS_PINS_MIB = 32 * 1024 * 4 // 10
_TIMEOUT = 400
# The length of the clips that people make with Wan 2.2.
_USUAL_FRAMES = 81


Sides = dict[str, Measurement]


@dataclass
class SmallMachines:
    testbed: Testbed
    scale: Scale
    #: The control group under which servers get their RAM. With None they get the machine's.
    parent_group: Path | None
    stock_sides: list[str]
    #: Gets the servers' logs.
    log: TextIO

    def windows(self) -> Sides:
        """Krea 2 from a cached file at 5 GiB, with pinned copies in place of the locked file."""
        path, size, write = self._draft("krea2")

        def measure(side: str, server: Server) -> Measurement:
            paged, pinning = side not in STOCK, Graph()
            pinning.add("ProbePinning", limit_mib=_WINDOWS_PINS_MIB, in_place=side != "ours", nonce=side)
            server.run(pinning)
            server.run(_sampling(path, paged, replace(size, steps=1)), _TIMEOUT)  # loads the kernels
            server.free()
            first = server.run(_sampling(path, paged, replace(size, steps=4)), _TIMEOUT)
            later = server.run(_sampling(path, paged, replace(size, steps=5)), _TIMEOUT)
            return {
                "seconds": first.seconds,
                "first_steps": [first.timing["loading_step_seconds"], *first.timing["step_seconds"]],
                "step_seconds": statistics.median(later.timing["step_seconds"]),
                "sha256": hashlib.sha256(first.tensor.numpy().tobytes()).hexdigest(),
            }

        sides = self._each(["ours", "locked"], measure, write, [], card=5)
        path.unlink()
        return sides

    def disk(self) -> Sides:
        """H3 with 12 GiB of RAM and 8 GiB of VRAM."""
        path, size, write = self._draft("h3")

        def measure(side: str, server: Server) -> Measurement:
            result, read = _with_reads(server, _sampling(path, side == "ours", replace(size, steps=4)))
            steps = result.timing["step_seconds"]
            times: Measurement = {"seconds": min(steps), "steps": steps, "prompt": result.seconds}
            # A shared disk's rate drifts, so it is taken straight after the steps that it bounds.
            if side == "ours":
                times |= {"disk_bytes_per_second": disk_rate(path), "models": server.stats()["models"]}
            return {**times, "read_bytes": read}

        sides = self._each(["ours"], measure, write, [path], card=8, ram=12)
        ours = sides["ours"]
        steps = ours["models"][0]["steps"]
        ours["compute"] = min(step["seconds"] - step["stall_seconds"] for step in steps)
        # This is what a step streams, less the RAM that the server itself leaves.
        ours["beyond_bytes"] = max(
            0, steps[-1]["ram_bytes"] + steps[-1]["disk_bytes"] - ours["available_bytes"]
        )
        path.unlink()
        return sides

    def experts(self) -> Sides:
        """New text through an encoder and two Wan experts, with 24 GiB of RAM and 12 GiB of VRAM."""
        # No miniature encoder is as wide as Wan's text.
        model: Model = "fp8" if self.scale.tiny else "wan"
        path, size, write_expert = self._draft(model)
        paths = [path.with_stem("first-expert"), path]
        kind, format = next(iter(self.scale.encoders.items()))
        encoder = self.testbed.models.model(kind, format)
        size = replace(size, steps=2)

        def write() -> None:
            write_expert()
            path.rename(paths[0])
            write_expert()

        def prompt(paged: bool, size: Sampling) -> Graph:
            graph = Graph()
            clip = graph.clip(
                encoder, type=self.scale.encoder_type if self.scale.tiny else "mochi", paged=paged
            )
            text = graph.encode(clip, f"a harbour at dawn, {uuid.uuid4().hex}")
            first, second = (graph.model(path.name, paged=paged) for path in paths)
            graph.record(graph.sample(second, size, text, latent=graph.sample_timed(first, size, text)))
            return graph

        def measure(side: str, server: Server) -> Measurement:
            paged = side == "ours"
            clips = {"short": size, "usual": replace(size, frames=size.frames and _USUAL_FRAMES)}
            measurement: Measurement = {"first": server.run(prompt(paged, size), _TIMEOUT).seconds}
            for clip, own in clips.items():
                result, read = _with_reads(server, prompt(paged, own))
                measurement |= {clip: result.seconds, f"{clip}_read_bytes": read}
            if paged:  # The host may drop the other models during the prompts below.
                measurement["models"] = server.stats()["models"]
            # Any step of those prompts may have waited for the disk. The last expert by itself does not.
            for clip, own in clips.items():
                alone = server.run(_sampling(path, paged, replace(own, steps=3)), _TIMEOUT)
                compute = 2 * own.steps * min(alone.timing["step_seconds"])
                measurement[f"{clip}_outside"] = measurement[clip] - compute
            return measurement

        files = [*paths, self.testbed.models.path(kind, format)]
        sides = self._each(["ours"], measure, write, files, card=12, ram=24)
        for file in files:
            file.unlink()
        return sides

    def _draft(self, model: Model) -> tuple[Path, Sampling, Callable[[], None]]:
        models, recipe = self.testbed.models, (self.scale.architecture(model), RECIPES[model].format)
        return models.path(*recipe), SAMPLING[recipe[0]], models.draft(*recipe)

    def _each(
        self,
        ours: list[str],
        measure: Callable[[str, Server], Measurement],
        write: Callable[[], None],
        cold: list[Path],
        card: int,
        ram: int | None = None,
    ) -> Sides:
        """The servers start side by side while the files are written, and each is stopped once measured."""
        ballast = Card() if self.testbed.on_gpu else None
        sides: Sides = {}
        with ExitStack() as stack:
            servers = {side: stack.enter_context(self._server(side, ram)) for side in ours + self.stock_sides}
            write()
            for server in servers.values():
                server.wait_ready()
            if ballast:
                ballast.admit(list(servers))
            for side, server in servers.items():
                if ballast:
                    ballast.resize(side, card)
                    stack.callback(ballast.resize, side, None)
                    time.sleep(STOCK_POLL_SECONDS * (side in STOCK))
                for path in cold:
                    chill(path)
                try:
                    sides[side] = measure(side, server)
                    sides[side]["available_bytes"] = server.get("/system_stats")["system"]["ram_free"]
                except (PromptError, ServerGoneError) as error:
                    if side in ours:
                        raise
                    sides[side] = {"error": str(error)}
                finally:
                    self.log.write(f"==== {side}\n{server.log()}\n")
                print(side, {key: each for key, each in sides[side].items() if key != "models"}, flush=True)
                server.stop()
                if ballast:
                    ballast.held_by(side)
        return sides

    @contextmanager
    def _server(self, side: str, ram_gib: int | None) -> Iterator[Server]:
        """Started, but not yet ready."""
        name = f"{side}-{uuid.uuid4().hex[:8]}"
        with ExitStack() as stack:
            options: dict[str, Any] = {"args": STOCK.get(side, []), "pack": None if side in STOCK else PACK}
            if ram_gib and self.parent_group:
                group = self.parent_group / f"paged-quant-{name}"
                options["env"] = stack.enter_context(limited_ram(group, ram_gib * GIB))
            server = self.testbed.server(name, **options)
            stack.callback(server.stop)
            server.start()
            yield server


def _sampling(path: Path, paged: bool, size: Sampling) -> Graph:
    graph = Graph()
    graph.record(graph.sample_timed(graph.model(path.name, paged=paged), size))
    return graph


def _with_reads(server: Server, graph: Graph) -> tuple[Result, int]:
    """Also gives the bytes that the server had from the disk meanwhile."""
    process = psutil.Process(server.pid)
    before = process.io_counters().read_bytes
    return server.run(graph, _TIMEOUT), process.io_counters().read_bytes - before
