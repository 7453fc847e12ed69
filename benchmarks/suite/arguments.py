"""The options that the benchmarks of one subject share."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch


def folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a folder")
    return Path(text).resolve()


def add_kitchen(parser: argparse.ArgumentParser) -> None:
    text = "has the comfy-kitchen for stock's int8 attention"
    parser.add_argument("--kitchen", type=folder, metavar="FOLDER", help=text)


def parse_run(parser: argparse.ArgumentParser, name: str, scratch: str | None = None) -> argparse.Namespace:
    """Adds them after the benchmark's own. `scratch` is the help of --scratch, where there is one."""
    add = parser.add_argument
    add("--tiny", action="store_true", help="small models, to try the benchmark itself; needs no GPU")
    add("--out", type=Path, default=Path("build", name), help="for results (default: %(default)s)")
    if scratch:
        add("--scratch", type=Path, help=scratch)
    args = parser.parse_args()
    if not (args.tiny or getattr(args, "merge", None) or torch.cuda.is_available()):
        parser.error("found no CUDA device; add --tiny to try the benchmark on the CPU")
    return args
