"""Parses the command line, and turns the failures that a user can mend into one line.

Torch takes seconds to import, so it is imported only once Ctrl-C is in hand, and only if the command uses it.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_COMMANDS = {
    "demo": "quantize a small model, stream it, and check it against the resident run",
    "doctor": "print what a bug report needs",
    "inspect": "show what a model file holds, and how it would run here",
    "convert": "quantize a model file",
    "workflow": "swap the loaders of workflows for ours, or back, into new files",
    "compare": "have a running ComfyUI run a workflow as stock and on this pack, and report the difference",
}
_INTERRUPTED = 130
# Left to themselves, the last two end Python without unwinding, which would leave a partial file.
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows cannot hold every name
    with _on_stop(_leave_at_once):
        args = _parse(sys.argv[1:] if argv is None else argv)
    try:
        with _on_stop(signal.default_int_handler):
            return int(args.run(args))
    except KeyboardInterrupt:
        _say_interrupted()
        return _INTERRUPTED
    except _mendable_errors() as error:
        print(f"paged-quant: {error}", file=sys.stderr)
        return 1


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    from .versions import own_version

    parser = argparse.ArgumentParser(
        prog="paged-quant", description="Run quantized models that are bigger than the card."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {own_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    chosen = next((word for word in argv if word in _COMMANDS), None)
    for name, purpose in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        if name == chosen:
            module = importlib.import_module(f".{name}", __package__)
            command.set_defaults(run=module.run)
            module.add_arguments(command)
    return parser.parse_args(argv)


def _mendable_errors() -> tuple[type[Exception], ...]:
    import torch

    from ..aimdo import AimdoError
    from ..quant import CheckpointError

    return CheckpointError, AimdoError, OSError, torch.cuda.OutOfMemoryError


@contextlib.contextmanager
def _on_stop(handler: Callable[..., Any]) -> Iterator[None]:
    """A signal that is ignored, as SIGHUP is under nohup, stays ignored."""
    numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    numbers = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


def _leave_at_once(*_: Any) -> None:
    """Nothing needs cleaning up yet, and a library in mid-import would turn an exception into another."""
    _say_interrupted()
    os._exit(_INTERRUPTED)


def _say_interrupted() -> None:
    with contextlib.suppress(OSError):  # after SIGHUP the terminal is gone
        print("paged-quant: interrupted", file=sys.stderr, flush=True)
