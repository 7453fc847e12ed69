"""Holds the ratio that `paged-quant compare` reports against the one from the benchmark's own step clock."""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import checkout  # noqa: F401
import torch

from paged_quant.harness import SAMPLING, Graph, Sampling, Server
from paged_quant.harness.launcher import PACK
from paged_quant.harness.testbed import temporary_testbed

TOLERANCE = 0.1
# The first prompt only loads the model and compiles its kernels.
WARM_UP_STEPS = 3


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="z_image", choices=SAMPLING, metavar="NAME", help="(default: %(default)s)")
    add("--format", default="int8_convrot", help="(default: %(default)s)")
    add("--steps", type=int, default=24, help="at least 2 (default: %(default)s)")
    add("--tiny", action="store_true", help="a miniature model, to try the benchmark itself; needs no GPU")
    args = parser.parse_args()
    if args.tiny:
        args.model = "z_image_tiny"
    elif not torch.cuda.is_available():
        parser.error("found no CUDA device; add --tiny to try the benchmark on the CPU")
    return args


def step_seconds(server: Server, name: str, size: Sampling, paged: bool) -> float:
    """The median step of a second prompt, on a server that does nothing else."""
    for steps in (WARM_UP_STEPS, size.steps):
        graph = Graph()
        graph.sample_timed(graph.model(name, paged=paged), replace(size, steps=steps))
        timing = server.run(graph).timing
    return float(statistics.median(timing["step_seconds"]))


def compared(server: Server, name: str, size: Sampling) -> Any:
    graph, workflow = Graph(), server.base / "workflow.json"
    graph.record(graph.sample(graph.model(name, paged=False), size))
    workflow.write_text(json.dumps(graph.nodes))
    command = [sys.executable, str(PACK), "compare", str(workflow), "--server", server.url, "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode or not (state := json.loads(done.stdout))["sides"][1]["ratio"]:
        raise SystemExit(f"A side failed. The server's log ends:\n{server.log()[-6000:]}")
    return state


def main() -> int:
    args, began = parse_arguments(), time.monotonic()
    size = replace(SAMPLING[args.model], steps=args.steps)
    with temporary_testbed() as testbed, ExitStack() as stack:
        stock, ours = testbed.server("stock", pack=None), testbed.server("ours")
        for server in (stock, ours):
            stack.callback(server.stop)
            server.start()
        testbed.models.draft(args.model, args.format)()
        name = testbed.models.path(args.model, args.format).name
        for server in (stock, ours):
            server.wait_ready()
        steps = [step_seconds(stock, name, size, paged=False)]
        stock.stop()
        steps.append(step_seconds(ours, name, size, paged=True))
        state = compared(ours, name, size)

    print(state["report"], end="\n\n")
    for side, step in zip(state["sides"], steps, strict=True):
        runs = ", ".join(f"{seconds / size.steps * 1000:.1f}" for seconds in side["next"]["all_seconds"])
        print(f"{side['label']}, ms a step: {step * 1000:.1f} in the benchmark, {runs} in the comparison")
    expected, found = steps[0] / steps[1], state["sides"][1]["ratio"]
    print(
        f"Ratio: {expected:.3f} in the benchmark, {found:.3f} in the comparison ({found / expected - 1:+.1%})"
    )
    print(f"This took {time.monotonic() - began:.0f} s.")
    return int(abs(found / expected - 1) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
