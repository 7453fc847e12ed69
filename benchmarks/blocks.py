"""Times a step of many architectures beside stock, on the slice with mma, and its Python alone."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import checkout  # noqa: F401
from suite.arguments import parse_run
from suite.split import PARTS, split
from suite.workloads import ADA, SLICE_MULTIPROCESSORS

from paged_quant.harness import SAMPLING, Graph, PromptError, Sampling, Server
from paged_quant.harness.launcher import PACK
from paged_quant.harness.testbed import Testbed, started, temporary_testbed

_STEPS, _PYTHON_STEPS = 4, 12


class Case(NamedTuple):
    title: str
    size: Sampling
    format: str = "int8_convrot"


def _picture(context_dim: int, tokens: int = 128) -> Sampling:
    return Sampling(1024, 1024, tokens=tokens, context_dim=context_dim)


#: By architecture.
CASES = {
    "flux_cut": Case("Flux.1", SAMPLING["flux"]),
    "flux2_cut": Case("Flux.2 Klein", SAMPLING["flux2_klein"]),
    "z_image_short": Case("Z-Image", SAMPLING["z_image"]),
    "krea2_cut": Case("Krea 2", SAMPLING["krea2"]),
    "qwen_image_cut": Case("Qwen-Image", SAMPLING["qwen_image"]),
    "wan_cut": Case("Wan 14B, 832x480x33", SAMPLING["wan_14b"]),
    "h3_cut": Case("H3, 864x480x124", SAMPLING["h3"]),
    "ltx_cut": Case("LTX-2.3, 1280x704x121", SAMPLING["ltx"]),
    "ernie": Case("Ernie, all blocks", _picture(3072)),
    "ideogram4_cut": Case("Ideogram 4", _picture(53248)),
    "joyimage_cut": Case("JoyImage", _picture(4096)),
    "kandinsky5_cut": Case("Kandinsky 5", _picture(3584)),
    "cosmos_cut": Case("Cosmos Predict 2, as in Anima", _picture(1024, 512)),
    "vace_cut": Case("Wan VACE 14B, 832x480x33", SAMPLING["wan_14b"]),
    "lumina2_cut": Case("Lumina 2", _picture(2304)),
    "sdxl": Case("SDXL bf16 at CFG 5, all blocks", SAMPLING["sdxl"], "bf16"),
}
_TINY = {"flux_tiny": Case("A miniature", SAMPLING["flux_tiny"], "fp8")}


def _smallest(size: Sampling) -> Sampling:
    """Its kernels take less time than their launches."""
    return replace(
        size, width=128, height=128, frames=size.frames and (9 if size.audio == "ltx" else 5), tokens=16
    )


def measure(server: Server, name: str, size: Sampling, paged: bool, on_gpu: bool) -> dict[str, Any]:
    def timing(own: Sampling, **options: Any) -> Any:
        graph = Graph()
        graph.record(graph.sample_timed(graph.model(name, paged=paged), own, **options))
        result = server.run(graph)
        if not result.tensor.isfinite().all():
            raise ArithmeticError(f"The output of {name} is not finite.")
        return result.timing

    full = timing(replace(size, steps=_STEPS), trace=True, multiprocessors=SLICE_MULTIPROCESSORS * on_gpu)
    found = {"seconds": min(full["step_seconds"]), "trace": full["kernels"], **full["memory"]}
    if paged:
        found["blocks"] = server.stats()["models"][-1]["blocks"]
    small = timing(replace(_smallest(size), steps=_PYTHON_STEPS if on_gpu else _STEPS))
    return found | {"python_seconds": statistics.median(small["step_seconds"][1:])}


def row(title: str, stock: dict[str, Any], ours: dict[str, Any]) -> str:
    if errors := [side["error"] for side in (stock, ours) if "error" in side]:
        return f"| {title} | {'; '.join(errors)} |"
    parts = split(ours["trace"])
    cells = [
        *(f"{1000 * side['seconds']:.0f}" for side in (stock, ours)),
        f"{stock['seconds'] / ours['seconds']:.2f}x",
        f"{parts['rest'] / sum(map(parts.__getitem__, PARTS)):.1%}",
        *(f"{1000 * side['python_seconds']:.1f}" for side in (stock, ours)),
    ]
    return f"| {' | '.join([title, *cells])} |"


def run(testbed: Testbed, servers: dict[str, Server], cases: dict[str, Case], out: Path) -> None:
    with ThreadPoolExecutor() as pool:
        for write in [pool.submit(testbed.models.draft(each, case.format)) for each, case in cases.items()]:
            write.result()
    for side, server in servers.items():
        server.wait_ready()
        if side != "stock":
            graph = Graph()
            graph.plan_for(SLICE_MULTIPROCESSORS * testbed.on_gpu, ADA)
            server.run(graph)
    print("| | Stock, ms | Ours | Ratio | Outside matmuls and attention | Python: stock, ms | Ours |")
    print("|---" * 7 + "|")
    results: dict[str, Any] = {}
    for architecture, (title, size, format) in cases.items():
        name, found = testbed.models.path(architecture, format).name, results.setdefault(architecture, {})
        for side, server in servers.items():
            try:
                found[side] = measure(server, name, size, side != "stock", testbed.on_gpu)
            except (PromptError, ArithmeticError) as error:
                found[side] = {"error": f"{side}: {str(error).splitlines()[0]}"}
            server.free()
        print(row(title, found["stock"], found["ours"]), flush=True)
        (out / "results.json").write_text(json.dumps(results))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    args = parse_run(parser, "blocks", "for the generated models, about 30 GB")
    cases = _TINY if args.tiny else {each: CASES[each] for each in args.only}
    args.out.mkdir(parents=True, exist_ok=True)
    with temporary_testbed(args.scratch) as testbed:
        servers = {"ours": testbed.server("ours", pack=PACK), "stock": testbed.server("stock", pack=None)}
        with started(servers, args.out):
            run(testbed, servers, cases, args.out)
    return 0


if __name__ == "__main__":
    sys.exit(main())
