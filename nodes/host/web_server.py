"""The host's HTTP server."""

from __future__ import annotations

from aiohttp import web


def route_table() -> web.RouteTableDef:
    """Routes added here while the pack loads are served both as they are and under /api."""
    from server import PromptServer

    return PromptServer.instance.routes
