"""One plain sentence on what limits a model's run and what would help."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from ..runtime import size_text

# Below this share of a step, waiting for weights is not worth a user's attention.
_NOTICEABLE_STALL = 0.1
# The median of three leaves out a step that something disturbed.
_STEPS_JUDGED = 3

Entry = Mapping[str, Any]


class Advice(TypedDict):
    limit: Literal["disk", "link", "kernel", "nothing", "unknown"]
    text: str


def advise_run(models: Sequence[Entry], starts: Sequence[float] = (0,)) -> Advice:
    """The advice for the model that ran last."""
    if not models:
        return Advice(limit="unknown", text="No paged model is loaded.")
    last = max(models, key=lambda model: model["steps"][-1]["time"] if model["steps"] else 0)
    if last["steps"] and not _last_run(last, starts):
        return Advice(limit="unknown", text="No paged model has run a step in this prompt.")
    return advise(last, starts)


def advise(model: Entry, starts: Sequence[float] = (0,)) -> Advice:
    """`starts` has the times at which the nodes of this prompt began to use models."""
    name = _title(model)
    if model["owner"] == "comfy":
        return Advice(
            limit="unknown",
            text=f"ComfyUI's own pager keeps no timings for {name}; run it on PagedQuant to see its limit.",
        )
    if not model["steps"]:
        return Advice(limit="unknown", text=f"{name} has run no step yet; queue a prompt to see its limit.")
    steps = _last_run(model, starts)
    if not steps:
        return Advice(limit="unknown", text=f"{name} has run no step in this prompt.")

    # A run's first step may also fill pages or compile kernels, so it is judged only until there is another.
    later = steps[1:] or steps
    recent = sorted(later[-_STEPS_JUDGED:], key=_stall_share)
    step = recent[(len(recent) - 1) // 2]
    copied = step["ram_bytes"] + step["disk_bytes"]
    # Once every page is resident, whatever the last steps copied will not be copied again.
    streams = copied > 0 and not all(model["pages"])
    if streams and not step["seconds"]:
        return Advice(
            limit="unknown", text=f"This driver cannot time the steps of {name}; update it to see the limit."
        )
    stalls = streams and _stall_share(step) >= _NOTICEABLE_STALL
    if stalls and step["index"] == 0 and any(model["pages"]):
        text = f"The first step of {name} also filled its pages; the next shows the limit."
        return Advice(limit="unknown", text=text)
    if stalls:
        return _advise_on_stall(model, step)
    if model["fallback_layers"]:
        count = model["fallback_layers"]
        layers = "1 layer runs" if count == 1 else f"{count} layers run"
        reason = str(model["fallback_reason"]).rstrip(".")
        return Advice(
            limit="kernel",
            text=f"A fallback kernel limits this run of {name}: {layers} in plain torch ({reason}); "
            "paged-quant doctor says what to install.",
        )
    cost = f"{_stall_share(step):.0%}" if _stall_share(step) >= 0.01 else "under 1%"
    detail = (
        f"a step streams {size_text(copied)} and waits {cost} of its time"
        if streams
        else "no weight is streamed"
    )
    return Advice(limit="nothing", text=f"Nothing but compute limits this run of {name}: {detail}.")


def _title(model: Entry) -> str:
    return str(model.get("title", model["name"]))


def _last_run(model: Entry, starts: Sequence[float]) -> list[Entry]:
    """The steps of the last node that ran the model in this prompt. Other nodes may have other limits."""
    end = model["steps"][-1]["time"]
    start = max((time for time in starts if time <= end), default=math.inf)
    return [step for step in model["steps"] if step["time"] >= start]


def _stall_share(step: Entry) -> float:
    return min(step["stall_seconds"] / step["seconds"], 1.0) if step["seconds"] > 0 else 0.0


def _advise_on_stall(model: Entry, step: Entry) -> Advice:
    on_cpu, share = model["device"] == "cpu", _stall_share(step)
    capped = model["cap_pages"] is not None and model["cap_pages"] <= model["watermark_pages"]
    pages = "more in watermark_gb" if capped else f"more free {'RAM' if on_cpu else 'VRAM'}"

    def advice(limit: Literal["disk", "link"], cause: str, size: int, source: str, room: str) -> Advice:
        # What arrives while the step computes costs nothing. Only the share that it waits for has to go.
        return Advice(
            limit=limit,
            text=f"{cause} limits this run of {_title(model)}: {share:.0%} of a step waits for "
            f"{size_text(size)} from {source}; about {size_text(size * share)} {room} would remove the wait, "
            "and a smaller format would shorten it.",
        )

    # Each tier is several times slower than the next, so it is the limit well before it has half the bytes.
    uncached = step.get("uncached_bytes", 0)
    if uncached * 16 > step["ram_bytes"] + step["disk_bytes"]:
        rate = model.get("disk_bytes_per_second")
        source = f"disk, at {size_text(rate)}/s" if rate else "disk"
        ram_too = pages if on_cpu and not capped else f"more free RAM, or {pages},"
        return advice("disk", "Reading the file", uncached, source, ram_too)
    if step["disk_bytes"] * 4 > step["ram_bytes"]:
        return advice("disk", "Reading the file", step["disk_bytes"], "RAM that is not locked", pages)
    return advice("link", "Copying" if on_cpu else "The link to the card", step["ram_bytes"], "RAM", pages)
