"""Swaps loaders in the form that the frontend saves, where other parts refer to a node's inputs."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from .loaders import DEFAULTS, PAGED_LOADERS, STOCK_LOADERS, Replacement, Stays, is_gguf
from .plans import Planner, files_linked

Json = dict[str, Any]

#: Where a swapped node keeps what the way back needs.
ORIGIN = "paged_quant_origin"
# These name the pack that a node comes from, and would send ComfyUI-Manager to the wrong one.
_PACK_PROPERTIES = ("cnr_id", "aux_id", "ver")
_SEARCH_NAME = "Node name for S&R"
_WIDGETS = {**PAGED_LOADERS, **{name: loader.widgets for name, loader in STOCK_LOADERS.items()}}


def swap_nodes(workflow: Json, planner: Planner) -> Iterator[tuple[str, Replacement | Stays | None]]:
    """Changes `workflow` in place, and yields where each node is and what became of it."""
    graphs, text = list(_graphs(workflow)), json.dumps(workflow)
    for graph in graphs:
        inside = "" if graph is workflow else f' in subgraph "{graph.get("name", graph["id"])}"'
        instances = [node for other in graphs for node in other["nodes"] if node["type"] == graph.get("id")]
        # The lists of [node, widget] that a subgraph's node, and the workflow as an app, show.
        exposed = [node.get("properties", {}).get("proxyWidgets") for node in instances]
        exposed.append((workflow.get("extra") or {}).get("linearData", {}).get("inputs"))
        references = [entry for entries in exposed if isinstance(entries, list) for entry in entries]
        for node in graph["nodes"]:
            place = f"Node {node['id']} ({node['type']}){inside}"
            try:
                plan = _plan(node, planner)
                if plan is not None:
                    _check_outside_files(node, plan, graph, instances)
                    for name in files_linked(plan, _linked(node)):
                        planner.check_files(plan, _values_at(node, name, graph, instances))
                    _rename_references(node, plan, references)
                    _apply(node, plan, graph, text)
            except Stays as reason:
                yield place, reason
            else:
                yield place, plan
    for name, group in (workflow.get("extra") or {}).get("groupNodes", {}).items():
        for node in group["nodes"]:
            if node["type"] in (STOCK_LOADERS if planner.to == "paged" else PAGED_LOADERS):
                yield f'{node["type"]} in group node "{name}"', Stays("make the group a subgraph first")


def _graphs(graph: Json) -> Iterator[Json]:
    yield graph
    for subgraph in (graph.get("definitions") or {}).get("subgraphs", ()):
        yield from _graphs(subgraph)


def _linked(node: Json) -> list[str]:
    return [slot["name"] for slot in node.get("inputs") or () if slot.get("link") is not None]


def _plan(node: Json, planner: Planner) -> Replacement | None:
    if node["type"] not in _WIDGETS:
        return planner.plan(node["type"], {}, (), {})
    widgets, saved = _WIDGETS[node["type"]], node.get("widgets_values") or []
    # A later ComfyUI may have given the loader more widgets.
    names = [*widgets, *(f"number {index + 1}" for index in range(len(widgets), len(saved)))]
    values = dict(saved) if isinstance(saved, dict) else dict(zip(names, saved, strict=False))
    return planner.plan(node["type"], values, _linked(node), node.get("properties", {}).get(ORIGIN, {}))


def _check_outside_files(node: Json, plan: Replacement, graph: Json, instances: list[Json]) -> None:
    if plan.type in STOCK_LOADERS and "GGUF" not in plan.type and _linked(node):
        for value in filter(is_gguf, _given_from_outside(graph, instances)):
            raise Stays(f"its subgraph is given {value}, which {plan.type} could not read")


def _values_at(node: Json, name: str, graph: Json, instances: list[Json]) -> list[Any]:
    """What a linked input may get: the values of the node at the link's start, or of the subgraph's nodes."""
    link_id = next(slot["link"] for slot in node["inputs"] if slot["name"] == name)
    links = [
        [link["id"], link["origin_id"]] if isinstance(link, dict) else link for link in graph["links"] if link
    ]
    origin = next((str(link[1]) for link in links if link[0] == link_id), None)
    if sources := [other for other in graph["nodes"] if str(other["id"]) == origin]:
        return list(sources[0].get("widgets_values") or ())
    return _given_from_outside(graph, instances)


def _given_from_outside(graph: Json, instances: list[Json]) -> list[Any]:
    """A subgraph's node holds the values of the inputs that it exposes, and may name other files."""
    inner = [value for other in graph["nodes"] for value in other.get("widgets_values") or ()]
    return [value for each in instances for value in each.get("widgets_values") or () if value not in inner]


def _rename_references(node: Json, plan: Replacement, references: list[list[Any]]) -> None:
    for entry in references:
        # Newer frontends name a widget as "graph:node:widget".
        *graph, node_id, widget = (
            str(entry[0]).split(":") if str(entry[0]).count(":") == 2 else (entry[0], None)
        )
        if str(node_id) == str(node["id"]):
            entry[1] = plan.names.get(entry[1], entry[1])
            if widget:
                entry[0] = f"{graph[0]}:{node_id}:{plan.names.get(widget, widget)}"


def _apply(node: Json, plan: Replacement, graph: Json, text: str) -> None:
    properties = node.setdefault("properties", {})
    earlier = properties.pop(ORIGIN, {})
    pack = {key: properties.pop(key) for key in _PACK_PROPERTIES if key in properties}
    old_slots = [slot["name"] for slot in node.get("inputs") or ()]
    values = [plan.values.get(name, DEFAULTS.get(name)) for name in plan.widgets]
    slots = list(plan.widgets)
    if plan.type in PAGED_LOADERS:
        properties[ORIGIN] = {
            **plan.origin,
            "type": node["type"],
            "pack": pack,
            "inputs": old_slots,
            "widgets": len(node.get("widgets_values") or ()),
        }
    elif earlier.get("type") == plan.type:
        properties.update(earlier["pack"])
        # Older frontends saved only the linked inputs, and older loaders had fewer widgets.
        slots = list(dict.fromkeys([*earlier["inputs"], *(plan.names[name] for name in _linked(node))]))
        if all(DEFAULTS.get(name) == plan.values.get(name) for name in plan.widgets[earlier["widgets"] :]):
            values = values[: earlier["widgets"]]

    # A file name prefix may quote a widget by this name, as in %UNETLoader.unet_name%.
    if properties.get(_SEARCH_NAME) == node["type"] and f"%{node['type']}." not in text:
        properties[_SEARCH_NAME] = plan.type
    kept = {plan.names.get(slot["name"]): slot for slot in node.get("inputs") or ()}
    node.update(type=plan.type, inputs=[_slot(name, kept.get(name)) for name in slots], widgets_values=values)
    if "widgets_values_named" in node:
        node["widgets_values_named"] = dict(zip(plan.widgets, values, strict=False))
    new_slots = [plan.names.get(name) for name in old_slots]
    _move_links(graph, node, {old: slots.index(name) for old, name in enumerate(new_slots) if name in slots})


def _slot(name: str, old: Json | None) -> Json:
    if old is None:
        return {"name": name, "type": "COMBO", "widget": {"name": name}, "link": None}
    slot = {**old, "name": name}
    if old.get("localized_name") == old["name"]:
        slot["localized_name"] = name
    if "widget" in old:
        slot["widget"] = {**old["widget"], "name": name}
    return slot


def _move_links(graph: Json, node: Json, moves: dict[int, int]) -> None:
    for link in filter(None, (*(graph.get("links") or ()), *(graph.get("floatingLinks") or ()))):
        # The root graph saves a link as a list, and a subgraph as an object.
        target, slot = ("target_id", "target_slot") if isinstance(link, dict) else (3, 4)
        if str(link[target]) == str(node["id"]):
            link[slot] = moves.get(link[slot], link[slot])
