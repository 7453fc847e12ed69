"""`paged-quant convert`: quantize a model file."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from ..quant import WRITABLE_FORMATS, convert_file
from ..quant.files.shards import model_stem
from .inspect import add_device_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, help="a .safetensors or .gguf model, or any of its shards")
    parser.add_argument(
        "target", type=Path, nargs="?", help="the new file (default: SOURCE-FORMAT.safetensors)"
    )
    parser.add_argument(
        "--format", choices=WRITABLE_FORMATS, default="int8_convrot", help="default: %(default)s"
    )
    parser.add_argument(
        "--skip-layers",
        action="append",
        default=[],
        metavar="NAMES",
        help="more layers to leave as they are: parts of names, separated by commas, with * as a wildcard",
    )
    add_device_argument(parser, "where to quantize")


def run(args: argparse.Namespace) -> int:
    target = args.target or args.source.parent / f"{model_stem(args.source)}-{args.format}.safetensors"
    skipped = ",".join(args.skip_layers)
    report = convert_file(
        args.source, target, args.format, skip_layers=skipped, device=args.device, progress=_counter
    )
    print(report.text())
    return 0


def _counter(total: int) -> Callable[[int], None]:
    """Progress on stderr: one line that a terminal redraws, or a line for each tenth in a log."""

    def show(done: int) -> None:
        if sys.stderr.isatty():
            print(f"{done}/{total} tensors", end="\n" if done == total else "\r", file=sys.stderr, flush=True)
        elif done * 10 // total > (done - 1) * 10 // total:
            print(f"{done}/{total} tensors", file=sys.stderr, flush=True)

    return show
