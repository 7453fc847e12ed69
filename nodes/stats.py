"""The statistics snapshot, and the node that returns it."""

from __future__ import annotations

import json
import time
from typing import Any

import numpy as np
import psutil
import torch
from comfy_api.latest import io

from .. import aimdo, runtime
from .advice import advise, advise_run
from .host import stock_pager
from .page_image import draw_pages

SCHEMA = 1


def snapshot() -> dict[str, Any]:
    """Everything the panel shows. Any thread: it takes no lock of the pager's and never syncs a device."""
    census = stock_pager.census()
    entries = [model.stats() for model in runtime.live_models()] + census.models
    models = [{**entry, "advice": advise(entry)} for entry in entries]
    devices = {stock_pager.main_device(), *(model["device"] for model in models)}
    return {
        "schema": SCHEMA,
        "time": time.time(),
        "advice": advise_run(models),
        "devices": [_device_entry(name, models, census.torch_weight_bytes[name]) for name in sorted(devices)],
        "models": models,
        "unpaged_models": census.unpaged,
    }


def _device_entry(name: str, models: list[dict[str, Any]], torch_weight_bytes: int) -> dict[str, Any]:
    def total_of(owner: str, *fields: str) -> int:
        here = (model for model in models if model["device"] == name and model["owner"] == owner)
        return sum(model[field] for model in here for field in fields)

    device = torch.device(name)
    free, total = aimdo.device_memory(device)
    paged = total_of("paged_quant", "resident_bytes", "staging_bytes", "adapter_bytes")
    if device.type == "cuda":
        statistics = torch.cuda.memory_stats_as_nested_dict(device)
        allocated = statistics["reserved_bytes"]["all"]["current"] if statistics else 0
        weights_among_them = torch_weight_bytes + total_of("paged_quant", "adapter_bytes")
    else:
        memory = psutil.Process().memory_info()
        allocated = memory.rss - getattr(memory, "shared", 0)
        weights_among_them = torch_weight_bytes + paged

    # The parts are read at slightly different moments; each is clipped so that they add up to the total.
    entry = {"device": name, "total_bytes": total, "free_bytes": free}
    rest = total - free
    for part, size in (
        ("paged_bytes", paged),
        ("host_bytes", torch_weight_bytes + total_of("comfy", "resident_bytes")),
        ("activation_bytes", allocated - weights_among_them),
    ):
        entry[part] = max(0, min(size, rest))
        rest -= entry[part]
    return {**entry, "other_bytes": rest}


class VBARStats(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        passed = io.MatchType.Template("after")
        return io.Schema(
            node_id="VBARStats",
            display_name="VBAR Stats",
            category="paged_quant",
            description="Shows which pages of each model are in VRAM, and what limits the run.",
            inputs=[
                io.MatchType.Input(
                    "after",
                    template=passed,
                    optional=True,
                    tooltip="Connect any output, such as the sampler's latent, to take the statistics "
                    "after that node has run.",
                )
            ],
            outputs=[
                io.MatchType.Output(passed, display_name="after", tooltip="The input, unchanged."),
                io.String.Output(display_name="json", tooltip="The statistics as JSON text."),
                io.Image.Output(display_name="page_map", tooltip="A picture of every model's pages."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> float:
        # NaN never equals itself, so the host never serves an old snapshot from its cache.
        return float("nan")

    @classmethod
    def execute(cls, after: Any = None) -> io.NodeOutput:
        stock_pager.take_census()
        stats = snapshot()
        pixels = np.asarray(draw_pages(stats["models"]), dtype=np.float32) / 255
        return io.NodeOutput(
            after, json.dumps(stats), torch.from_numpy(pixels)[None], ui={"vbar_stats": [stats]}
        )
