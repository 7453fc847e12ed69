"""`paged-quant inspect`: what a model file holds, and how it would run here."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import torch

from ..quant import KERNEL_CHOICES, MATMUL_MODES, inspect_checkpoint, report_text

_NOT_CHECKED = (
    "Not checked: whether it holds a whole model. In ComfyUI, the Inspect Checkpoint node tells that."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, help="a .safetensors or .gguf model, or any of its shards")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--matmul", choices=MATMUL_MODES, default="auto", help="as on the loader nodes")
    parser.add_argument("--kernels", choices=KERNEL_CHOICES, default="auto", help="as on the loader nodes")
    add_device_argument(parser, "whose kernels to report")


def run(args: argparse.Namespace) -> int:
    report = inspect_checkpoint(args.file, args.device, args.matmul, args.kernels)
    print(json.dumps(report, indent=2) if args.json else f"{report_text(report)}\n{_NOT_CHECKED}")
    return 0


def add_device_argument(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--device",
        type=_device,
        default="auto",
        help=f"{purpose}: cpu, cuda or cuda:N (default: a GPU if any)",
    )


def _device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "auto":
        return torch.device(cards[0] if cards else "cpu")
    chosen = "cuda:0" if name == "cuda" else name
    if chosen not in cards:
        raise argparse.ArgumentTypeError(f"this machine has no {name}; it has {', '.join(['cpu', *cards])}")
    return torch.device(chosen)
