"""Swaps every loader of a workflow, in either of its two forms."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from . import ui_form
from .loaders import DIRECTIONS, Replacement, Stays
from .plans import Planner, files_linked
from .ui_form import ORIGIN, Json


class WorkflowError(ValueError):
    """The message is a clause that says what is wrong, then the fix."""


class NoWorkflow(WorkflowError):
    """Sound JSON that is something else."""


@dataclass
class Swapped:
    workflow: Json
    count: int = 0
    #: What stays as it was, is dropped or is needed, one sentence each.
    notes: list[str] = field(default_factory=list)

    def record(self, place: str, outcome: Replacement | Stays | None) -> None:
        if isinstance(outcome, Stays):
            self.notes.append(f"{place} stays: {outcome}.")
        elif outcome is not None:
            self.count += 1
            self.notes += [f"{place}: {note}." for note in outcome.notes]


def swap_loaders(
    workflow: Any,
    to: str,
    options: Mapping[str, str] | None = None,
    obstacle: Callable[[str], str | None] = lambda _: None,
) -> Swapped:
    """Returns a copy whose loaders are ours (`to="paged"`) or stock ones (`to="stock"`).

    `options` and `obstacle` are those of `Planner`.
    """
    if to not in DIRECTIONS:
        raise WorkflowError(f"the direction is {to!r}. Choose one of: {', '.join(DIRECTIONS)}.")
    try:
        result, planner = Swapped(copy.deepcopy(workflow)), Planner(to, options or {}, obstacle)
        if isinstance(workflow, dict) and isinstance(workflow.get("nodes"), list):
            for place, outcome in ui_form.swap_nodes(result.workflow, planner):
                result.record(place, outcome)
        else:
            nodes = _api_nodes(result.workflow)
            for node_id, node in nodes.items():
                result.record(f"Node {node_id} ({node['class_type']})", _swap_api_node(node, nodes, planner))
    except (AttributeError, LookupError, RecursionError, TypeError) as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise WorkflowError(
            f"this workflow is not as ComfyUI writes them ({detail}). Open it in ComfyUI and save it again."
        ) from error
    return result


def _api_nodes(workflow: Any) -> dict[str, Json]:
    """Those of an exported prompt, or of a whole request to /prompt."""
    prompt = workflow.get("prompt", workflow) if isinstance(workflow, dict) else None
    entries = prompt.items() if isinstance(prompt, dict) else ()
    nodes = {key: node for key, node in entries if isinstance(node, dict) and "class_type" in node}
    if not nodes:
        raise NoWorkflow("this JSON holds no workflow. In ComfyUI, write one with Export or Export (API).")
    return nodes


def _swap_api_node(node: Json, nodes: dict[str, Json], planner: Planner) -> Replacement | Stays | None:
    inputs = node.get("inputs", {})
    linked = [name for name, value in inputs.items() if isinstance(value, list)]
    try:
        plan = planner.plan(node["class_type"], inputs, linked, node.get(ORIGIN, {}))
        if plan is None:
            return None
        for name in files_linked(plan, linked):
            planner.check_files(plan, nodes.get(inputs[name][0], {}).get("inputs", {}).values())
    except Stays as reason:
        return reason
    node.pop(ORIGIN, None)
    node.update(class_type=plan.type, inputs=plan.values)
    if plan.origin:
        node[ORIGIN] = plan.origin
    return plan
