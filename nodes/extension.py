"""What the pack offers to ComfyUI."""

from __future__ import annotations

from comfy_api.latest import ComfyExtension, io

from .files import InspectCheckpoint, SaveQuantizedModel
from .loaders import LoadQuantizedCheckpoint, LoadQuantizedCLIP, LoadQuantizedModel
from .replay import ReplaySteps
from .routes import add_routes
from .stats import VBARStats
from .watermark import SetCLIPWatermark, SetVRAMWatermark


class PagedQuantExtension(ComfyExtension):
    async def on_load(self) -> None:
        add_routes()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            LoadQuantizedModel,
            LoadQuantizedCLIP,
            LoadQuantizedCheckpoint,
            SetVRAMWatermark,
            SetCLIPWatermark,
            ReplaySteps,
            VBARStats,
            SaveQuantizedModel,
            InspectCheckpoint,
        ]
