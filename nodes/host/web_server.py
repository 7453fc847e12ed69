"""The host's HTTP server."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from aiohttp import web


def _server() -> Any:
    from server import PromptServer

    return PromptServer.instance


def route_table() -> web.RouteTableDef:
    """Routes added here while the pack loads are served both as they are and under /api."""
    return _server().routes


def add_prompt_hook(hook: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """The hook gets each request to /prompt before the host checks it, and returns the one to use."""
    _server().add_on_prompt_handler(hook)


def broadcast(event: str, data: dict[str, Any]) -> None:
    _server().send_sync(event, data)


def has_prompts() -> bool:
    """Whether one is running or waiting."""
    return bool(_server().prompt_queue.get_tasks_remaining())
