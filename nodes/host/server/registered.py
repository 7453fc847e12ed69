"""The nodes that the host has registered: its own and other packs'."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import comfy.model_management

import nodes


class Widget(NamedTuple):
    required: bool
    #: None for an input that is no menu.
    choices: list[Any] | None
    default: Any


def is_installed(node_type: str) -> bool:
    return node_type in nodes.NODE_CLASS_MAPPINGS


def gives_a_model(node_type: str) -> bool:
    outputs = getattr(nodes.NODE_CLASS_MAPPINGS.get(node_type), "RETURN_TYPES", ())
    return any(str(output) in ("MODEL", "CLIP") for output in outputs)


def widgets(node_type: str) -> dict[str, Widget]:
    declared, found = nodes.NODE_CLASS_MAPPINGS[node_type].INPUT_TYPES(), {}
    for group in ("required", "optional"):
        for name, (kind, *rest) in declared.get(group, {}).items():
            options = rest[0] if rest else {}
            choices = kind if isinstance(kind, list) else options.get("options")
            found[name] = Widget(group == "required", choices, options.get("default", (choices or [None])[0]))
    return found


def run(node_type: str, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
    """A node's outputs. Like the host, it passes only the inputs that the node declares."""
    node, declared = nodes.NODE_CLASS_MAPPINGS[node_type](), widgets(node_type)
    result = getattr(node, node.FUNCTION)(**{name: inputs[name] for name in inputs if name in declared})
    return tuple(getattr(result, "args", result))


def is_interruption(error: BaseException) -> bool:
    return isinstance(error, comfy.model_management.InterruptProcessingException)
