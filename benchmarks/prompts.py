"""Times the official templates' whole prompts, stage by stage, in stock and with the switch on."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import checkout  # noqa: F401
import torch
from suite.arguments import add_kitchen, parse_run
from suite.pages import fill
from suite.prompt_report import STAGES, every_side, sections
from suite.sides import tuned_server
from suite.templates import TEMPLATES, Template, ZImage
from suite.workloads import ADA, SLICE_MULTIPROCESSORS

from paged_quant.harness import Graph, PromptError, Server
from paged_quant.harness.card import Card
from paged_quant.harness.launcher import PACK
from paged_quant.harness.testbed import Testbed, started, temporary_testbed

TEXTS = {
    "first": "waves break against a lighthouse at dawn while the camera slowly circles it and gulls pass by",
    "new text": "a red kite climbs over wet sand at dusk while a dog runs after its shadow toward the sea",
}
#: The options of a run that the README and the manual may show.
PUBLISHED = {"gib": 12, "steps": None, "slice": False, "own_kernels": False, "tiny": False}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=TEMPLATES, default=list(TEMPLATES), help="(default: all)")
    add("--gib", type=float, default=PUBLISHED["gib"], help="the card's memory (default: %(default)s)")
    add("--steps", type=int, help="at most this many for each sampler, in the place of the template's")
    add("--slice", action="store_true", help="compute on the slice, and not on the whole card")
    add("--own-kernels", action="store_true", help="this card's own kernels, and not GeForce's mma")
    add(
        "--tuned",
        nargs="*",
        choices=TEMPLATES,
        default=list(TEMPLATES),
        help="for tuned stock (default: all)",
    )
    add_kitchen(parser)
    add(
        "--merge", nargs="+", type=Path, metavar="FILE", help="measure nothing; join these runs' results.json"
    )
    add("--publish", action="store_true", help="also write the figures into the README and the manual")
    return parse_run(parser, "prompts", "for one template's generated files at a time, at most 45 GB")


def measure(server: Server, template: Template, text: str) -> dict[str, Any]:
    graph, seen = template.prompt(text, uuid.uuid4().hex), len(server.log())
    try:
        (report,) = server.run(graph, timeout=1800).ui("nodes")
    except PromptError as error:
        return {"error": f"{error.node}: {error.message.strip().splitlines()[0]}"}
    stages = dict.fromkeys(STAGES, 0.0)
    for node_id, seconds in report["seconds"].items():
        kind = graph.nodes[node_id]["class_type"]
        stages[next(stage for stage, parts in STAGES.items() if any(p in kind for p in parts))] += seconds
    notes = ["fell back to tiles"] * ("retrying with tiled VAE" in server.log()[seen:])
    notes += ["pixels are not finite"] * (min(report["pixels"]) < 0)
    return {"stages": stages, "shape": report["shape"], "pixels": report["pixels"], "notes": notes}


def prepare(servers: dict[str, Server], testbed: Testbed, args: argparse.Namespace) -> None:
    part = SLICE_MULTIPROCESSORS * args.slice
    for side, server in servers.items():
        graph = Graph()
        graph.add("ProbeSmallCard", total_mib=int(args.gib * 1024), multiprocessors=part, nonce="")
        if side == "ours" and testbed.on_gpu:
            graph.plan_for(part, 0 if args.own_kernels else ADA)
        server.run(graph)


def warm_up(server: Server, miniature: Template) -> None:
    """So that no template pays for loading CUDA's libraries."""
    server.run(miniature.prompt(TEXTS["first"], ""))
    server.free()


def write_files(template: Template, card: Card | None) -> None:
    for folder in template.models.root.iterdir():
        for file in folder.glob("*.safetensors"):
            file.unlink()
    if card is None:
        template.write()
        return
    with card.borrowed():
        template.write()
    os.sync()  # While the files are written back, the side that goes first would be slowed.


def run(testbed: Testbed, args: argparse.Namespace) -> None:
    """Saves after every template, so that a run that is cut short keeps what it has."""
    card, results = Card() if testbed.on_gpu else None, dict[str, Any]()
    servers = {"stock": testbed.server("stock", pack=None)}
    if card and set(args.tuned) & set(args.only):
        servers["tuned"] = tuned_server(testbed, "tuned", args.kitchen)
    servers["ours"] = testbed.server("ours", env={"PAGED_QUANT_TAKE_OVER": "1"})
    with started(servers, args.out):
        miniature = ZImage(testbed.models, tiny=True, most_steps=2)
        write_files(miniature, card)
        for server in servers.values():
            server.wait_ready()
        servers["ours"].check_pack()
        if card:
            card.admit(list(servers))
        prepare(servers, testbed, args)
        for side, server in servers.items() if card else ():
            warm_up(server, miniature)
            card.held_by(side)
        for name in args.only:
            template = TEMPLATES[name](testbed.models, args.tiny, args.steps)
            write_files(template, card)
            chosen = {side: each for side, each in servers.items() if side != "tuned" or name in args.tuned}
            results[name] = run_template(template, chosen, card, args.gib) | {
                "device": torch.cuda.get_device_name() if card else "CPU",
                "options": {option: getattr(args, option) for option in PUBLISHED},
            }
            print(every_side({name: results[name]}), flush=True)
            (args.out / "results.json").write_text(json.dumps(results))


def run_template(
    template: Template, servers: dict[str, Server], card: Card | None, gib: float
) -> dict[str, Any]:
    found: dict[str, Any] = {prompt: {} for prompt in TEXTS}
    for side, server in servers.items():
        if card:
            card.resize(side, gib)
            time.sleep(2 * (side != "ours"))  # Stock's pager looks at the free memory that often.
        for prompt, text in TEXTS.items():
            found[prompt][side] = measure(server, template, text)
        if side == "ours":
            found["statistics"] = server.stats()
        server.free()
        if card:
            card.held_by(side)
    return found


def main() -> int:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    if not args.merge:
        with temporary_testbed(args.scratch) as testbed:
            run(testbed, args)
    results: dict[str, Any] = {}
    for file in args.merge or [args.out / "results.json"]:
        results |= json.loads(file.read_text())
    texts = sections(results)
    (args.out / "results.md").write_text(f"{texts['stages']}\n\n{every_side(results)}\n")
    print(f"\n{texts['stages']}")
    if args.publish:
        if any(each["options"] != PUBLISHED for each in results.values()):
            sys.exit("Published nothing. The pages describe full-size runs with the default options.")
        fill(PACK, "prompts", texts)
    return int(any("error" in each[prompt]["ours"] for each in results.values() for prompt in TEXTS))


if __name__ == "__main__":
    sys.exit(main())
