"""The options that the benchmarks of one subject share."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch


def parse_run(parser: argparse.ArgumentParser, name: str, scratch: str | None = None) -> argparse.Namespace:
    """Adds them after the benchmark's own. `scratch` is the help of --scratch, where there is one."""
    add = parser.add_argument
    add("--tiny", action="store_true", help="small models, to try the benchmark itself; needs no GPU")
    add("--out", type=Path, default=Path("build", name), help="for results (default: %(default)s)")
    if scratch:
        add("--scratch", type=Path, help=scratch)
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("found no CUDA device; add --tiny to try the benchmark on the CPU")
    return args
