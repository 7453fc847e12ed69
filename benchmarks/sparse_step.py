"""Times a sparse step of H3 on the slice with mma, beside stock with and without its sparse kernel."""

from __future__ import annotations

import argparse
import json
import os
import sys
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import checkout  # noqa: F401
from suite.arguments import parse_run
from suite.workloads import ADA, SLICE_MULTIPROCESSORS

from paged_quant.harness import SAMPLING, Graph, Sampling, Server, newest_entry
from paged_quant.harness.launcher import PACK
from paged_quant.harness.testbed import started, temporary_testbed

_FORMAT = "int8_convrot"
_CLIP = "h3_cut", replace(SAMPLING["h3"], width=1344, height=768)
_TINY_CLIP = "h3_tiny", replace(SAMPLING["h3_tiny"], width=1024, height=768)
_OURS = "Ours, sparse"
_SECONDS_FOR_A_SIDE = 90


class Side(NamedTuple):
    server: str
    #: Our loader's input, or None for stock's loader.
    attention: str | None = None
    #: Whether comfy-kitchen's sparse kernel takes q, k and v in chunks, or None without that kernel.
    chunked: bool | None = None


# A kernel's fault ends its server, so each server has the less tried side last.
_SIDES = {
    "Ours, dense": Side("ours", "auto"),
    _OURS: Side("ours", "sparse"),
    "Stock": Side("stock"),
    "Stock, `sol_attn`": Side("kitchen", chunked=False),
    "Stock, `sol_attn_chunked`": Side("kitchen", chunked=True),
}


def measure(server: Server, side: Side, name: str, size: Sampling, multiprocessors: int) -> dict[str, Any]:
    graph = Graph()
    model = graph.model(name, attention=side.attention) if side.attention else graph.model(name, paged=False)
    if side.chunked is not None:
        model = graph.add("ProbeKitchenSparse", model=model, chunked=side.chunked)
    # Of four steps, only the first is dense. It is not timed, and the second compiles the sparse kernels.
    is_sparse = side.attention == "sparse"
    size = replace(size, steps=4 if is_sparse else 3)
    graph.record(graph.sample_timed(model, size, multiprocessors=multiprocessors, trace=is_sparse))
    result = server.run(graph, _SECONDS_FOR_A_SIDE)
    if not result.tensor.isfinite().all():
        raise ArithmeticError("The output is not finite.")
    rows = newest_entry(server.stats(), name)["attention"] if side.attention else []
    density = max((row["density"] for row in rows if row["density"] is not None), default=None)
    if is_sparse and density is None:
        raise LookupError(f"No layer was sparse: {rows}")
    peaks = result.timing["memory"]["first_and_later_peaks"]
    return {
        "seconds": min(result.timing["step_seconds"]),
        "step_seconds": result.timing["step_seconds"],
        "activation_bytes": peaks[-1] if peaks else None,
        "density": density,
        "kernels": sorted({row["kernel"] for row in rows if not row["reason"]}),
        "trace": result.timing["kernels"] if is_sparse else None,
    }


def prepare(ours: Server, args: argparse.Namespace, multiprocessors: int) -> None:
    graph, nonce = Graph(), uuid.uuid4().hex
    if not args.whole_card:
        graph.plan_for(multiprocessors, ADA)
    if args.tiny:
        graph.add(
            "ProbeSetNumber", name=".nodes.host.attention.sparse:FEWEST_TOKENS", value=1024, nonce=nonce
        )
    graph.add("ProbeIdle", nonce=nonce)
    ours.run(graph)


def table(found: dict[str, dict[str, Any]]) -> str:
    lines = [
        "| H3 | Step, ms | Over our sparse step | Activations, MiB | Density | Our kernels |",
        "|---" * 6 + "|",
    ]
    for title, own in found.items():
        cells = [
            f"{1000 * own['seconds']:.1f}",
            f"{own['seconds'] / found[_OURS]['seconds']:.2f}" if _OURS in found else "",
            f"{own['activation_bytes'] >> 20}" if own["activation_bytes"] else "",
            f"{own['density']:.1%}" if own["density"] else "",
            ", ".join(own["kernels"]),
        ]
        lines.append(f"| {' | '.join([title, *cells])} |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kitchen", type=Path, help="a folder with a comfy-kitchen that has sol_attn")
    parser.add_argument("--whole-card", action="store_true", help="all of the card, and its own kernels")
    parser.add_argument("--only", nargs="+", choices=("ours", "stock", "kitchen"), help="servers to run")
    args = parse_run(parser, "sparse_step", "for the generated model")
    args.out.mkdir(parents=True, exist_ok=True)
    architecture, size = _TINY_CLIP if args.tiny else _CLIP
    path = os.pathsep.join(
        filter(None, [args.kitchen and str(args.kitchen.resolve()), os.getenv("PYTHONPATH")])
    )
    installed = {
        "ours": {"pack": PACK},
        "stock": {"pack": None},
        "kitchen": {"pack": None, "env": {"PYTHONPATH": path}},
    }
    found, failures = dict[str, dict[str, Any]](), 0
    with temporary_testbed(args.scratch) as testbed:
        servers = {name: testbed.server(name, **installed[name]) for name in args.only or installed}
        multiprocessors = SLICE_MULTIPROCESSORS * (testbed.on_gpu and not args.whole_card)
        with started(servers, args.out):
            testbed.models.draft(architecture, _FORMAT)()
            name = testbed.models.path(architecture, _FORMAT).name
            for title, side in _SIDES.items():
                if side.server not in servers or (side.chunked and not testbed.on_gpu):
                    continue
                try:
                    (server := servers[side.server]).wait_ready()
                    if side.attention:
                        prepare(server, args, multiprocessors)
                    found[title] = measure(server, side, name, size, multiprocessors)
                except Exception as error:  # The other sides' figures are still worth having.
                    failures += 1
                    print(f"{title} failed: {error}", flush=True)
                    continue
                print(f"{title}: {found[title]['seconds']:.3f} s", flush=True)
                (args.out / "results.json").write_text(json.dumps(found))
    print(table(found))
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
