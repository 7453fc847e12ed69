"""The prompt hook: while the switch is on, it has stand-ins run in the place of the loaders."""

from __future__ import annotations

import logging
from typing import Any

from ..workflows import FILE_INPUTS, OTHER_LOADERS, PAGED_LOADERS, SIDE_LOADERS, STOCK_LOADERS
from ..workflows.links import ancestors, is_link
from ..workflows.loaders import is_pickle
from ..workflows.other_packs import EQUIVALENTS, Equivalent
from . import record, stand_ins, switch
from .host.server import registered
from .host.server.taken_over import TakenOver, as_it_runs

Json = dict[str, Any]

_OF_MODELS = ("LoadQuantizedModel", "LoadQuantizedCheckpoint")
_BESIDE_STOCK = "it may work beside a diffusion model that is not paged"
_PLAIN = {"STRING", "COMBO", "INT", "FLOAT", "BOOLEAN"}

log = logging.getLogger("paged_quant")
_last_prompt: Json = {"loaders": None, "error": None}


def last_prompt() -> Json:
    """What the hook did with the prompt that was queued last."""
    return _last_prompt


def on_prompt(request: Json) -> Json:
    """Never changes `request`, so that a failure at any point leaves it as it came."""
    global _last_prompt
    _last_prompt = {"loaders": None, "error": None}
    if "prompt" not in request:
        return request
    try:
        prompt, loaders, extra_data = request["prompt"], None, request.get("extra_data") or {}
        settings = switch.current() | switch.checked(extra_data.get("paged_quant", {}))
        if settings.pop("take_over"):
            prompt, loaders = take_over(prompt, settings)
        extra_data = record.with_record(extra_data, prompt, stand_ins.declined_among)
    except Exception as error:
        log.exception("PagedQuant leaves this prompt as it came")
        _last_prompt = {"loaders": None, "error": str(error)}
        return request
    _last_prompt = {"loaders": loaders, "error": None}
    return {**request, "prompt": prompt, "extra_data": extra_data}


def take_over(sent: Json, options: Json) -> tuple[Json, list[Json]]:
    """The prompt to run, and each of its loaders, with the reason if it stays as it is."""
    prompt, loaders = dict(sent), []
    for node_id, node in sent.items():
        loader, inputs = node.get("class_type"), node.get("inputs", {})
        # ComfyUI-GGUF's loaders run without their pack, which ComfyUI would otherwise ask for.
        if loader in STOCK_LOADERS or (loader in EQUIVALENTS and registered.is_installed(loader)):
            reason = _obstacle(loader, inputs)
            if reason is None:
                prompt[node_id] = TakenOver(node, options)
        elif loader in OTHER_LOADERS:
            reason = OTHER_LOADERS[loader]
        elif _is_foreign_loader(sent, node_id):
            reason = "PagedQuant has no loader of this kind"
        else:
            continue
        loaders.append({"node": node_id, "loader": loader, "reason": reason})
    is_all_ours = _pages_every_sampled_model(prompt, loaders)
    for node_id, node in sent.items():
        if (loader := node.get("class_type")) in SIDE_LOADERS and registered.is_installed(loader):
            is_apart = SIDE_LOADERS[loader].shares_steps and not is_all_ours
            reason = _BESIDE_STOCK if is_apart else _obstacle(loader, node.get("inputs", {}))
            if reason is None:
                prompt[node_id] = TakenOver(node, options)
            loaders.append({"node": node_id, "loader": loader, "reason": reason})
    return prompt, loaders


def _pages_every_sampled_model(prompt: Json, loaders: list[Json]) -> bool:
    """A model of the host's could not evict a ControlNet's pages to make room for its activations."""
    if any(each["reason"] and "MODEL" in registered.outputs(each["loader"]) for each in loaders):
        return False
    ours = [node for node in map(as_it_runs, prompt.values()) if node.get("class_type") in _OF_MODELS]
    files = [node.get("inputs", {}).get(name) for node in ours for name in FILE_INPUTS]
    return bool(ours) and not any(map(is_pickle, files))


def _obstacle(loader: str, inputs: Json) -> str | None:
    """A node that the host will refuse stays, so that the user reads the host's own words about it."""
    if not registered.is_installed(loader):
        return None
    side = SIDE_LOADERS.get(loader)
    _, names, only, *_ = Equivalent(loader, {side.widget: side.widget}) if side else EQUIVALENTS[loader]
    for name, widget in registered.widgets(loader).items():
        value = inputs.get(name, widget.default)
        if widget.required and name not in inputs:
            return f"its {name} is not given"
        if name in only and value not in only[name]:
            given = "linked" if is_link(value) else value
            return (
                f"its {name} is {given}, and PagedQuant stands in only for {', '.join(map(str, only[name]))}"
            )
        if name not in names and name not in only and value != widget.default:
            return f"it sets {name}, which PagedQuant's loader lacks"
        if widget.choices is not None and not is_link(value) and value not in widget.choices:
            return f"ComfyUI does not list its {name}, {value}"
    return None


def _is_foreign_loader(prompt: Json, node_id: str) -> bool:
    """It gives a model, and none has come to it, whether by itself or inside a bundle."""

    def gives_a_model(each: str) -> bool:
        return registered.gives_a_model(prompt[each].get("class_type"))

    def may_hold_a_model(source: str, slot: int) -> bool:
        return _PLAIN.isdisjoint(registered.outputs(prompt[source].get("class_type"))[slot : slot + 1])

    if prompt[node_id].get("class_type") in PAGED_LOADERS or not gives_a_model(node_id):
        return False
    return not any(map(gives_a_model, ancestors(prompt, [node_id], may_hold_a_model)))
