"""One plain sentence on what limits a prompt and what would help.

It is made from the notes of `host/step/turns.py`: one for each model in each node that ran it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

from ..aimdo import Tier
from ..runtime import size_text
from ..runtime.fusing.payoff import TOO_SMALL
from ..runtime.limits import GIB

# Below this share of a step, waiting for weights is not worth a user's attention.
_NOTICEABLE_STALL = 0.1
# Nor is any cause that costs less than this share of all the prompt's steps.
_NOTICEABLE_COST = 0.02
# The median of three leaves out a step that something disturbed.
_STEPS_JUDGED = 3
# The share of a step that is lost if no layer has a kernel, or no block is fused. A run cannot measure
# what it did not do, so these are rough. They rank the causes, and are never shown.
_COST_OF_FALLBACK, _COST_UNFUSED = 0.5, 0.2
_REMEDIES = {
    "another pack": "Bypass that pack's node, if you can do without it.",
    "torch.compile": "Try it without the node that compiles them.",
}
# Copies never lie evenly under the compute, so the advice counts on only this much of what it could hide.
_EVENNESS = 0.75

Entry = Mapping[str, Any]
Limit = Literal["disk", "link", "kernel", "nothing", "unknown"]


class Advice(TypedDict):
    limit: Limit
    text: str


class _Cause(NamedTuple):
    seconds: float
    advice: Advice


def advise_run(turns: Sequence[Entry], is_earlier: bool = False) -> Advice:
    """The cause that cost the most time. With none, what there is to say of the longest turn."""
    timed = [turn for turn in turns if turn["steps"]]
    if not timed:
        return Advice(limit="unknown", text="No paged model has run a step yet.")
    least = _NOTICEABLE_COST * sum(map(_seconds, timed))
    causes = [cause for turn in timed for cause in _causes(turn) if cause.seconds >= least]
    advice = (
        max(causes, key=lambda cause: cause.seconds).advice if causes else _calm(max(timed, key=_seconds))
    )
    if is_earlier:
        advice["text"] += " That was an earlier prompt: no paged model has run since."
    return advice


def advise(model: Entry, turns: Sequence[Entry] = ()) -> Advice:
    """For one entry of the statistics."""
    name = model["title"]
    if model["owner"] == "comfy":
        text = f"ComfyUI's own pager keeps no timings for {name}; run it on PagedQuant to see its limit."
    elif own := [turn for turn in turns if turn["id"] == model["id"] and turn["steps"]]:
        return advise_run(own)
    elif model["steps"]:
        text = f"{name} has run no step in this prompt."
    else:
        text = f"{name} has run no step yet; queue a prompt to see its limit."
    return Advice(limit="unknown", text=text)


def _subject(turn: Entry) -> str:
    return f"{turn['title']} in {turn['node']}" if turn["node"] else str(turn["title"])


def _usual_step(turn: Entry) -> Entry:
    """A first step may also fill pages or compile kernels, so it counts only until there is another."""
    recent = sorted((turn["steps"][1:] or turn["steps"])[-_STEPS_JUDGED:], key=_stall_share)
    return dict(recent[(len(recent) - 1) // 2])


def _seconds(turn: Entry) -> float:
    return float(_usual_step(turn)["seconds"] * turn["step_count"])


def _stall_share(step: Entry) -> float:
    return min(step["stall_seconds"] / step["seconds"], 1.0) if step["seconds"] > 0 else 0.0


def _streamed(turn: Entry) -> int:
    """Once every page is resident, whatever the last steps copied will not be copied again."""
    step = _usual_step(turn)
    return 0 if all(turn["pages"]) else int(step["ram_bytes"] + step["disk_bytes"])


def _stalls(turn: Entry) -> bool:
    return _streamed(turn) > 0 and _stall_share(_usual_step(turn)) >= _NOTICEABLE_STALL


def _only_loaded(turn: Entry) -> bool:
    step = _usual_step(turn)
    return bool(step["index"] == 0 and (any(turn["pages"]) or step["uncached_bytes"]))


def _calm(turn: Entry) -> Advice:
    name, step = _subject(turn), _usual_step(turn)
    if _streamed(turn) and not step["seconds"]:
        text = f"This driver cannot time the steps of {name}; update it to see the limit."
        return Advice(limit="unknown", text=text)
    if _stalls(turn) and _only_loaded(turn):
        return Advice(
            limit="unknown", text=f"The first step of {name} also loaded it; the next shows the limit."
        )
    detail = "no weight is streamed"
    if _streamed(turn):
        cost = f"{_stall_share(step):.0%}" if _stall_share(step) >= 0.01 else "under 1%"
        detail = f"a step streams {size_text(_streamed(turn))} and waits {cost} of its time"
    return Advice(limit="nothing", text=f"Nothing but compute limits this run of {name}: {detail}.")


def _causes(turn: Entry) -> Iterator[_Cause]:
    seconds, share = _seconds(turn), _stall_share(_usual_step(turn))
    if _stalls(turn) and not _only_loaded(turn):
        yield _Cause(seconds * share, _on_stall(turn))
    computing = seconds * (1 - share)
    if count := turn["fallback_layers"]:
        layers = "1 layer runs" if count == 1 else f"{count} layers run"
        finding = f"{layers} in plain torch ({str(turn['fallback_reason']).rstrip('.')})"
        advice = _on_kernels(turn, "A fallback kernel limits", finding, "Run doctor to see what to install.")
        yield _Cause(computing * _COST_OF_FALLBACK * count / turn["layer_count"], advice)
    if unfused := [group for group in turn["blocks"] if not group["fused"] and group["reason"] != TOO_SMALL]:
        count, total = (sum(group["count"] for group in groups) for groups in (unfused, turn["blocks"]))
        reason = str(max(unfused, key=lambda group: group["count"])["reason"]).rstrip(".")
        finding = f"{count} of {total} {'is' if count == 1 else 'are'} not fused ({reason})"
        remedy = next((text for cause, text in _REMEDIES.items() if cause in reason), "")
        advice = _on_kernels(turn, "Unfused blocks limit", finding, remedy)
        yield _Cause(computing * _COST_UNFUSED * count / total, advice)


def _on_kernels(turn: Entry, cause: str, finding: str, remedy: str) -> Advice:
    if turn["kernels"] in ("torch", "kitchen"):
        remedy = f"Set kernels to auto on {turn['loader'] or 'its loader'}."
    return Advice(limit="kernel", text=f"{cause} this run of {_subject(turn)}: {finding}. {remedy}".rstrip())


def _on_stall(turn: Entry) -> Advice:
    step, on_cpu = _usual_step(turn), turn["device"] == "cpu"
    share = _stall_share(step)
    limit: Limit = "disk"
    # Each tier is several times slower than the next, so it is the limit well before it has half the bytes.
    if from_disk := step["uncached_bytes"] * 16 > _streamed(turn):
        rate = turn.get("disk_bytes_per_second")
        size, source = step["uncached_bytes"], f"disk, at {size_text(rate)}/s" if rate else "disk"
    elif step["disk_bytes"] * 4 > step["ram_bytes"]:
        size, source = step["disk_bytes"], "RAM that is not locked"
    else:
        size, source, limit = step["ram_bytes"], "RAM", "link"
    cause = "Reading the file" if limit == "disk" else "Copying" if on_cpu else "The link to the card"

    # What arrives over the link while a card computes costs nothing, and may stay streamed. A CPU cannot do
    # both at once, and reading the file slows the step's own Python, which then only seems to hide it.
    excess = max(size, _left_to_the_disk(turn) if from_disk else 0)
    excess *= 1 if on_cpu or limit == "disk" else 1 - _EVENNESS * (1 - share)
    others = f"{size_text(excess)} more free RAM, or a smaller format," if from_disk else "A smaller format"
    return Advice(
        limit=limit,
        text=f"{cause} limits this run of {_subject(turn)}: {share:.0%} of a step waits for "
        f"{size_text(size)} from {source}. {_more_pages(turn, excess)} {others} would help too.",
    )


def _left_to_the_disk(turn: Entry) -> int:
    """Bytes that have no room in RAM. A step reads fewer, if the system's cache happens to hold some."""
    return int(turn["page_tiers"][turn["watermark_pages"] :].count(Tier.DISK) * turn["page_bytes"])


def _more_pages(turn: Entry, size: float) -> str:
    """How the model gets `size` bytes more of them."""
    page, memory = turn["page_bytes"], "RAM" if turn["device"] == "cpu" else "VRAM"
    pages = math.ceil(size / page)
    if turn["cap_pages"] is not None and turn["cap_pages"] <= turn["watermark_pages"]:
        cap = min(turn["cap_pages"] + pages, len(turn["pages"])) * page
        lack = pages * page - turn["free_bytes"]
        also = f", and free {size_text(lack)} of {memory}" if lack > 0 else ""
        return (
            f"Raise watermark_gb to {_in_gib(cap)} on {turn['watermark_node'] or 'its watermark node'}{also}."
        )
    need = f"It needs about {size_text(pages * page)} more {memory}"
    if holder := max(turn["holders"], key=lambda holder: holder["bytes"], default=None):
        keeps = f"{need}, and {holder['name']} keeps {size_text(holder['bytes'])}"
        if holder["setting"] == "keep_gb":
            return f"{keeps}: set keep_gb to 0 on {holder['node'] or 'its watermark node'}."
        node = holder["node"] if holder["priority"] == "high" else turn["watermark_node"]
        return f"{keeps}: set priority to normal on {node or 'the watermark node'}."
    return f"{need}, from other programs or by a smaller picture."


def _in_gib(size: int) -> str:
    """Rounded up, to what one would type."""
    scale = 10 if size >= GIB else 1000
    return f"{math.ceil(size / GIB * scale) / scale:g}"
