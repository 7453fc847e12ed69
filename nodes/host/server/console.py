"""Lets the host's log hold any file's name."""

from __future__ import annotations

import io
import logging


def escape_what_the_log_cannot_encode() -> None:
    """The host's streams are strict, so on a Windows pipe a line with a Chinese name becomes a traceback."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler, logging.StreamHandler) and isinstance(handler.stream, io.TextIOWrapper):
            handler.stream.reconfigure(errors="backslashreplace")
