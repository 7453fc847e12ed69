"""When the nodes of the latest prompt began to use models, so that steps can be told from earlier ones."""

from __future__ import annotations

import time
from typing import Any

from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

# The prompt, the node that used a model last, and the times. Replaced whole, since any thread reads it.
_latest: tuple[Any, Any, tuple[float, ...]] = None, None, ()


def note_use() -> None:
    """On the worker's thread, before a model loads or steps."""
    global _latest
    context = get_executing_context()
    if context is not None and (context.prompt_id, context) != _latest[:2]:
        _latest = context.prompt_id, context, (*starts(), time.time())


def starts() -> tuple[float, ...]:
    """One time for each node that has used a model in the prompt that runs, or that ran last."""
    prompt_id, _, times = _latest
    return times if prompt_id == get_progress_state().prompt_id else ()
