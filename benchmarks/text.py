"""Times text generation beside stock: each format, resident and streamed, on the whole card and the slice."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from typing import Any, NamedTuple

import checkout  # noqa: F401
import torch
from suite.arguments import parse_run
from suite.workloads import SLICE_MULTIPROCESSORS

from paged_quant.harness import Graph, PromptError, Server
from paged_quant.harness.card import Card
from paged_quant.harness.launcher import PACK
from paged_quant.harness.testbed import started, temporary_testbed

TITLES = {"qwen3_4b": "Qwen3-4B", "gemma4_e2b": "Gemma 4 E2B", "qwen3_06b": "Qwen3-0.6B"}
SMALL_CARD_GIB = 6
# The first tokens read the prompt, are checked, and are recorded.
_FIRST_TOKENS = 4


class Case(NamedTuple):
    model: str
    format: str
    place: str  # "whole", "slice", or "small" for the whole card with little memory

    @property
    def key(self) -> str:
        return " ".join(self)


CASES = [
    *(Case(model, "bf16", place) for model in ("gemma4_e2b", "qwen3_4b") for place in ("whole", "slice")),
    Case("qwen3_4b", "bf16", "small"),
    *(
        Case("qwen3_4b", format, place)
        for format in ("fp8", "int8_convrot", "nvfp4", "q4_0")
        for place in ("whole", "slice")
    ),
]


def link_rate() -> float:
    """Bytes a second, from pinned RAM to the card."""
    source, (start, end) = (
        torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True),
        (torch.cuda.Event(True) for _ in range(2)),
    )
    target = source.cuda()
    start.record()
    target.copy_(source, non_blocking=True)
    end.record()
    end.synchronize()
    return source.nbytes / start.elapsed_time(end) * 1000


def measure(server: Server, name: str, case: Case, paged: bool, args: argparse.Namespace) -> dict[str, Any]:
    """Of the second text from a loaded model. A first, short one fills its pages."""
    found: dict[str, Any] = {}
    runs = [(2 * _FIRST_TOKENS, False), (args.tokens if paged else args.stock_tokens, False)]
    for tokens, trace in runs + [(args.tokens, True)] * (args.trace and paged):
        graph = Graph()
        clip = graph.rerun(
            graph.clip(name, type="lumina2" if "qwen" in name else "stable_diffusion", paged=paged)
        )
        part = SLICE_MULTIPROCESSORS * (case.place == "slice")
        graph.add("ProbeTimedText", clip=clip, tokens=tokens, multiprocessors=part, trace=trace)
        (text,) = server.run(graph).ui("text")
        if trace:
            found["kernels"] = text["kernels"][:40]
            continue
        times = text["token_seconds"]
        found = {"token": statistics.median(times[_FIRST_TOKENS:]), "start": sum(times[:_FIRST_TOKENS])}
        if paged:
            entry = server.stats()["models"][-1]
            found |= {"replay": entry["replay"], "streamed": entry["steps"][-1]["ram_bytes"] / (tokens + 1)}
    return found


def row(case: Case, stock: dict[str, Any] | None, ours: dict[str, Any], rate: float) -> str:
    def cells(key: str, digits: int) -> list[str]:
        return [f"{1000 * side[key]:.{digits}f}" if side and key in side else "" for side in (stock, ours)]

    place = {"whole": "whole card", "slice": "slice", "small": f"{SMALL_CARD_GIB} GiB"}[case.place]
    link = f"{1000 * ours['streamed'] / rate:.1f}" if case.place == "small" and "token" in ours else ""
    notes = [side["error"] for side in (stock, ours) if side and "error" in side]
    notes += filter(None, [(ours.get("replay") or {}).get("disabled")])
    title = f"{TITLES[case.model]} {case.format}, {place}"
    return (
        f"| {' | '.join([title, *cells('token', 1), link, *cells('start', 0)])} | {'; '.join(notes)}".rstrip()
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Cases: {', '.join(c.key for c in CASES)}")
    add = parser.add_argument
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'qwen3_4b * whole'")
    add("--tokens", type=int, default=128, help="(default: %(default)s)")
    add("--stock-tokens", type=int, default=128, help="0 leaves stock out (default: %(default)s)")
    add("--trace", action="store_true", help="also keep our kernels' times in results.json")
    args = parse_run(parser, "text", "for the generated models, about 35 GB")
    cases = (
        [Case("qwen3_06b", "bf16", "whole")]
        if args.tiny
        else [c for c in CASES if any(fnmatch(c.key, p) for p in args.only)]
    )
    args.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {}
    with temporary_testbed(args.scratch) as testbed:
        rate, card = (link_rate(), Card()) if testbed.on_gpu else (1.0, None)
        servers = {"ours": testbed.server("ours", pack=PACK)}
        if args.stock_tokens:
            servers["stock"] = testbed.server("stock", pack=None)
        with started(servers, args.out):
            with ThreadPoolExecutor() as pool:
                files = dict.fromkeys(case[:2] for case in cases)
                for write in [pool.submit(testbed.models.draft(*file)) for file in files]:
                    write.result()
            for server in servers.values():
                server.wait_ready()
            if card:
                torch.cuda.empty_cache()
                card.admit(list(servers))
            print("| ms | A token: stock | Ours | Our bytes over the link | The first four: stock | Ours |")
            print("|---" * 6 + "|")
            for case in cases:
                found: dict[str, Any] = {}
                # Stock reads no GGUF.
                for side in ["ours"] if case.format == "q4_0" else servers:
                    if card:
                        card.resize(side, SMALL_CARD_GIB if case.place == "small" else None)
                    name = testbed.models.path(*case[:2]).name
                    try:
                        found[side] = measure(servers[side], name, case, side == "ours", args)
                    except PromptError as error:
                        found[side] = {"error": f"{side}: {error.message.splitlines()[0]}"}
                    servers[side].free()
                    if card:
                        card.held_by(side)
                results[case.key] = found
                print(row(case, found.get("stock"), found["ours"], rate), flush=True)
                (args.out / "results.json").write_text(json.dumps({"link": rate, **results}, indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(main())
