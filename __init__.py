"""ComfyUI's entry point."""

from __future__ import annotations

from typing import Any

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> Any:
    # Imported late: this file also loads where there is no ComfyUI.
    from .nodes.extension import PagedQuantExtension

    return PagedQuantExtension()
