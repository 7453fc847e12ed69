"""The HTTP routes that the panel and headless clients use."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import Future

from aiohttp import web

from .. import runtime
from .host import safe_point, stock_pager
from .host.web_server import route_table
from .stats import snapshot

# How long a request waits for a safe point. An idle server reaches one at once, a busy one at its next step.
_CENSUS_WAIT_SECONDS = 0.05
_COMMAND_WAIT_SECONDS = 2.0


def add_routes() -> None:
    routes = route_table()
    routes.get("/paged_quant/stats")(_stats)
    routes.get("/paged_quant/layers/{id}")(_layers)
    routes.post("/paged_quant/prioritize/{id}")(_prioritize)
    routes.post("/paged_quant/release/{id}")(_release)


async def _stats(_: web.Request) -> web.Response:
    await _finishes(stock_pager.request_census(), _CENSUS_WAIT_SECONDS)
    return web.json_response(snapshot(), headers={"Cache-Control": "no-store"})


async def _layers(request: web.Request) -> web.Response:
    model_id = _loaded_id(request)
    model = _our_model(model_id)
    layers = model.layers() if model else stock_pager.census().layers.get(model_id, [])
    return web.json_response({"layers": layers}, headers={"Cache-Control": "no-store"})


async def _prioritize(request: web.Request) -> web.Response:
    return await _command(request, lambda model: model.prioritize(), stock_pager.prioritize)


async def _release(request: web.Request) -> web.Response:
    return await _command(request, lambda model: model.release("released on request"), stock_pager.release)


async def _command(
    request: web.Request, on_ours: Callable[[runtime.PagedModel], object], on_hosts: Callable[[int], None]
) -> web.Response:
    model_id = _loaded_id(request)

    def run() -> None:
        # Looked up only now, so that a waiting command keeps no model alive.
        model = _our_model(model_id)
        if model:
            on_ours(model)
        else:
            on_hosts(model_id)

    outcome = safe_point.submit(run)
    if not await _finishes(outcome, _COMMAND_WAIT_SECONDS):
        return web.json_response({"status": "queued"}, status=202)
    if error := outcome.exception():
        raise _refusal(web.HTTPInternalServerError, str(error))
    return web.json_response({"status": "done"})


async def _finishes(outcome: Future[None], seconds: float) -> bool:
    # Polled rather than awaited: callbacks cannot be taken off a future, and pile up during a long node.
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not outcome.done() and loop.time() < deadline:
        await asyncio.sleep(0.025)
    return outcome.done()


def _our_model(model_id: int) -> runtime.PagedModel | None:
    return next((model for model in runtime.live_models() if model.id == model_id), None)


def _loaded_id(request: web.Request) -> int:
    text = request.match_info["id"]
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise _refusal(web.HTTPBadRequest, "The model's id must be a whole number from /paged_quant/stats.")
    model_id = int(text)
    if _our_model(model_id) is None and model_id not in stock_pager.census().layers:
        raise _refusal(web.HTTPNotFound, f"No loaded model has id {model_id}; /paged_quant/stats lists them.")
    return model_id


def _refusal(kind: type[web.HTTPError], message: str) -> web.HTTPError:
    return kind(text=json.dumps({"error": message}), content_type="application/json")
