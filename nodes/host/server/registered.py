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


def is_from_another_pack(node_type: str) -> bool:
    node = nodes.NODE_CLASS_MAPPINGS.get(node_type)
    is_ours = getattr(node, "__module__", "").startswith(__name__.partition(".host.")[0])
    return not is_ours and str(getattr(node, "RELATIVE_PYTHON_MODULE", "")).startswith("custom_nodes")


def outputs(node_type: str) -> list[str]:
    """The type of each. A menu's is COMBO."""
    return list(map(_type_name, getattr(nodes.NODE_CLASS_MAPPINGS.get(node_type), "RETURN_TYPES", ())))


def gives_a_model(node_type: str) -> bool:
    return not {"MODEL", "CLIP"}.isdisjoint(outputs(node_type))


def is_output(node_type: str) -> bool:
    return getattr(nodes.NODE_CLASS_MAPPINGS.get(node_type), "OUTPUT_NODE", False) is True


def is_billed(node_type: str) -> bool:
    """Whether it calls a service that charges the user's Comfy account."""
    return bool(getattr(nodes.NODE_CLASS_MAPPINGS.get(node_type), "API_NODE", False))


def inputs(node_type: str) -> dict[str, str]:
    """The type of each, by name."""
    declared = nodes.NODE_CLASS_MAPPINGS[node_type].INPUT_TYPES() if is_installed(node_type) else {}
    groups = (declared.get(group, {}) for group in ("required", "optional"))
    return {name: _type_name(kind) for group in groups for name, (kind, *_) in group.items()}


def hidden_inputs(node_type: str) -> set[str]:
    """What the host hands to the node unasked, such as PROMPT."""
    hidden = nodes.NODE_CLASS_MAPPINGS[node_type].INPUT_TYPES().get("hidden", {})
    return {kind if isinstance(kind, str) else kind[0] for kind in hidden.values() if kind}


def _type_name(kind: Any) -> str:
    # Packs write "any type" as a subclass of str that equals every other string.
    return str.__str__(kind) if isinstance(kind, str) else "COMBO"


def widgets(node_type: str) -> dict[str, Widget]:
    declared, found = nodes.NODE_CLASS_MAPPINGS[node_type].INPUT_TYPES(), {}
    for group in ("required", "optional"):
        for name, (kind, *rest) in declared.get(group, {}).items():
            options = rest[0] if rest else {}
            choices = kind if isinstance(kind, list) else options.get("options")
            found[name] = Widget(group == "required", choices, options.get("default", (choices or [None])[0]))
    return found


def run(node_type: str, given: Mapping[str, Any]) -> tuple[Any, ...]:
    """A node's outputs. Like the host, it passes only the inputs that the node declares."""
    node, declared = nodes.NODE_CLASS_MAPPINGS[node_type](), widgets(node_type)
    result = getattr(node, node.FUNCTION)(**{name: given[name] for name in given if name in declared})
    return tuple(getattr(result, "args", result))


def is_interruption(error: BaseException) -> bool:
    return isinstance(error, comfy.model_management.InterruptProcessingException)
