"""Times what should cost nothing, on the slice with mma: a request for int8 attention, and a file in fp8."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import checkout  # noqa: F401
import torch
from suite.arguments import parse_run
from suite.workloads import ADA, SLICE_MULTIPROCESSORS

from paged_quant.harness import SAMPLING, Graph, Sampling, Server, newest_entry
from paged_quant.harness.graph import Link
from paged_quant.harness.launcher import PACK
from paged_quant.harness.testbed import Testbed, started, temporary_testbed

_INT8 = "int8_convrot"
_ASKS = torch.tensor(list(json.dumps({"attention": "comfy_kitchen_int8"}).encode()), dtype=torch.uint8)


class Model(NamedTuple):
    architecture: str
    size: Sampling


#: The clip is long enough to go in pieces.
_CLIP = Model("h3_cut", replace(SAMPLING["h3"], width=1344, height=768, steps=3))
_PICTURE = Model("krea2_cut", replace(SAMPLING["krea2"], steps=5))
_TINY_CLIP = Model("h3_tiny", replace(SAMPLING["h3_tiny"], width=1024, height=768, steps=2))
_TINY_PICTURE = Model("krea2_tiny", replace(SAMPLING["krea2_tiny"], steps=3))

Change = Callable[[Graph, Link], Link]


def _as_loaded(_graph: Graph, model: Link) -> Link:
    return model


def _with_the_node(graph: Graph, model: Link) -> Link:
    """ComfyUI's own node asks for exact attention where comfy-kitchen has no kernel, as on a CPU."""
    if torch.cuda.is_available():
        return graph.add("ModelAttentionBackend", model=model, attention="comfy kitchen attention")
    return graph.add("ProbeAttentionBackend", model=model, function="comfy_kitchen_int8")


def measure(server: Server, name: str, size: Sampling, change: Change = _as_loaded) -> dict[str, Any]:
    graph, multiprocessors = Graph(), SLICE_MULTIPROCESSORS * torch.cuda.is_available()
    graph.record(graph.sample_timed(change(graph, graph.model(name)), size, multiprocessors=multiprocessors))
    result = server.run(graph)
    if not result.tensor.isfinite().all():
        raise ArithmeticError(f"The output of {name} is not finite.")
    timing, attention = result.timing, newest_entry(server.stats(), name)["attention"]
    return {
        "seconds": min(timing["step_seconds"]),
        "first_seconds": timing["loading_step_seconds"],
        "activation_bytes": timing["memory"].get("activation_bytes"),
        "kernels": sorted({row["kernel"] for row in attention if not row["reason"]}),
        "latent": result.tensor,
    }


def requests(testbed: Testbed, server: Server, model: Model) -> dict[str, dict[str, Any]]:
    models, (architecture, size) = testbed.models, model
    names = (each.name.removesuffix("qkv_proj.weight") for each in models.parameters(architecture))
    asking = {f"{name}comfy_attention.config": _ASKS for name in names if name.endswith(".attn.")}
    plain = models.path(architecture, _INT8)
    with_choices = plain.with_stem(f"{plain.stem}-asks")
    models.draft(architecture, _INT8)()
    models.draft(architecture, _INT8, asking, with_choices)()
    return {
        "No request": measure(server, plain.name, size),
        "From a node": measure(server, plain.name, size, _with_the_node),
        "From the file": measure(server, with_choices.name, size),
    }


def formats(testbed: Testbed, server: Server, model: Model) -> dict[str, dict[str, Any]]:
    found = {}
    for title, format in (("int8", _INT8), ("fp8", "fp8")):
        testbed.models.draft(model.architecture, format)()
        name = testbed.models.path(model.architecture, format).name
        measure(server, name, model.size)  # so that the first step of the next prompt loads nothing
        found[title] = measure(server, name, model.size)
    found["fp8, all streamed"] = measure(server, name, model.size, lambda graph, own: graph.watermark(own, 0))
    return found


def table(title: str, found: dict[str, dict[str, Any]], reference: str) -> str:
    """Times and memory are held against the first case, and bits against `reference`."""
    first = next(iter(found.values()))
    lines = [
        f"| {title} | Step, ms | Ratio | First step | Activations, MiB | Int8 attention | Bits |",
        "|---" * 7 + "|",
    ]
    for name, own in found.items():
        own["same_bits"] = torch.equal(own["latent"], found[reference]["latent"])
        cells = [
            f"{1000 * own['seconds']:.1f}",
            f"{own['seconds'] / first['seconds']:.3f}",
            f"{1000 * own['first_seconds']:.0f}",
            f"{own['activation_bytes'] >> 20}" if own["activation_bytes"] else "",
            ", ".join(own["kernels"]),
            ""
            if name == reference
            else f"{'those' if own['same_bits'] else 'not those'} of {reference.lower()}",
        ]
        lines.append(f"| {' | '.join([name, *cells])} |")
    return "\n".join(lines) + "\n"


def main() -> int:
    args = parse_run(argparse.ArgumentParser(description=__doc__), "parity", "for the generated models")
    args.out.mkdir(parents=True, exist_ok=True)
    with temporary_testbed(args.scratch) as testbed:
        server = testbed.server("ours", pack=PACK)
        with started({"ours": server}, args.out):
            testbed.models.has(
                _CLIP.architecture
            )  # it builds the models' descriptions while the server starts
            server.wait_ready()
            graph = Graph()
            graph.plan_for(SLICE_MULTIPROCESSORS * testbed.on_gpu, ADA)
            server.run(graph)
            clips = requests(testbed, server, _TINY_CLIP if args.tiny else _CLIP)
            print(table("H3, int8 attention", clips, "No request"), flush=True)
            pictures = formats(testbed, server, _TINY_PICTURE if args.tiny else _PICTURE)
            print(table("Krea 2", pictures, "fp8"), flush=True)
    results = {name: own | {"latent": None} for name, own in (clips | pictures).items()}
    (args.out / "results.json").write_text(json.dumps(results))
    return int(not all(results[name]["same_bits"] for name in ("From a node", "fp8, all streamed")))


if __name__ == "__main__":
    sys.exit(main())
