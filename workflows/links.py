"""Follows the links of a workflow in API form."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

Json = dict[str, Any]


def is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and type(value[1]) is int


def links_of(prompt: Json, node_id: str) -> dict[str, list[Any]]:
    """By input: the id of the node that it comes from, and the index of that node's output."""
    inputs = prompt[node_id].get("inputs", {})
    return {name: value for name, value in inputs.items() if is_link(value) and value[0] in prompt}


def ancestors(
    prompt: Json, node_ids: Iterable[str], follows: Callable[[str, int], bool] = lambda source, slot: True
) -> set[str]:
    """The nodes that these depend on, through the links that `follows` accepts."""
    found, stack = set(), list(node_ids)
    while stack:
        for source, slot in links_of(prompt, stack.pop()).values():
            if source not in found and follows(source, slot):
                found.add(source)
                stack.append(source)
    return found


def needed_for(prompt: Json, node_ids: Collection[str]) -> Json:
    """These nodes and all that they depend on, in the prompt's order."""
    needed = {*node_ids, *ancestors(prompt, node_ids)}
    return {node_id: node for node_id, node in prompt.items() if node_id in needed}
