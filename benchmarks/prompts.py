"""Times the official templates' whole prompts, stage by stage, in stock and with the switch on."""

from __future__ import annotations

import argparse
import json
import os
import sys
import time
import uuid
from typing import Any

import checkout  # noqa: F401
import torch
from suite.arguments import parse_run
from suite.templates import TEMPLATES, Template, ZImage
from suite.workloads import ADA, SLICE_MULTIPROCESSORS

from paged_quant.harness import Graph, PromptError, Server
from paged_quant.harness.card import Card
from paged_quant.harness.testbed import Testbed, started, temporary_testbed

TEXTS = {
    "first": "waves break against a lighthouse at dawn while the camera slowly circles it and gulls pass by",
    "new text": "a red kite climbs over wet sand at dusk while a dog runs after its shadow toward the sea",
}
#: Each stage, with parts of the names of its nodes. The first that matches counts.
STAGES = {
    "Loading": ("Loader",),
    "Rewriting": ("ProbeRewrite",),
    "Text": ("CLIPTextEncode",),
    "Sampling": ("KSampler", "SamplerCustom"),
    "Upsampling": ("LatentUpsampler",),
    "Decoding": ("VAEDecode",),
    "Other": ("",),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=TEMPLATES, default=list(TEMPLATES), help="(default: all)")
    add("--gib", type=float, default=12, help="the card's memory (default: %(default)s)")
    add("--steps", type=int, help="at most this many for each sampler, in the place of the template's")
    add("--slice", action="store_true", help="compute on the slice, and not on the whole card")
    add("--own-kernels", action="store_true", help="this card's own kernels, and not GeForce's mma")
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


def rows(title: str, sides: dict[str, dict[str, Any]]) -> list[str]:
    """Stock's row and ours, for one prompt."""
    stock, lines = sides["stock"], []
    for side, found in sides.items():
        cells, notes = [""] * (len(STAGES) + 2), [found.get("error", ""), *found.get("notes", ())]
        if stages := found.get("stages"):
            total = sum(stages.values())
            cells = [f"{seconds:.2f}" if seconds else "" for seconds in (*stages.values(), total)] + [""]
            if found is not stock and "stages" in stock:
                cells[-1] = f"{sum(stock['stages'].values()) / total:.2f}x"
                ours, theirs = torch.tensor(found["pixels"]), torch.tensor(stock["pixels"])
                notes.append(f"pixels differ by {(ours - theirs).norm() / theirs.norm():.1%}")
        lines.append(f"| {' | '.join([title, side, *cells, '; '.join(filter(None, notes))])} |")
    return lines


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


def run(testbed: Testbed, args: argparse.Namespace) -> bool:
    """Says whether every prompt of ours finished."""
    card, results, has_finished = Card() if testbed.on_gpu else None, dict[str, Any](), True
    servers = {
        "stock": testbed.server("stock", pack=None),
        "ours": testbed.server("ours", env={"PAGED_QUANT_TAKE_OVER": "1"}),
    }
    lines = [
        f"| Prompt, s | Side | {' | '.join(STAGES)} | In all | Speed-up | |",
        "|---" * (len(STAGES) + 5) + "|",
    ]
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
        print(*lines, sep="\n", flush=True)
        for name in args.only:
            template, began = TEMPLATES[name](testbed.models, args.tiny, args.steps), time.monotonic()
            write_files(template, card)
            found: dict[str, Any] = {prompt: {} for prompt in TEXTS}
            results[name] = {"steps": template.steps, "writing_seconds": time.monotonic() - began, **found}
            for side, server in servers.items():
                if card:
                    card.resize(side, args.gib)
                    time.sleep(2 * (side == "stock"))  # Its pager looks at the free memory that often.
                for prompt, text in TEXTS.items():
                    found[prompt][side] = measure(server, template, text)
                if side == "ours":
                    results[name]["statistics"] = server.stats()
                server.free()
                if card:
                    card.held_by(side)
            has_finished &= not any("error" in sides["ours"] for sides in found.values())
            title = f"{name} miniature" if args.tiny else template.TITLE
            new = [line for prompt in TEXTS for line in rows(f"{title}, {prompt}", found[prompt])]
            print(*new, sep="\n", flush=True)
            lines += new
            (args.out / "results.json").write_text(json.dumps(results))
            (args.out / "results.md").write_text("\n".join(lines) + "\n")
    return has_finished


def main() -> int:
    args = parse_arguments()
    args.out.mkdir(parents=True, exist_ok=True)
    with temporary_testbed(args.scratch) as testbed:
        return int(not run(testbed, args))


if __name__ == "__main__":
    sys.exit(main())
