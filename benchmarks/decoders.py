"""Times VAEs' decoders beside stock on the slice with mma, and decodes large frames on a card of 4 GiB."""

from __future__ import annotations

import argparse
import json
import sys
import uuid
from fnmatch import fnmatch
from typing import Any, NamedTuple

import checkout  # noqa: F401
import torch
from suite.arguments import parse_run
from suite.split import PARTS, split
from suite.workloads import ADA, SLICE_MULTIPROCESSORS

from paged_quant.harness import Graph, PromptError, Server
from paged_quant.harness.card import Card, PeakMeter
from paged_quant.harness.launcher import PACK
from paged_quant.harness.testbed import Testbed, started, temporary_testbed
from paged_quant.harness.vaes import latent_shape

SMALL_CARD_GIB = 4
Found = dict[str, Any]


class Case(NamedTuple):
    title: str
    architecture: str
    #: Width, height and frames.
    size: tuple[int, int, int]
    format: str = "bf16"


SPEED = {
    "speed-flux": Case("Flux.1, 1024 px", "vae_flux", (1024, 1024, 1)),
    "speed-wan": Case("Wan 2.1, 832x480x33", "vae_wan21", (832, 480, 33)),
    "speed-ltx": Case("LTX-2, 1280x704x33", "vae_ltx2", (1280, 704, 33)),
    "speed-h3": Case("H3 int8, 864x480x22", "vae_h3", (864, 480, 22), "int8_convrot"),
}
MEMORY = {
    "memory-flux": Case("Flux.1, 2048 px", "vae_flux", (2048, 2048, 1)),
    "memory-wan": Case("Wan 2.1, 1280x720x81", "vae_wan21", (1280, 720, 81)),
    "memory-ltx": Case("LTX-2, 1280x704x121", "vae_ltx2", (1280, 704, 121)),
}
_TINY = {"speed-tiny": Case("A miniature", "vae_wan21_tiny", (96, 64, 5))}


class Bench:
    def __init__(self, testbed: Testbed, servers: dict[str, Server]) -> None:
        self._models, self._servers = testbed.models, servers
        self._slice = SLICE_MULTIPROCESSORS * testbed.on_gpu
        self._card = Card() if testbed.on_gpu else None
        self.results: dict[str, Found] = {}

    def prepare(self, cases: list[Case]) -> None:
        for architecture, format in {(case.architecture, case.format) for case in cases}:
            self._models.draft(architecture, format)()
        for server in self._servers.values():
            server.wait_ready()
        if self._card:
            torch.cuda.empty_cache()
            self._card.admit(list(self._servers))
        graph = Graph()
        graph.plan_for(self._slice, ADA)
        self._servers["ours"].run(graph)

    def decode(self, case: Case, side: str, on_slice: bool = True, trace: bool = False) -> tuple[Found, Any]:
        graph, options = Graph(), {"matmul": "fast"} if side == "fast" else {}
        vae = graph.vae(
            self._models.path(case.architecture, case.format).name, paged=side != "stock", **options
        )
        latent = graph.random_latent(latent_shape(case.architecture, *case.size))
        settings = {"multiprocessors": self._slice * on_slice, "trace": trace, "nonce": uuid.uuid4().hex}
        graph.record(graph.add("ProbeTimedDecode", vae=vae, samples=latent, **settings))
        result = self._server_of(side).run(graph)
        if not result.tensor.isfinite().all():
            raise ArithmeticError("The frames are not finite.")
        return result.timing, result.tensor

    def _server_of(self, side: str) -> Server:
        return self._servers["stock" if side == "stock" else "ours"]

    def _sides_of(self, case: Case) -> tuple[str, ...]:
        return ("stock", "ours", "fast") if case.format == "bf16" else ("stock", "ours")

    def speed(self, key: str, case: Case) -> str:
        found, samples = self.results.setdefault(key, {}), {}
        for side in self._sides_of(case):
            first, _ = self.decode(case, side)
            found[side], samples[side] = self.decode(case, side)
            found[side]["first_seconds"] = first["seconds"]
            found[side]["decibels"] = float(-10 * (samples[side] - samples["stock"]).square().mean().log10())
            self._server_of(side).free()
            if self._card:
                self._card.held_by("stock" if side == "stock" else "ours")
        stock, *ours = found.values()
        cells = [f"{1000 * stock['seconds']:.0f}"]
        cells += (
            f"{1000 * each['seconds']:.0f} ({stock['seconds'] / each['seconds']:.2f}x)" for each in ours
        )
        cells += [""] * (3 - len(found))
        cells.append(" / ".join(f"{1000 * each['first_seconds']:.0f}" for each in (stock, ours[0])))
        cells.append(
            " / ".join(f"{(each['activation_bytes'] or 0) / 2**30:.1f}" for each in (stock, ours[0]))
        )
        cells.append(" / ".join(f"{each['decibels']:.0f}" for each in ours))
        return f"| {' | '.join([case.title, *cells])} |"

    def memory(self, key: str, case: Case) -> str:
        assert self._card is not None
        server, found = self._servers["ours"], self.results.setdefault(key, {})
        for gib in (None, SMALL_CARD_GIB):
            server.free()
            self._card.resize("ours", gib)
            with PeakMeter(self._card, "ours", server.pid) as peak:
                found[str(gib)], _ = self.decode(case, "ours", on_slice=False)
            found[str(gib)]["vram"] = peak.vram
        self._card.resize("ours", None)
        whole, small = found.values()
        cells = [f"{each['seconds']:.1f} s, {each['vram'] / 2**30:.1f} GiB" for each in (whole, small)]
        if whole["checksum"] != small["checksum"]:
            raise ArithmeticError(f"The frames differ on the small card ({'; '.join(cells)}).")
        return f"| {' | '.join([case.title, *cells])} |"

    def trace(self, key: str, case: Case) -> str:
        cells = []
        for side in self._sides_of(case)[1:]:
            kernels = self.results[key][side]["kernels"] = self.decode(case, side, trace=True)[0]["kernels"]
            cells.append(" / ".join(f"{1000 * split(kernels)[part]:.0f}" for part in PARTS))
        return f"| {' | '.join([case.title, *cells])} |"


_HEADS = {
    "speed": "| | Stock, ms | Ours | With `fast` | First: stock / ours | Activations, GiB | dB from stock |",
    "memory": f"| | The whole card | {SMALL_CARD_GIB} GiB, with the same bits |",
    "trace": "| Attention / convolutions and matmuls / the rest, ms | Ours | With `fast` |",
}


def run(bench: Bench, cases: dict[str, Case], args: argparse.Namespace) -> int:
    bench.prepare(list(cases.values()))
    failures = 0
    # The profiler slows a process ever after, so it comes last.
    for table, kind in (("speed", "speed"), ("memory", "memory"), *[("trace", "speed")] * args.trace):
        print(f"\n{_HEADS[table]}\n{'|---' * (_HEADS[table].count('|') - 1)}|")
        for key, case in (each for each in cases.items() if each[0].startswith(kind)):
            try:
                print(getattr(bench, table)(key, case), flush=True)
            except (PromptError, ArithmeticError, KeyError) as error:
                print(f"| {case.title} | {str(error).splitlines()[0]} |", flush=True)
                failures += 1
            (args.out / "results.json").write_text(json.dumps(bench.results))
    return int(failures > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Cases: {', '.join(SPEED | MEMORY)}")
    add = parser.add_argument
    add("--only", nargs="+", default=["*"], metavar="CASE", help="cases to measure; * matches anything")
    add("--trace", action="store_true", help="also sort our kernels' time, and keep them in results.json")
    args = parse_run(parser, "decoders")
    cases = _TINY if args.tiny else SPEED | MEMORY
    cases = {key: case for key, case in cases.items() if any(fnmatch(key, each) for each in args.only)}
    args.out.mkdir(parents=True, exist_ok=True)
    with temporary_testbed() as testbed:
        servers = {"ours": testbed.server("ours", pack=PACK), "stock": testbed.server("stock", pack=None)}
        bench = Bench(testbed, servers)
        with started(servers, args.out):
            return run(bench, cases, args)


if __name__ == "__main__":
    sys.exit(main())
