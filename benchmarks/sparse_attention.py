"""Sparse attention beside comfy-kitchen 0.2.44's `sol_attn` at the same density, on a GPU.

    python -m benchmarks.sparse_attention speed
    python -m benchmarks.sparse_attention error [--picture FILE]

The second takes q, k and v from every layer of facebook/dinov2-small, on a photograph at 1568 px.
"""

from __future__ import annotations

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import comfy_kitchen
import torch
from torch import Tensor
from torch.nn import functional

from paged_quant.quant.attention import TAU, Int8Attention, Sparsity, plan_attention
from paged_quant.quant.sparsity import blocks_of

from .attention_accuracy import Qkv, dinov2, exact, heading, percent, true_error

#: H3 at 864x480x124 and at 1344x768x124.
TOKENS, HEADS, HEAD = (15488, 38016), 56, 128
SIDE = 1568
SHARE = 0.2
#: A fixed share of the blocks, and the defaults of ComfyUI's node.
SETTINGS: dict[str, dict[str, Any]] = {
    "`topk_ratio=0.2`": {"topk_ratio": SHARE},
    "`tau=1.3, token_aug=256`": {"tau": TAU, "token_aug": 256},
}


def plans(head: int) -> list[Int8Attention]:
    """That of GeForce cards, and then the card's own if it is another."""
    found = (plan_attention(head, torch.bfloat16, "cuda", capability=card) for card in ((8, 9), None))
    return list({plan.kernel: plan for plan in found}.values())


def density(plan: Int8Attention, qkv: Qkv, tau: float) -> float:
    (_, tokens, heads, _), kept = qkv[0].shape, torch.zeros(1, dtype=torch.int64, device="cuda")
    plan(*qkv, sparsity=Sparsity(tau, kept=kept))
    return int(kept) / (heads * blocks_of(tokens) ** 2)


def tau_like(plan: Int8Attention, qkv: Qkv, settings: dict[str, Any], least: float) -> float:
    """With a tau, both sides choose alike. For a share, it is the tau at which we compute `least` in all."""
    if "tau" in settings:
        return settings["tau"]
    low, high = 0.0, 8.0
    for _ in range(14):
        middle = (low + high) / 2
        low, high = (middle, high) if density(plan, qkv, middle) >= least else (low, middle)
    return low


def milliseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # The GPU is kept busy while the launches are queued.
        torch.cuda._sleep(3_000_000)
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times[2:])


def speed() -> Iterator[str]:
    own = plans(HEAD)
    yield heading("Tokens", "Its settings", "Our density", "comfy-kitchen, ms", *(p.kernel for p in own))
    for tokens in TOKENS:
        qkv = tuple(torch.randn((1, tokens, HEADS, HEAD), dtype=torch.bfloat16, device="cuda") for _ in "qkv")
        for name, settings in SETTINGS.items():
            # Beside its share it keeps three blocks at the diagonal, of which the share may hold some.
            tau = tau_like(own[0], qkv, settings, SHARE + 3 * (1 - SHARE) / blocks_of(tokens))
            theirs = milliseconds(functools.partial(comfy_kitchen.sol_attn, *qkv, **settings))
            ours = (milliseconds(functools.partial(plan, *qkv, sparsity=Sparsity(tau))) for plan in own)
            cells = " | ".join(f"{time:.2f} ({theirs / time:.2f}x)" for time in ours)
            yield f"| {tokens} | {name} | {density(own[0], qkv, tau):.1%} | {theirs:.2f} | {cells} |"
        dense = " | ".join(f"{milliseconds(functools.partial(plan, *qkv)):.2f}" for plan in own)
        yield f"| {tokens} | Dense | | | {dense} |"


def kitchens(qkv: Qkv, settings: dict[str, Any]) -> Tensor:
    """With its heads widened to those of the video models. Channels of zeros change nothing."""
    head = qkv[0].shape[3]
    wide = (functional.pad(each, (0, HEAD - head)) for each in qkv)
    return comfy_kitchen.sol_attn(*wide, scale=head**-0.5, **settings)[..., :head].flatten(2)


def error(picture: Path | None) -> Iterator[str]:
    calls = [tuple(t.to("cuda", torch.bfloat16) for t in call) for call in dinov2(picture, SIDE).calls]
    exacts, (_, _, heads, head) = [exact(*qkv) for qkv in calls], calls[0][0].shape
    own = plans(head)
    yield heading("Its settings", "Our density", "comfy-kitchen", *(p.kernel for p in own), "Ours is less in")
    for name, settings in SETTINGS.items():
        layers = []
        for qkv, expected in zip(calls, exacts, strict=True):
            tau = tau_like(own[0], qkv, settings, SHARE)
            results = kitchens(qkv, settings), *(plan(*qkv, sparsity=Sparsity(tau)) for plan in own)
            errors = (true_error(result, expected, heads).layer for result in results)
            layers.append((density(own[0], qkv, tau), *errors))
        cells = " | ".join(percent(list(column)) for column in zip(*layers, strict=True))
        yield f"| {name} | {cells} | {sum(row[2] <= row[1] for row in layers)} of {len(layers)} layers |"


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=("speed", "error"))
    parser.add_argument("--picture", type=Path, help="instead of the photograph that matplotlib ships")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for line in speed() if args.table == "speed" else error(args.picture):
        print(line, flush=True)


if __name__ == "__main__":
    main()
