"""A model's state as plain data. It reads counters alone, so it neither waits nor touches the device."""

from __future__ import annotations

import bisect
from typing import Any

import torch

from .. import aimdo
from .layer import PagedLayer
from .limits import Limits
from .plans import Plans
from .replay import Replayer
from .rewrites import Rewrites
from .staging import Staging


class Reports:
    """The part of `PagedModel` that says what it does. Any thread may read it."""

    id: int
    name: str
    device: torch.device
    loaded: bool
    limits: Limits
    pager: aimdo.Pager
    paged_layers: list[PagedLayer]
    plans: Plans
    replayer: Replayer
    rewrites: Rewrites
    staging: Staging

    def __init__(self) -> None:
        #: How the latest text was generated.
        self.token_report: dict[str, Any] | None = None
        #: Which blocks are fused, and why not.
        self.block_report: list[dict[str, Any]] = []
        #: The same for each layer's attention.
        self.attention_report: list[dict[str, Any]] = []

    @property
    def page_size(self) -> int:
        return self.pager.vbar.page_size

    @property
    def locked_bytes(self) -> int:
        return self.pager.ram.locked_bytes

    @property
    def locked_file_bytes(self) -> int:
        """The part of the locked RAM that is the files' own cached pages."""
        return self.pager.ram.locked_in_files

    def stats(self) -> dict[str, Any]:
        pager, limits = self.pager, self.limits
        vbar, meter = pager.vbar, pager.meter
        page, pages = vbar.page_size, vbar.get_residency()
        fallbacks = [plan for plan in self.plans if plan.fallback]
        return {
            "id": self.id,
            "name": self.name,
            "owner": "paged_quant",
            "device": str(self.device),
            "page_bytes": page,
            "pages": pages,
            "watermark_pages": vbar.get_watermark(),
            "total_bytes": pager.total_bytes,
            "resident_bytes": (len(pages) - pages.count(0)) * page,
            "staging_bytes": pager.ring_bytes + self.staging.constant_bytes,
            "bytes_loaded": meter.bytes_loaded,
            "bytes_streamed": meter.bytes_streamed,
            "evictions": vbar.evicted_pages,
            "stall_seconds": meter.stall_seconds,
            "floor_pages": min(-(-limits.floor_bytes // page), len(pages)),
            "cap_pages": None if limits.cap_bytes is None else limits.cap_bytes // page,
            "priority": limits.priority,
            "loaded": self.loaded,
            "adapter_bytes": self.staging.adapter_bytes,
            "merged_bytes": sum(layer.merged_bytes for layer in list(self.paged_layers)),
            "locked_bytes": pager.ram.locked_bytes,
            "page_tiers": _page_tiers(pager),
            "disk_bytes_per_second": meter.disk.bytes_per_second,
            "layout": pager.layout_version,
            "fallback_layers": len(fallbacks),
            "fallback_reason": fallbacks[0].reason if fallbacks else None,
            "steps": [dict(vars(step)) for step in list(meter.history)],
            "recent_evictions": [
                {"time": eviction.time, "bytes": eviction.size, "cause": eviction.cause}
                for eviction in vbar.recent_evictions()
            ],
            "blocks": self.block_report,
            "attention": self.attention_report,
            "rewrites": self.rewrites.report,
            "replay": self.replayer.describe() or self.token_report,
        }

    def layers(self) -> list[dict[str, Any]]:
        report = self.rewrites.report
        failed = {
            row["name"]: {"kernel": row["kernel"], "reason": "it erred too much in int8"}
            for row in (report["failed"] if report else ())
        }
        rows = zip(self.paged_layers, self.plans, self.pager.offsets, self.pager.blocks, strict=False)
        return [
            {
                "name": layer.name,
                "format": layer.weight_in_use.label,
                "kernel": plan.kernel,
                "reason": plan.reason,
                "offset": offset,
                "bytes": block.size,
                **failed.get(layer.name, {}),
            }
            for layer, plan, offset, block in rows
        ]


def _page_tiers(pager: aimdo.Pager) -> list[int]:
    """For each page, the tier of the block that it begins in."""
    starts = sorted(zip(pager.offsets, pager.block_tiers(), strict=False))
    places = range(0, pager.page_bytes if starts else 0, pager.vbar.page_size)
    return [int(starts[bisect.bisect(starts, (place + 1,)) - 1][1]) for place in places]
