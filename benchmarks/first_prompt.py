"""Times a new server's first prompt of four steps: stock, and ours with an empty and a full kernel cache."""

from __future__ import annotations

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import checkout  # noqa: F401
from suite.arguments import parse_run
from suite.cases import Model
from suite.workloads import ADA, FULL, RECIPES, SLICE_MULTIPROCESSORS, TINY

from paged_quant.harness import SAMPLING, Graph, Server
from paged_quant.harness.launcher import PACK
from paged_quant.harness.testbed import Testbed, temporary_testbed

STEPS = 4
#: In running order. The full cache is the one that the side before it has filled.
SIDES = ("empty", "full", "stock")


class Text(NamedTuple):
    encoders: dict[str, str]  # architecture: format
    type: str


TEXTS: dict[Model, Text | None] = {
    "fp8": Text(dict(FULL.encoders), FULL.encoder_type),
    "z_image": Text({"qwen3_4b": "bf16"}, "lumina2"),
    "krea2": None,  # with no text to encode, nothing hides the compiling
}


class Prompt:
    def __init__(self, testbed: Testbed, model: Model, args: argparse.Namespace) -> None:
        self._models, self._format = testbed.models, RECIPES[model].format
        self._architecture = (TINY if args.tiny else FULL).architecture(model)
        self._multiprocessors = 0 if args.whole else SLICE_MULTIPROCESSORS
        self._text = TEXTS[model]
        if args.tiny and self._text:
            self._text = Text(dict(TINY.encoders), TINY.encoder_type)

    def write(self) -> None:
        for encoder in self._text.encoders.items() if self._text else ():
            self._models.model(*encoder)
        self._models.model("vae_flux")

    def write_model(self) -> None:
        self._models.draft(self._architecture, self._format)()

    def graph(self, paged: bool) -> Graph:
        graph, positive = Graph(), None
        if self._text:
            names = [self._models.path(*encoder).name for encoder in self._text.encoders.items()]
            positive = graph.encode(
                graph.clip(*names, type=self._text.type, paged=paged), "a lighthouse at dusk"
            )
        model = graph.model(self._models.path(self._architecture, self._format).name, paged=paged)
        # The host runs a loader first that is two nodes from an output. In a usual workflow it is not.
        model = graph.rerun(model)
        size = replace(SAMPLING[self._architecture], steps=STEPS)
        latent = graph.sample_timed(model, size, positive, multiprocessors=self._multiprocessors)
        graph.record(graph.decode(latent, self._models.path("vae_flux").name) if self._text else latent)
        return graph


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=TEXTS, default=["fp8", "z_image"], help="(default: %(default)s)")
    add("--whole", action="store_true", help="the whole card and its own kernels, not the slice and mma")
    add("--cores", type=int, help="keep the servers to this many cores, as on a smaller machine")
    return parse_run(parser, "first_prompt", "for the generated models: 32 GB, and 13 GB more for krea2")


def measure(server: Server, prompt: Prompt, cache: Path | None, args: argparse.Namespace) -> dict[str, Any]:
    """`cache` is None for stock. All times are in seconds, and those that end in "at" count from queueing."""
    setting = Graph()
    if cache is None or args.whole:
        setting.add("ProbeIdle", nonce="")
    else:
        setting.plan_for(SLICE_MULTIPROCESSORS, ADA)
    server.run(setting)
    for thread in os.listdir(f"/proc/{server.pid}/task") if args.cores else ():
        os.sched_setaffinity(int(thread), sorted(os.sched_getaffinity(0))[: args.cores])
    result = server.run(prompt.graph(paged=cache is not None))
    if not result.tensor.isfinite().all():
        raise ArithmeticError("The output is not finite.")
    first, end = result.timing["loading_step_seconds"], result.timing["first_step_at"] - result.queued_at
    written = (
        {entry.name: entry.stat().st_mtime - result.queued_at for entry in cache.glob("*.bin")}
        if cache
        else {}
    )
    return {
        "seconds": result.seconds,
        "sampling_at": end - first,
        "steps": [first, *result.timing["step_seconds"]],
        "compiled_at": {
            name: round(time, 2)
            for name, time in sorted(written.items(), key=lambda item: item[1])
            if time > 0 and not name.startswith("foreseen")
        },
    }


def row(model: str, side: str, found: dict[str, Any]) -> str:
    steps, times = ", ".join(f"{step:.2f}" for step in found["steps"]), found["compiled_at"].values()
    compiled = f"{len(times)}, the last at {max(times):.2f}" if times else ""
    return (
        f"| {model} | {side} | {found['seconds']:.2f} | {found['sampling_at']:.2f} | {steps} | {compiled} |"
    )


def run(
    testbed: Testbed, args: argparse.Namespace, servers: dict[tuple[Model, str], Server]
) -> dict[str, Any]:
    prompts = {model: Prompt(testbed, model, args) for model in args.only}
    caches = {model: testbed.models.root.parent / f"kernels-{model}" for model in prompts}
    # A prompt that does not count comes first, so that no side pays for reading CUDA's libraries from disk.
    cases = [(args.only[0], "warm-up"), *((model, side) for model in prompts for side in SIDES)]
    for model, side in cases:
        pack = PACK if side in ("empty", "full") else None
        env = {"PAGED_QUANT_CACHE": str(caches[model])}
        servers[model, side] = testbed.server(f"{model}-{side}", pack=pack, env=env)
    for server in servers.values() if testbed.on_gpu else ():  # A small machine holds one at a time.
        server.start()
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(prompt.write_model) for prompt in prompts.values()]
        for prompt in prompts.values():
            prompt.write()
        for writer in writers:
            writer.result()
    os.sync()  # While the files are written back, the side that goes first would be slowed.
    for server in servers.values() if testbed.on_gpu else ():
        server.wait_ready()

    results: dict[str, Any] = {}
    print("| Model | Side | Prompt, s | Sampling begins at | Steps | Kernels compiled |\n" + "|---" * 6 + "|")
    for (model, side), server in servers.items():
        if not server.running:
            server.start()
            server.wait_ready()
        found = measure(server, prompts[model], caches[model] if side in ("empty", "full") else None, args)
        server.stop()
        if side in SIDES:
            results[f"{model} {side}"] = found
            print(row(model, side, found), flush=True)
            (args.out / "results.json").write_text(json.dumps(results, indent=1))
    return results


def main() -> int:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    servers: dict[tuple[Model, str], Server] = {}
    with temporary_testbed(args.scratch) as testbed:
        try:
            results = run(testbed, args, servers)
        finally:
            for server in servers.values():
                server.stop()
            logs = (
                f"==== {each.base.name}\n{each.log()}" for each in servers.values() if each.log_path.exists()
            )
            (args.out / "servers.log").write_text("\n".join(logs), encoding="utf-8")
    for model in args.only:
        ours, stock = (results[f"{model} {side}"]["seconds"] for side in ("empty", "stock"))
        print(f"{model}: with an empty cache, the prompt takes {ours / stock:.2f} times as long as stock's")
    return 0


if __name__ == "__main__":
    sys.exit(main())
