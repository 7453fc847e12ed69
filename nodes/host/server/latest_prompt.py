"""The prompt that runs, or that ran last: its nodes as the user knows them, and how it ended."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from comfy_execution.graph_utils import is_link
from comfy_execution.progress import NodeState, get_progress_state
from comfy_execution.utils import get_executing_context

import nodes

_PACK = str(Path(__file__).parents[3])
# What lies behind one of these is the work of another model.
_RESULTS = ("LATENT", "IMAGE", "CONDITIONING", "SIGMAS", "STRING")


class Node(NamedTuple):
    id: str
    type: str
    inputs: dict[str, Any]
    #: Such as "KSampler (node 3)".
    label: str


def prompt_id() -> str:
    """Any thread. It is empty before the first prompt."""
    return str(get_progress_state().prompt_id)


def running_node_id() -> str | None:
    if context := get_executing_context():
        return str(context.node_id)
    # A node's own threads, such as those that sample on other GPUs, have no context.
    states = list(get_progress_state().nodes.items())
    return next((node_id for node_id, state in states if state["state"] is NodeState.Running), None)


def node_types() -> set[str]:
    return {node.get("class_type") for node in get_progress_state().dynprompt.original_prompt.values()}


def find(node_id: str) -> Node | None:
    prompt = get_progress_state().dynprompt
    if not prompt.has_node(node_id):
        return None
    # A node that another has expanded into is not on the user's canvas.
    shown_id = prompt.get_display_node_id(node_id)
    sent, shown = prompt.get_node(node_id), prompt.get_node(shown_id)
    kind = shown.get("class_type")
    title = (shown.get("_meta") or {}).get("title") or nodes.NODE_DISPLAY_NAME_MAPPINGS.get(kind) or kind
    return Node(node_id, sent.get("class_type"), sent.get("inputs") or {}, f"{title} (node {shown_id})")


def all_nodes() -> Iterator[Node]:
    return filter(None, map(find, sorted(get_progress_state().dynprompt.all_node_ids())))


def suppliers(node_id: str) -> Iterator[Node]:
    """A node, and then those that its models have passed through, the nearest first."""
    waiting, seen = deque(filter(None, [find(node_id)])), {node_id}
    while waiting:
        yield (node := waiting.popleft())
        for source_id, slot in filter(is_link, node.inputs.values()):
            source = None if source_id in seen else find(source_id)
            if source and _output_type(source, int(slot)) not in _RESULTS:
                seen.add(source_id)
                waiting.append(source)


def _output_type(node: Node, slot: int) -> str | None:
    types = getattr(nodes.NODE_CLASS_MAPPINGS.get(node.type), "RETURN_TYPES", None) or ()
    return str(types[slot]) if slot < len(types) else None


def failure() -> dict[str, str] | None:
    """The error that ended the prompt, if the pack raised it."""
    from server import PromptServer

    # Not through the queue's lock, which is held for as long as a command from the panel runs.
    history = getattr(getattr(getattr(PromptServer, "instance", None), "prompt_queue", None), "history", {})
    status = history.get(prompt_id(), {}).get("status") or {}
    for event, detail in status.get("messages", ()):
        if event == "execution_error" and _PACK in "".join(detail["traceback"][-1:]):
            node = find(detail["node_id"])
            place = node.label if node else detail["node_type"]
            return {"node": place, "text": detail["exception_message"].strip().partition("\n")[0]}
    return None
