"""Says what has cut a block's trace, and whose code it was."""

from __future__ import annotations

import sys
from pathlib import PurePath
from typing import Any

from ....runtime import PagedLayer
from ....runtime.fusing.recorder import Recorder

_PACKS = "custom_nodes"
_OURS = __name__.removesuffix("nodes.host.blocks.causes")


def describe_break(cause: Any) -> str:
    """Called while the code that caused it is on the stack."""
    if isinstance(cause, PagedLayer):
        what = "a layer that is patched on each call" if cause.merges_patch else "a layer that is no matmul"
    else:
        # For a tensor's attribute, torch gives the getter of its descriptor.
        named = cause.__self__ if getattr(cause, "__name__", "") == "__get__" else cause
        what = f"`{getattr(named, '__name__', None) or type(named).__name__}`"
    frame: Any = sys._getframe(1)
    while frame and frame.f_code is not Recorder.run.__code__:
        parts = PurePath(frame.f_code.co_filename).parts
        if _PACKS in parts[:-1] and not frame.f_globals.get("__name__", "").startswith(_OURS):
            return f"{what} in {parts[parts.index(_PACKS) + 1]}'s {frame.f_code.co_name}"
        frame = frame.f_back
    return what
