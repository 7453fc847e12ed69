"""What the pack offers to ComfyUI."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from .commands import unlock_all_ram
from .compare import routes as compare_routes
from .compare.hidden_nodes import CallBack, RunAgain
from .files import InspectCheckpoint, SaveQuantizedModel
from .host.server.console import escape_what_the_log_cannot_encode
from .host.server.web_server import add_free_hook, add_prompt_hook
from .loaders import (
    LoadQuantizedCheckpoint,
    LoadQuantizedCLIP,
    LoadQuantizedLTXEncoder,
    LoadQuantizedModel,
    LoadQuantizedVAE,
)
from .replay import ReplaySteps
from .routes import add_routes
from .side_loaders import side_loader_nodes
from .stand_ins import stand_in_nodes
from .stats import VBARStats
from .take_over import on_prompt
from .watermark import SetCLIPWatermark, SetVRAMWatermark


class PagedQuantExtension(ComfyExtension):
    async def on_load(self) -> None:
        escape_what_the_log_cannot_encode()
        add_routes()
        compare_routes.add_routes()
        add_prompt_hook(on_prompt)
        add_free_hook(unlock_all_ram)

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            LoadQuantizedModel,
            LoadQuantizedCLIP,
            LoadQuantizedCheckpoint,
            LoadQuantizedLTXEncoder,
            LoadQuantizedVAE,
            SetVRAMWatermark,
            SetCLIPWatermark,
            ReplaySteps,
            VBARStats,
            SaveQuantizedModel,
            InspectCheckpoint,
            *stand_in_nodes(),
            *side_loader_nodes(),
            CallBack,
            RunAgain,
        ]
