"""Runs `paged-quant doctor` for the panel, in a process of its own: a fault there cannot end the server."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from pathlib import Path

_PACK = Path(__file__).resolve().parents[1]
_MOST_SECONDS = 300
# The report's last section.
_RESULT = re.compile(r"^Result\n((?:  .*\n)+)", re.MULTILINE)


def examine(device: str, matmul: str) -> dict[str, object]:
    """Blocks until the report is whole."""
    # The portable build starts Python with -s, to keep out the user's own packages.
    flags = ["-s"] if sys.flags.no_user_site else []
    try:
        done = subprocess.run(
            [sys.executable, *flags, _PACK, "doctor", "--device", device, "--matmul", matmul],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONIOENCODING": "utf-8"},
            timeout=_MOST_SECONDS,
        )
    except subprocess.TimeoutExpired as late:
        return _answer((late.output or b"") + f"\nStopped after {_MOST_SECONDS} seconds.".encode(), False)
    return _answer(done.stdout, done.returncode == 0)


def _answer(output: bytes, passed: bool) -> dict[str, object]:
    report = output.decode(errors="replace").replace("\r\n", "\n")
    result = _RESULT.search(report)
    summary = (
        " ".join(result[1].split()) if result else "Doctor did not finish. The report shows how far it got."
    )
    return {"report": report, "passed": passed, "summary": summary}
