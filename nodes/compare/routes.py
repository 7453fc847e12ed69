"""The HTTP routes of Compare with stock. The server has one comparison at a time, which every client sees."""

from __future__ import annotations

import asyncio
import json
import platform
from typing import Any

import torch
from aiohttp import web

from ... import aimdo
from ...aimdo.ram import system_ram
from .. import record, switch
from ..host.load import devices
from ..host.server.web_server import host_version, refusal, route_table, speed_flags
from .comparison import Comparison
from .plan import CannotCompare
from .side import MOST_RUNS

Json = dict[str, Any]

_current: Comparison | None = None


def add_routes() -> None:
    routes = route_table()
    routes.get("/paged_quant/compare")(_state)
    routes.get("/paged_quant/compare/values")(_values)
    routes.post("/paged_quant/compare")(_start)
    routes.post("/paged_quant/compare/{id}/try")(_try)
    routes.post("/paged_quant/compare/{id}/cancel")(_cancel)
    routes.post("/paged_quant/compare/{id}/discard")(_discard)
    routes.get(r"/paged_quant/compare/{id}/{side:\d{1,9}}/{result:\d{1,9}}/{frame:\d{1,9}}")(_media)


async def _state(_: web.Request) -> web.Response:
    return web.json_response(_current and _current.state(), headers={"Cache-Control": "no-store"})


async def _values(_: web.Request) -> web.Response:
    return web.json_response(switch.settings_by_value())


async def _start(request: web.Request) -> web.Response:
    global _current
    body = await _body(request)
    _refuse_while_running()
    if obstacle := devices.paging_obstacle(for_encoder=False):
        raise refusal(web.HTTPBadRequest, f"Both sides would run as stock here: {obstacle}.")
    try:
        comparison = Comparison(str(body.get("name", "")), body.get("prompt"), body["settings"], _machine())
        await comparison.check()
    except CannotCompare as error:
        raise refusal(web.HTTPBadRequest, str(error)) from None
    _require_consent(comparison, body)
    _refuse_while_running()  # Checking a prompt can let another request in.
    if _current:
        _current.discard()
    _current = comparison
    comparison.start(request, body["extra_data"])
    return await _state(request)


async def _try(request: web.Request) -> web.Response:
    body = await _body(request)
    comparison = _named(request)
    _refuse_while_running()
    if not comparison.has_results():
        raise refusal(web.HTTPConflict, "This comparison did not finish. Start another.")
    _require_consent(comparison, body)
    comparison.start(request, body["extra_data"], body["settings"])
    return await _state(request)


async def _cancel(request: web.Request) -> web.Response:
    _named(request).cancel()
    return await _state(request)


async def _discard(request: web.Request) -> web.Response:
    global _current
    comparison = _named(request)
    _refuse_while_running()
    comparison.discard()
    _current = None
    return await _state(request)


async def _media(request: web.Request) -> web.Response:
    side, index, frame = (int(request.match_info[name]) for name in ("side", "result", "frame"))
    try:
        content, kind = await asyncio.to_thread(_named(request).result(side, index).media, frame)
    except (LookupError, FileNotFoundError):
        raise refusal(web.HTTPNotFound, "This comparison has no such result to show.") from None
    return web.Response(body=content, content_type=kind, headers={"Cache-Control": "private, max-age=86400"})


async def _body(request: web.Request) -> Json:
    try:
        body = json.loads(await request.read())
        if not isinstance(body, dict) or not isinstance(body.get("extra_data", {}), dict):
            raise ValueError("The body and its extra_data must be objects.")
        settings = switch.checked(body.get("settings", {}))
    except ValueError as error:
        raise refusal(web.HTTPBadRequest, f"The request is wrong. {error}") from None
    if "take_over" in settings:
        raise refusal(web.HTTPBadRequest, "A comparison sets take_over itself. Leave it out.")
    return {"extra_data": {}, **body, "settings": settings}


def _named(request: web.Request) -> Comparison:
    if _current is None or _current.id != request.match_info["id"]:
        raise refusal(web.HTTPNotFound, "That comparison is gone. Start another.")
    return _current


def _refuse_while_running() -> None:
    if _current and _current.status == "running":
        raise refusal(web.HTTPConflict, "A comparison is running. Wait for it, or cancel it.")


def _require_consent(comparison: Comparison, body: Json) -> None:
    if comparison.paid_nodes and body.get("allow_paid") is not True:
        runs = MOST_RUNS * (1 if comparison.has_results() else 2)
        message = f"These nodes may cost money, and would run up to {runs} times: "
        raise refusal(web.HTTPPaymentRequired, f"{message}{', '.join(comparison.paid_nodes)}.")


def _machine() -> list[str]:
    device, card = devices.name_for_commands(), devices.card_name()
    if device != "cpu":
        card += f", {aimdo.device_memory(device)[1] / 2**30:.0f} GiB"
    host, flags = host_version(), " ".join(speed_flags())
    return [
        f"PagedQuant {record.version()}, ComfyUI {host}, torch {torch.__version__}, {platform.system()}",
        f"{card}, {system_ram()[1] / 2**30:.0f} GiB of RAM",
        *([f"Flags: {flags}"] if flags else []),
    ]
