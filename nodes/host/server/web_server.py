"""The host's HTTP server."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable
from typing import Any

from aiohttp import web

_SPEED_FLAG = re.compile(
    r"--(fast|cpu|gpu-only|(use|disable|force|cache|reserve|fp\d+|bf16)-[\w-]+|\w*vram[\w-]*)"
)


def _server() -> Any:
    from server import PromptServer

    return getattr(PromptServer, "instance", None)


def route_table() -> web.RouteTableDef:
    """Routes added here while the pack loads are served both as they are and under /api."""
    return _server().routes


def refusal(kind: type[web.HTTPError], message: str) -> web.HTTPError:
    return kind(text=json.dumps({"error": message}), content_type="application/json")


def host_version() -> str:
    from comfyui_version import __version__  # type: ignore[import-not-found]

    return str(__version__)


def speed_flags() -> list[str]:
    """Those of the host's command line that bear on speed or memory, without their values."""
    return [found[0] for word in sys.argv[1:] if (found := _SPEED_FLAG.fullmatch(word.partition("=")[0]))]


def add_prompt_hook(hook: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """The hook gets each request to /prompt before the host checks it, and returns the one to use."""
    _server().add_on_prompt_handler(hook)


def add_free_hook(hook: Callable[[], None]) -> None:
    """The hook is called when the host has accepted a request to unload its models.

    The host tells only the models that are still loaded, so this listens to aiohttp's signal for answers.
    """

    async def on_answer(request: web.Request, response: web.StreamResponse) -> None:
        if request.method == "POST" and request.path in ("/free", "/api/free") and response.status == 200:
            asked = await request.json()
            if asked.get("unload_models") or asked.get("free_memory"):
                hook()

    _server().app.on_response_prepare.append(on_answer)


def broadcast(event: str, data: dict[str, Any]) -> None:
    _server().send_sync(event, data)


def has_prompts() -> bool:
    """Whether one is running or waiting."""
    return bool(_server().prompt_queue.get_tasks_remaining())


def running_prompt(prompt_id: str) -> tuple[dict[str, Any], list[str]]:
    """Its nodes and the ids of its outputs. Both are empty in a program that runs prompts with no server."""
    running = _server().prompt_queue.get_current_queue_volatile()[0] if _server() else []
    return next(((item[2], list(item[4])) for item in running if item[1] == prompt_id), ({}, []))
