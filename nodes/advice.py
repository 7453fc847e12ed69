"""One plain sentence on what limits a model's run and what would help."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from ..runtime import size_text

# Below this share of a step, waiting for weights is not worth a user's attention.
_NOTICEABLE_STALL = 0.1
# The median of three leaves out a run's first step, which also fills the pages.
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

    recent = sorted(steps[-_STEPS_JUDGED:], key=_stall_share)
    step = recent[(len(recent) - 1) // 2]
    copied = step["ram_bytes"] + step["disk_bytes"]
    # Once every page is resident, whatever the last steps copied will not be copied again.
    streams = copied > 0 and not all(model["pages"])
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
    capped = model["cap_pages"] is not None and model["cap_pages"] <= model["watermark_pages"]
    on_cpu = model["device"] == "cpu"
    room = "a higher watermark_gb" if capped else f"more free {'RAM' if on_cpu else 'VRAM'}"
    limits = f"limits this run of {_title(model)}: {_stall_share(step):.0%} of a step waits for"
    # The file is several times slower than the link, so it is the limit well before it has half the bytes.
    if step["disk_bytes"] * 4 > step["ram_bytes"]:
        others = "a faster disk" if on_cpu else "more free RAM, a faster disk"
        return Advice(
            limit="disk",
            text=f"Reading the file {limits} {size_text(step['disk_bytes'])} from disk "
            f"or its cache; {room}, {others} or a smaller format would help.",
        )
    return Advice(
        limit="link",
        text=f"{'Copying' if on_cpu else 'The link to the card'} {limits} "
        f"{size_text(step['ram_bytes'])} from RAM; {room} or a smaller format would help.",
    )
