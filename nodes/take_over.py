"""The prompt hook: while the switch is on, it has a stand-in run in the place of each stock loader."""

from __future__ import annotations

import logging
from typing import Any

from ..workflows import OTHER_LOADERS, PAGED_LOADERS, STOCK_LOADERS, stand_in_for
from . import switch
from .host.server import registered

Json = dict[str, Any]

log = logging.getLogger("paged_quant")
_last_prompt: Json = {"loaders": None, "error": None}


class _TakenOver(dict[str, Any]):
    """A node that holds what the user sent, and gives the stand-in to whoever subscripts it.

    The host runs the same object that it writes into pictures and the history. It runs a node by
    subscripting it, and writes it by listing its items.
    """

    def __init__(self, sent: Json, running: Json) -> None:
        super().__init__(sent)
        self._running = running

    def __getitem__(self, key: str) -> Any:
        return self._running[key] if key in self._running else super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        """The host notes the stand-in's fingerprint here, which has no place in a stock workflow."""
        self._running[key] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _TakenOver, (dict(self.items()), dict(self._running))


def last_prompt() -> Json:
    """What the hook did with the prompt that was queued last."""
    return _last_prompt


def on_prompt(request: Json) -> Json:
    """Never changes `request`, so that a failure at any point leaves it as it came."""
    global _last_prompt
    _last_prompt = {"loaders": None, "error": None}
    try:
        settings = switch.current() | switch.checked((request.get("extra_data") or {}).get("paged_quant", {}))
        if not settings.pop("take_over") or "prompt" not in request:
            return request
        prompt, loaders = _take_over(request["prompt"], settings)
    except Exception as error:
        log.exception("PagedQuant leaves this prompt as it came")
        _last_prompt = {"loaders": None, "error": str(error)}
        return request
    _last_prompt = {"loaders": loaders, "error": None}
    return {**request, "prompt": prompt}


def _take_over(sent: Json, options: Json) -> tuple[Json, list[Json]]:
    prompt, loaders = dict(sent), []
    for node_id, node in sent.items():
        loader, inputs = node.get("class_type"), node.get("inputs", {})
        if loader in STOCK_LOADERS:
            reason = _obstacle(loader, inputs)
            if reason is None:
                running = {"class_type": stand_in_for(loader), "inputs": {**inputs, **options}}
                prompt[node_id] = _TakenOver(node, running)
        elif loader in OTHER_LOADERS:
            reason = OTHER_LOADERS[loader]
        elif _is_foreign_loader(loader, inputs):
            reason = "PagedQuant has no loader of this kind"
        else:
            continue
        loaders.append({"node": node_id, "loader": loader, "reason": reason})
    return prompt, loaders


def _obstacle(loader: str, inputs: Json) -> str | None:
    """A node that the host will refuse stays, so that the user reads the host's own words about it."""
    if not registered.is_installed(loader):
        return None
    for name, widget in registered.widgets(loader).items():
        value = inputs.get(name, widget.default)
        if widget.required and name not in inputs:
            return f"its {name} is not given"
        if name not in STOCK_LOADERS[loader].widgets and value != widget.default:
            return f"it sets {name}, which PagedQuant's loader lacks"
        if widget.choices is not None and not isinstance(value, list) and value not in widget.choices:
            return f"ComfyUI does not list its {name}, {value}"
    return None


def _is_foreign_loader(node_type: Any, inputs: Json) -> bool:
    if node_type in PAGED_LOADERS or not registered.gives_a_model(node_type):
        return False
    return not any(isinstance(value, list) for value in inputs.values())
