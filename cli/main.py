"""Parses the command line, and turns the failures that a user can mend into one line."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import torch

from ..aimdo import AimdoError
from ..quant import CheckpointError
from . import convert, demo, doctor, inspect
from .versions import own_version

_COMMANDS = {
    "demo": (demo, "quantize a small model, stream it, and check it against the resident run"),
    "doctor": (doctor, "print what a bug report needs"),
    "inspect": (inspect, "show what a model file holds, and how it would run here"),
    "convert": (convert, "quantize a model file"),
}
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="paged-quant", description="Run quantized models that are bigger than the card."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {own_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (module, purpose) in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=f"{purpose.capitalize()}.")
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except (CheckpointError, AimdoError, OSError, torch.cuda.OutOfMemoryError) as error:
        print(f"paged-quant: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("paged-quant: interrupted", file=sys.stderr)
        return _INTERRUPTED
