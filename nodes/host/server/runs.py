"""Where the latest prompt stands: when its nodes began to use models, and which nodes are still to come."""

from __future__ import annotations

import time
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from .taken_over import as_it_runs
from .web_server import running_prompt

# The prompt, the node that used a model last, and the times. Replaced whole, since any thread reads it.
_latest: tuple[Any, Any, tuple[float, ...]] = None, None, ()


def note_use() -> None:
    """On the worker's thread, before a model loads or steps."""
    global _latest
    context = get_executing_context()
    if context is not None and (context.prompt_id, context) != _latest[:2]:
        _latest = context.prompt_id, context, (*starts(), time.time())


def prompt_id() -> str | None:
    """On the worker's thread."""
    context = get_executing_context()
    return None if context is None else str(context.prompt_id)


def starts() -> tuple[float, ...]:
    """One time for each node that has used a model in the prompt that runs, or that ran last."""
    prompt, _, times = _latest
    return times if prompt == get_progress_state().prompt_id else ()


def nodes_to_come() -> list[dict[str, Any]]:
    """The nodes after the one that runs. Among them, loaders stand in the order in which the host runs them.

    The host goes depth first from each output, and into a node's last input first. The list also has nodes
    that it has cached, will skip, or has run early because they are close to an output.
    """
    context = get_executing_context()
    if context is None:
        return []
    sent, outputs = running_prompt(context.prompt_id)
    nodes = {node_id: as_it_runs(node) for node_id, node in sent.items()}
    order: dict[str, None] = {}
    stack = list(reversed(outputs))
    while stack:
        if (node_id := stack.pop()) in nodes and node_id not in order:
            order[node_id] = None
            stack += (value[0] for value in sent[node_id].get("inputs", {}).values() if is_link(value))
    ids = list(order)
    return [nodes[each] for each in ids[ids.index(context.node_id) + 1 :]] if context.node_id in order else []
