"""The panel's commands to a model, and what became of the last one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .. import runtime
from ..runtime import merged_store
from .host import stock_pager
from .host.server.web_server import has_prompts
from .host.step import safe_point


def _release(model: runtime.PagedModel) -> None:
    model.release("released on request")
    model.unlock_ram()


# What each does to one of our models, and to one in the host's pager.
ACTIONS: dict[str, tuple[Callable[[runtime.PagedModel], object], Callable[[int], None]]] = {
    "prioritize": (lambda model: model.prioritize(), stock_pager.prioritize),
    "release": (_release, stock_pager.release),
}

_last: dict[int, tuple[str, Future[None]]] = {}


def our_model(model_id: int) -> runtime.PagedModel | None:
    return next((model for model in runtime.live_models() if model.id == model_id), None)


def submit(action: str, model_id: int) -> Future[None]:
    on_ours, on_hosts = ACTIONS[action]

    def run() -> None:
        # Looked up only now, so that a waiting command keeps no model alive.
        model = our_model(model_id)
        if model:
            on_ours(model)
        else:
            on_hosts(model_id)

    outcome = safe_point.submit(run)
    _last[model_id] = action, outcome
    return outcome


def unlock_all_ram() -> None:
    """For /free. The host unloads only the models on its list, and one that it has dropped keeps its RAM.

    While a prompt runs, its models still need theirs, so those on the list are left to the host.
    """
    ids = [] if has_prompts() else [model.id for model in runtime.live_models()]

    def run() -> None:
        for model in filter(None, map(our_model, ids)):
            model.unlock_ram()

    if ids:
        safe_point.submit(run)
    safe_point.after_the_prompts(functools.partial(merged_store.drop_all, merged_store.now()))


def last(model_id: int) -> dict[str, Any] | None:
    if model_id not in _last:
        return None
    action, outcome = _last[model_id]
    if not outcome.done():
        return {"action": action, "status": "queued", "error": None}
    error = outcome.exception()
    return {"action": action, "status": "failed" if error else "done", "error": error and str(error)}
