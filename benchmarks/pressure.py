"""Puts one server on an 8 GiB card through what runs pagers out of memory, under both of torch's allocators.

A stage that fails is tried with the stock loader too: it counts against us only if stock finishes it.
"""

from __future__ import annotations

import argparse
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import checkout  # noqa: F401
import torch
from suite.workloads import FULL, TINY

from paged_quant.harness import (
    Graph,
    Link,
    PromptError,
    Result,
    Sampling,
    Server,
    ServerGoneError,
    newest_entry,
)
from paged_quant.harness.card import GIB, Card
from paged_quant.harness.testbed import temporary_testbed

ALLOCATORS = {"async": "--cuda-malloc", "native": "--disable-cuda-malloc"}


class BrokenPromise(Exception):
    """A stage finished, but not as the pack promises."""


class Neighbour(threading.Thread):
    """Another program that wants 2 GiB. The card is full, so it takes each piece as it comes free."""

    PIECE = 64 * 2**20

    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[torch.Tensor] = []
        self._leaving = threading.Event()

    def run(self) -> None:
        while torch.cuda.is_available() and len(self.pieces) * self.PIECE < 2 * GIB:
            try:
                self.pieces.append(torch.empty(self.PIECE, dtype=torch.uint8, device="cuda"))
            except torch.OutOfMemoryError:
                if self._leaving.wait(0.02):
                    return

    def leave(self) -> float:
        """Gives its memory back, and returns how many GiB it had."""
        self._leaving.set()
        if self.is_alive():
            self.join()
        taken = len(self.pieces) * self.PIECE / GIB
        self.pieces.clear()
        torch.cuda.empty_cache()
        return taken


@dataclass
class Scenario:
    """Each stage takes whether to use our loader, and returns a remark or nothing."""

    server: Server
    model: str
    other_model: str
    vae: str
    size: Sampling
    floor_gib: float
    first_latent: torch.Tensor | None = None
    first_resident: int = 0

    def stages(self) -> dict[str, Callable[[bool], str | None]]:
        return {
            "1024 px": self.plain,
            "2048 px": lambda paged: self.resized(
                paged, width=2 * self.size.width, height=2 * self.size.height
            ),
            "batch 4": lambda paged: self.resized(paged, batch=4),
            "VAE decode": self.decode,
            "another program takes 2 GiB": self.crowded,
            "1024 px again": self.plain,
            "two models in turn": self.two_models,
            "a floor under another model": lambda paged: self.defended(paged, keep_gb=self.floor_gib),
            "high priority under another model": lambda paged: self.defended(
                paged, gb=1.5 * self.floor_gib, priority="high"
            ),
        }

    def _graph(self, paged: bool, **changes: int) -> tuple[Graph, Link]:
        graph = Graph()
        return graph, graph.sample(graph.model(self.model, paged=paged), replace(self.size, **changes))

    def _run(self, graph: Graph, output: Link) -> Result:
        graph.record(output)
        return self.server.run(graph, 90)

    def _resident(self) -> int:
        return int(newest_entry(self.server.stats(), self.model)["resident_bytes"])

    def plain(self, paged: bool) -> str | None:
        latent = self._run(*self._graph(paged, steps=4)).tensor
        if not paged:
            return None
        resident = self._resident()
        if self.first_latent is None:
            self.first_latent, self.first_resident = latent, resident
        remark = f"{resident / GIB:.2f} GiB resident"
        if not torch.equal(latent, self.first_latent):
            raise BrokenPromise("the latent has other bits than at first")
        if resident < 0.9 * self.first_resident:
            raise BrokenPromise(f"residency did not come back: {remark}")
        return remark

    def resized(self, paged: bool, **changes: int) -> None:
        self._run(*self._graph(paged, **changes))

    def decode(self, paged: bool) -> None:
        graph, latent = self._graph(paged)
        self._run(graph, graph.decode(latent, self.vae))

    def crowded(self, paged: bool) -> str:
        graph, latent = self._graph(paged, steps=16)
        graph.record(latent)
        neighbour = Neighbour()
        try:
            self.server.run(graph, 90, during=(latent, neighbour.start))
        finally:
            taken = neighbour.leave()
        return f"it got {taken:.2f} GiB"

    def _hand_over(self, graph: Graph, latent: Link, model: Link) -> Link:
        second = graph.sample(model, self.size)
        graph.nodes[second.node]["inputs"] |= {"latent_image": latent, "denoise": 0.5}
        return second

    def two_models(self, paged: bool) -> None:
        graph, latent = self._graph(paged)
        latent = self._hand_over(graph, latent, graph.model(self.other_model, paged=paged))
        self._run(graph, self._hand_over(graph, latent, graph.model(self.model, paged=paged)))

    def defended(self, paged: bool, **limits: Any) -> str | None:
        """The first model keeps `floor_gib` while a second one that wants the whole card runs."""
        if not paged:
            self.two_models(paged)
            return None
        graph = Graph()
        latent = graph.sample(graph.watermark(graph.model(self.model), **limits), self.size)
        self._run(graph, self._hand_over(graph, latent, graph.model(self.other_model)))
        remark = f"{self._resident() / GIB:.2f} GiB kept, at least {self.floor_gib:.2f} promised"
        if self._resident() < self.floor_gib * GIB:
            raise BrokenPromise(remark)
        return remark


def attempt(scenario: Scenario, stage: Callable[[bool], str | None]) -> tuple[bool, str]:
    """Whether the stage passed, and what to say of it."""
    try:
        return True, stage(True) or "finished"
    except BrokenPromise as broken:
        return False, str(broken)
    except PromptError as ours:
        scenario.server.free()
        try:
            stage(False)
        except PromptError as stock:
            return True, f"neither finishes. Ours: {ours.message}\nStock: {stock.message}"
        finally:
            scenario.server.free()
        return False, f"stock finishes, and we do not: {ours}"


def play(allocator: str, scenario: Scenario) -> bool:
    all_passed = True
    for name, stage in scenario.stages().items():
        start = time.monotonic()
        try:
            passed, remark = attempt(scenario, stage)
        except ServerGoneError as error:
            print(f"FAILED {allocator}, {name}: {error}\n{scenario.server.log()[-4000:]}")
            return False
        verdict = "ok" if passed else "FAILED"
        print(f"{verdict} {allocator}, {name} ({time.monotonic() - start:.1f} s): {remark}", flush=True)
        all_passed &= passed
    return all_passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--allocators", nargs="+", choices=list(ALLOCATORS), default=list(ALLOCATORS))
    parser.add_argument("--card", type=float, default=8, metavar="GIB", help="default: %(default)s")
    parser.add_argument("--tiny", action="store_true", help="miniature models, to try the script itself")
    parser.add_argument("--scratch", type=Path, help="for the generated model, 12 GB")
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        sys.exit("Found no CUDA device. Add --tiny to try the script on the CPU.")
    scale, passed = TINY if args.tiny else FULL, True

    with temporary_testbed(args.scratch) as testbed, ExitStack() as servers_up:
        card = Card() if testbed.on_gpu else None
        env = testbed.small_pages if args.tiny else {}
        servers = {name: testbed.server(name, args=[ALLOCATORS[name]], env=env) for name in args.allocators}
        for server in servers.values():
            servers_up.callback(server.stop)
            server.start()
        model, vae = testbed.models.model(scale.flux, "fp8"), testbed.models.model("vae_flux")
        # To a server, a second name is a second model; a link spares writing another 12 GB.
        path = testbed.models.path(scale.flux, "fp8")
        other = path.with_name("other.safetensors")
        other.hardlink_to(path)
        for server in servers.values():
            server.wait_ready()
            server.check_pack()
        if card:
            card.admit(list(servers))
        for name, server in servers.items():
            if card:
                card.resize(name, args.card)
            floor_gib = path.stat().st_size / GIB / 8
            passed &= play(name, Scenario(server, model, other.name, vae, scale.picture, floor_gib))
            server.stop()
            if card:
                card.held_by(name)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
