"""The HTTP routes that the panel and headless clients use."""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import json
from concurrent.futures import Future
from typing import Any

from aiohttp import web

from .. import quant
from ..workflows import WorkflowError, swap_loaders
from . import commands, doctor, switch
from .host import stock_pager
from .host.load import devices
from .host.server import folders
from .host.server.web_server import broadcast, has_prompts, refusal, route_table
from .stats import snapshot

# How long a request waits for a safe point. An idle server reaches one at once, a busy one at its next step.
_CENSUS_WAIT_SECONDS = 0.05
_COMMAND_WAIT_SECONDS = 2.0
_NOT_CACHED = {"Cache-Control": "no-store"}


def add_routes() -> None:
    routes = route_table()
    routes.get("/paged_quant/stats")(_stats)
    routes.get("/paged_quant/layers/{id}")(_layers)
    for action in commands.ACTIONS:
        routes.post(f"/paged_quant/{action}/{{id}}")(functools.partial(_command, action))
    routes.get("/paged_quant/switch")(_switch)
    routes.post("/paged_quant/switch")(_set_switch)
    routes.post("/paged_quant/workflow/{to}")(_workflow)
    routes.post("/paged_quant/doctor")(functools.partial(_doctor, asyncio.Lock()))


async def _stats(_: web.Request) -> web.Response:
    await _finishes(stock_pager.request_census(), _CENSUS_WAIT_SECONDS)
    return web.json_response(snapshot(), headers=_NOT_CACHED)


async def _layers(request: web.Request) -> web.Response:
    model_id, census = _loaded_id(request), stock_pager.census()
    if model := commands.our_model(model_id):
        answer = {"layers": model.layers(), "layout": model.stats()["layout"]}
    else:
        layout = next((entry["layout"] for entry in census.models if entry["id"] == model_id), None)
        answer = {"layers": census.layers.get(model_id, []), "layout": layout}
    return web.json_response(answer, headers=_NOT_CACHED)


async def _switch(_: web.Request) -> web.Response:
    return web.json_response(switch.current(), headers=_NOT_CACHED)


async def _set_switch(request: web.Request) -> web.Response:
    try:
        switch.change(await _body(request))
    except ValueError as error:
        raise refusal(web.HTTPBadRequest, str(error)) from None
    except OSError as error:
        message = f"{error.filename} cannot be written ({error.strerror}), so the switch stays as it was."
        raise refusal(web.HTTPInternalServerError, f"{message} Make that folder writable.") from None
    broadcast("paged_quant.switch", dict(switch.current()))
    return await _switch(request)


def _obstacle(name: str) -> str | None:
    """A file that is absent or damaged is none, since the stock loader cannot run it either."""
    for folder in ("diffusion_models", "text_encoders", "checkpoints", "vae"):
        try:
            quant.open_checkpoint(folders.model_path(folder, name))
        except quant.UnsupportedFile as error:
            return error.problem.rstrip(".")
        except (OSError, ValueError):
            continue
    return None


async def _workflow(request: web.Request) -> web.Response:
    arguments = await _body(request), request.match_info["to"], switch.options_in_effect(), _obstacle
    try:
        swapped = await asyncio.to_thread(swap_loaders, *arguments)
    except WorkflowError as error:
        raise refusal(web.HTTPBadRequest, f"Nothing was swapped: {error}") from None
    return web.json_response(dataclasses.asdict(swapped))


async def _doctor(running: asyncio.Lock, _: web.Request) -> web.Response:
    if has_prompts():
        raise refusal(web.HTTPConflict, "Doctor needs the card to itself. Try again when the queue is empty.")
    if running.locked():
        raise refusal(web.HTTPConflict, "Doctor is running already.")
    async with running:
        matmul = switch.options_in_effect().get("matmul", "auto")
        return web.json_response(await asyncio.to_thread(doctor.examine, devices.name_for_commands(), matmul))


async def _body(request: web.Request) -> Any:
    try:
        return json.loads(await request.read())
    except ValueError as error:
        raise refusal(web.HTTPBadRequest, f"The request's body must be JSON ({error}).") from None


async def _command(action: str, request: web.Request) -> web.Response:
    outcome = commands.submit(action, _loaded_id(request))
    if not await _finishes(outcome, _COMMAND_WAIT_SECONDS):
        return web.json_response({"status": "queued"}, status=202)
    if error := outcome.exception():
        raise refusal(web.HTTPInternalServerError, str(error))
    return web.json_response({"status": "done"})


async def _finishes(outcome: Future[None], seconds: float) -> bool:
    # Polled rather than awaited: callbacks cannot be taken off a future, and pile up during a long node.
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not outcome.done() and loop.time() < deadline:
        await asyncio.sleep(0.025)
    return outcome.done()


def _loaded_id(request: web.Request) -> int:
    text = request.match_info["id"]
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise refusal(web.HTTPBadRequest, "The model's id must be a whole number from /paged_quant/stats.")
    model_id = int(text)
    if commands.our_model(model_id) is None and model_id not in stock_pager.census().layers:
        raise refusal(web.HTTPNotFound, f"No loaded model has id {model_id}; /paged_quant/stats lists them.")
    return model_id
