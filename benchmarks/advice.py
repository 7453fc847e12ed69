"""Brings about each limit that the panel can name, does what its sentence says, and times both runs.

    python benchmarks/advice.py [CASE ...]

It exits with 1 if a sentence names another limit, or if following it does not help. On the CPU there is no
link and no kernel, so only the disk's sentence and Prioritize's first half are tried.
"""

from __future__ import annotations

import argparse
import re
import statistics
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import checkout  # noqa: F401
import safetensors.torch
import torch
from suite.workloads import SLICE_MULTIPROCESSORS

from paged_quant.harness import Graph, Link, PromptError, Sampling, Server
from paged_quant.harness.card import GIB
from paged_quant.harness.machine import chill
from paged_quant.harness.tensor_file import write_tensors
from paged_quant.harness.testbed import Testbed, temporary_testbed

SINGLE_BLOCKS = 12
# A step that is not this much faster may only have been luckier.
CLEAR_GAIN = 1.1
# Room for the host's reserve, the activations and the ring, and for little of a second model.
BESIDE_ONE_MODEL = 3 * GIB // 2
PINS = "comfy.model_management:MAX_PINNED_MEMORY"
RAM_FOR_FILES = ".nodes.host.memory:HostSurroundings.lock_budget._ram"

Json = dict[str, Any]


class Run(NamedTuple):
    limit: str
    text: str
    seconds: float


class Bench:
    def __init__(self, testbed: Testbed) -> None:
        self.on_gpu = testbed.on_gpu
        self.size = (
            Sampling(768, 768, steps=4, context_dim=4096) if self.on_gpu else Sampling(16, 16, steps=4)
        )
        self.first, self.second = _write_models(testbed)
        self.in_fp8 = testbed.models.model("flux_shallow", "fp8") if self.on_gpu else ""
        self.failures = 0

    def check(self, holds: bool, claim: str) -> None:
        print(f"  {'ok' if holds else 'FAILED':<7}{claim}", flush=True)
        self.failures += not holds

    def run(self, server: Server, graph: Graph) -> Run:
        result = server.run(graph)
        (snapshot,), seconds = result.ui("vbar_stats"), statistics.median(result.timing["step_seconds"][-2:])
        print(f"  {1e3 * seconds:.1f} ms a step. {snapshot['advice']['text']}", flush=True)
        print(f"    {_residence(snapshot['models'])}", flush=True)
        return Run(**snapshot["advice"], seconds=seconds)

    def follow(self, server: Server, build: Callable[[Graph], Link], limit: str, words: str) -> None:
        """Runs a workflow, sets the input that the sentence names, and runs it again."""

        def workflow() -> Graph:
            graph = Graph()
            graph.stats(build(graph))
            return graph

        if limit == "link":  # RAM is locked in the background, which takes as long as many such steps.
            server.run(workflow())
        before = self.run(server, workflow())
        told = re.search(r"(?:Raise|[Ss]et) (\w+) to ([\w.]+) on [^(]+\(node (\w+)\)", before.text)
        self.check(before.limit == limit and words in before.text and bool(told), f"it names the {limit}")
        if told:
            setting, value, node = told.groups()
            graph = workflow()
            graph.nodes[node]["inputs"][setting] = float(value) if setting.endswith("_gb") else value
            after = self.run(server, graph)
            gain = before.seconds / after.seconds
            self.check(gain > CLEAR_GAIN, f"with {setting} at {value}, a step is {gain:.2f} times as fast")
            self.check(after.limit == "nothing", "and nothing but compute limits it")

    def capped(self, graph: Graph, path: Path, steps: int = 4) -> Link:
        model = graph.watermark(graph.model(path.name), gb=0)
        return graph.sample_timed(model, replace(self.size, steps=steps))


def _write_models(testbed: Testbed) -> tuple[Path, Path]:
    """Two files of a Flux of many blocks. In bf16, copying a block takes longer than its Python."""
    source = testbed.models.root / "diffusion_models"
    source /= testbed.models.model("flux_shallow" if testbed.on_gpu else "flux_tiny", "bf16")
    tensors = safetensors.torch.load_file(source)
    block = {key: value for key, value in tensors.items() if key.startswith("single_blocks.0.")}
    for number in range(1, SINGLE_BLOCKS):
        tensors |= {key.replace(".0.", f".{number}.", 1): value for key, value in block.items()}
    paths = source.with_name("first.safetensors"), source.with_name("second.safetensors")
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda path: write_tensors(path, tensors, {}), paths))
    return paths


def _residence(models: list[Json]) -> str:
    sizes = (
        f"{model['name']} {model['resident_bytes'] / GIB:.2f} of {model['total_bytes'] / GIB:.2f} GiB"
        for model in sorted(models, key=lambda model: model["place"])
    )
    return f"resident, in the order of the line: {', '.join(sizes)}"


@contextmanager
def _card_for_one(model: Path) -> Iterator[None]:
    """To the server, this process is another program on the card."""
    free_bytes = model.stat().st_size + BESIDE_ONE_MODEL
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - free_bytes, dtype=torch.uint8, device="cuda")
    try:
        yield
    finally:
        del ballast
        torch.cuda.empty_cache()


@contextmanager
def _none_of(server: Server, limit: str) -> Iterator[None]:
    """Sets one of the server's limits to 0, since a large machine cannot be made short of RAM in seconds."""

    def run(node: str, **inputs: Any) -> None:
        server.run({"1": {"class_type": node, "inputs": {"nonce": uuid.uuid4().hex, **inputs}}})
        server.free()

    run("ProbeSetNumber", name=limit, value=0)
    try:
        yield
    finally:
        run("ProbeRestore")


def _prioritize(bench: Bench, server: Server) -> None:
    """Two models take turns in one node. The button is pressed for the one that is last in line."""
    graph = Graph()
    positive, negative = (graph.model(path.name) for path in (bench.first, bench.second))
    texts = {side: graph.conditioning(bench.size, seed) for seed, side in enumerate(("positive", "negative"))}
    latent = graph.add(
        "SamplerCustomAdvanced",
        guider=graph.add("DualModelGuider", model=positive, model_negative=negative, cfg=2.0, **texts),
        noise=graph.add("RandomNoise", noise_seed=1),
        sampler=graph.add("KSamplerSelect", sampler_name="euler"),
        sigmas=graph.add("BasicScheduler", model=positive, scheduler="simple", steps=5000, denoise=1.0),
        latent_image=graph.empty_latent(bench.size),
    )
    graph.stats(latent)

    def after_steps(prompt_id: str, count: int) -> list[Json]:
        """Both models, the first in line first."""
        while not server.get(f"/history/{prompt_id}"):
            models = sorted(server.stats()["models"], key=lambda model: model["place"])
            if len(models) == 2 and all(m["steps"] and m["steps"][-1]["index"] >= count for m in models):
                print(f"  {_residence(models)}", flush=True)
                return models
            time.sleep(0.1)
        server.wait(prompt_id)
        raise RuntimeError("The prompt ended before its models had stepped.")

    with _card_for_one(bench.first) if bench.on_gpu else nullcontext():
        prompt_id = server.queue(graph)
        try:
            _, last = after_steps(prompt_id, 12)
            server.post(f"/paged_quant/prioritize/{last['id']}", {})
            first, other = after_steps(prompt_id, last["steps"][-1]["index"] + 24)
        finally:
            server.interrupt()
    bench.check(first["id"] == last["id"], "the model is first in line")
    if bench.on_gpu:
        bench.check(not all(last["pages"]), "it was streaming")
        bench.check(
            first["resident_bytes"] > max(last["resident_bytes"], other["resident_bytes"]), "it has the pages"
        )
        before, after = (statistics.median(s["seconds"] for s in m["steps"][-5:]) for m in (last, first))
        bench.check(before / after > CLEAR_GAIN, f"its step is {before / after:.2f} times as fast")


def _disk(bench: Bench, server: Server) -> None:
    with _none_of(server, RAM_FOR_FILES):
        chill(bench.second)
        bench.follow(server, lambda graph: bench.capped(graph, bench.second), "disk", "from disk")


def _link(bench: Bench, server: Server) -> None:
    bench.follow(server, lambda graph: bench.capped(graph, bench.first, steps=16), "link", "from RAM.")


def _kernel(bench: Bench, server: Server) -> None:
    def in_torch(graph: Graph) -> Link:
        # On the whole card, a step would wait for Python whichever kernels it had.
        model = graph.model(bench.in_fp8, kernels="torch")
        return graph.sample_timed(model, bench.size, multiprocessors=SLICE_MULTIPROCESSORS)

    bench.follow(server, in_torch, "kernel", "plain torch")


def _unlocked(bench: Bench, server: Server) -> None:
    with _none_of(server, PINS):
        bench.follow(server, lambda graph: bench.capped(graph, bench.first), "disk", "not locked")


def _floor(bench: Bench, server: Server) -> None:
    def after_a_floor(graph: Graph) -> Link:
        keeper = graph.watermark(graph.model(bench.first.name), keep_gb=64)
        latent = graph.sample(keeper, replace(bench.size, steps=2))
        timed = graph.sample_timed(graph.model(bench.second.name), replace(bench.size, steps=16))
        graph.nodes[timed.node]["inputs"]["latent_image"] = latent
        return timed

    with _card_for_one(bench.first):
        bench.follow(server, after_a_floor, "link", "keep_gb")


# The first also compiles the kernels. The disk is last, since it drops a file from the system's cache.
CASES = {
    "link": _link,
    "kernel": _kernel,
    "unlocked": _unlocked,
    "floor": _floor,
    "prioritize": _prioritize,
    "disk": _disk,
}
ON_THE_CPU = ("prioritize", "disk")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"some of: {', '.join(CASES)}")
    chosen, began = parser.parse_args().cases, time.monotonic()
    possible = list(CASES if torch.cuda.is_available() else ON_THE_CPU)
    if set(chosen) - set(possible):
        parser.error(f"on this machine, the cases are: {', '.join(possible)}")
    with temporary_testbed() as testbed, ExitStack() as stack:
        server = testbed.server("advice", env={} if testbed.on_gpu else testbed.small_pages)
        server.start()
        stack.callback(server.stop)
        bench = Bench(testbed)
        server.wait_ready()
        for name in chosen or possible:
            print(f"{name}, after {time.monotonic() - began:.0f} s", flush=True)
            try:
                CASES[name](bench, server)
            except PromptError as error:
                bench.check(False, f"its prompts run. {error}")
            server.free()
    print(f"{bench.failures} checks failed, in {time.monotonic() - began:.0f} s.")
    return int(bench.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
