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
from ..aimdo.ram import system_ram
from ..runtime.budget import torch_memory
from ..workflows import PAGED_LOADERS
from . import commands, switch, take_over
from .advice import advise, advise_run
from .host import stock_pager
from .host.load import declined
from .host.load.devices import name_for_commands
from .host.server import latest_prompt
from .host.step import turns
from .page_image import draw_pages
from .titles import noted_part, titled

SCHEMA = 1


def snapshot() -> dict[str, Any]:
    """Everything the panel shows. Any thread: it takes no lock of the pager's and never syncs a device."""
    ours, census = runtime.live_models(), stock_pager.census()
    entries = titled([*map(_our_entry, ours), *census.models])
    titles, (notes, is_earlier) = {entry["id"]: entry["title"] for entry in entries}, turns.notes()
    notes = [{**note, "title": titles.get(note["id"], note["name"])} for note in notes]
    models = [
        {**entry, "advice": advise(entry, notes), "command": commands.last(entry["id"])} for entry in entries
    ]
    devices = {name_for_commands(), *(model["device"] for model in models)}
    return {
        "schema": SCHEMA,
        "time": time.time(),
        "advice": advise_run(notes, is_earlier),
        "failure": latest_prompt.failure(),
        "devices": [_device_entry(name, ours, census) for name in sorted(devices)],
        "ram": _ram_entry(ours),
        "models": models,
        "unpaged_models": titled(census.unpaged),
        "switch": {
            **switch.current(),
            **take_over.last_prompt(),
            "declined": declined.entries(),
            "has_own_loaders": not latest_prompt.node_types().isdisjoint(PAGED_LOADERS),
        },
    }


def _our_entry(model: runtime.PagedModel) -> dict[str, Any]:
    entry = model.stats()
    # A cap is rounded down to whole pages and a floor up, and the cap wins.
    if entry["cap_pages"] is not None:
        entry["floor_pages"] = min(entry["floor_pages"], entry["cap_pages"])
    place = 1 + sum(other.rank > model.rank for other in model.arbiter.lowest_first())
    return {**entry, "part": noted_part(model), "place": place, "matmul": model.matmul}


def _ram_entry(ours: list[runtime.PagedModel]) -> dict[str, int]:
    available, total = system_ram()
    # The system counts a file's pages as available even while they are locked.
    free = max(0, available - sum(model.locked_file_bytes for model in ours))
    locked = min(sum(model.locked_bytes for model in ours), total - free)
    return {
        "total_bytes": total,
        "locked_bytes": locked,
        "other_bytes": total - free - locked,
        "free_bytes": free,
    }


def _device_entry(name: str, models: list[runtime.PagedModel], census: stock_pager.Census) -> dict[str, Any]:
    device = torch.device(name)
    ours = [model for model in models if model.device == device]
    paged = sum(model.held_bytes for model in ours)
    hosts_pages = sum(model["resident_bytes"] for model in census.models if model["device"] == name)
    hosts_tensors = census.torch_weight_bytes[name]
    if device.type == "cuda":
        # Our reading sees other programs on Windows too; torch's also answers for cards that we cannot page.
        free, total = aimdo.device_memory(device) if ours else torch.cuda.mem_get_info(device)
        working = torch_memory(device)[1] - sum(model.staging.nbytes for model in ours)
    else:
        free, total = aimdo.device_memory(device)
        process = psutil.Process().memory_info()
        working = process.rss - getattr(process, "shared", 0) - paged

    # The parts are read at slightly different moments; each is clipped so that they add up to the total.
    parts, rest = {}, total - free
    for part, size in (
        ("paged_bytes", paged),
        ("host_bytes", hosts_pages + hosts_tensors),
        ("activation_bytes", working - hosts_tensors),
    ):
        parts[part] = max(0, min(size, rest))
        rest -= parts[part]
    return {"device": name, "total_bytes": total, "free_bytes": free, **parts, "other_bytes": rest}


class VBARStats(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        passed = io.MatchType.Template("after")
        return io.Schema(
            node_id="VBARStats",
            display_name="VBAR Stats",
            category="paged_quant",
            search_aliases=["paged", "pages", "vram usage", "memory statistics"],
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
