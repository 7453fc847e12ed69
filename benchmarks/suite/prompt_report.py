"""The tables of whole prompts, from what each side measured."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from .report import table
from .templates import TEMPLATES

#: One prompt's measurements, by side.
Sides = Mapping[str, Mapping[str, Any]]
#: By template: its sides for each of the prompts, and how it was run.
Results = Mapping[str, Mapping[str, Any]]

PROMPTS = ("first", "new text")
#: Each stage, with parts of the names of its nodes. The first that matches counts.
STAGES = {
    "Loading": ("Loader",),
    "Rewriting": ("ProbeRewrite",),
    "Text": ("CLIPTextEncode",),
    "Sampling": ("KSampler", "SamplerCustom"),
    "Upsampling": ("LatentUpsampler",),
    "Decoding": ("VAEDecode",),
    "Other": ("",),
}
_SHOWN = {
    "Loading": ("Loading",),
    "Text": ("Rewriting", "Text"),
    "Sampling": ("Sampling", "Upsampling"),
    "Decoding": ("Decoding",),
}
_TOTALS = ("Stock", "Tuned", "Ours", "Speed-up", "Over tuned")


def sections(results: Results) -> dict[str, str]:
    titled = [(template.TITLE, results[name]) for name, template in TEMPLATES.items() if name in results]
    headline = [[title, *_totals(each["new text"]), _ratio(each["first"], "stock")] for title, each in titled]
    stages = [
        [title if prompt == PROMPTS[0] else "", prompt.capitalize(), *_stages(each[prompt])]
        for title, each in titled
        for prompt in PROMPTS
    ]
    return {
        "headline": table(["With new text", *_TOTALS, "Speed-up of a first prompt"], headline),
        "stages": table(["Template", "Prompt", *_SHOWN, *_TOTALS], stages),
    }


def every_side(results: Results) -> str:
    rows = [
        [f"{name}, {prompt}", side, *_in_full(found, each[prompt]["stock"])]
        for name, each in results.items()
        for prompt in PROMPTS
        for side, found in each[prompt].items()
    ]
    return table(["Prompt, s", "Side", *STAGES, "In all", ""], rows)


def _seconds(found: Mapping[str, Any]) -> float | None:
    return sum(found["stages"].values()) if "stages" in found else None


def _ratio(sides: Sides, rival: str) -> str:
    ours, theirs = _seconds(sides["ours"]), _seconds(sides.get(rival, {}))
    return f"{theirs / ours:.2f}x" if ours and theirs else ""


def _totals(sides: Sides) -> list[str]:
    each = (sides.get(side, {}) for side in ("stock", "tuned", "ours"))
    times = (f"{_seconds(found):.1f} s" if "stages" in found else "failed" * bool(found) for found in each)
    return [*times, _ratio(sides, "stock"), _ratio(sides, "tuned")]


def _stages(sides: Sides) -> list[str]:
    both = [sides[side].get("stages") for side in ("stock", "ours")]
    sums = ([sum(each[part] for part in parts) for each in both if each] for parts in _SHOWN.values())
    cells = (
        " / ".join(f"{seconds:.1f}" for seconds in pair) if any(pair) and all(both) else "" for pair in sums
    )
    return [*cells, *_totals(sides)]


def _in_full(found: Mapping[str, Any], stock: Mapping[str, Any]) -> list[str]:
    if "error" in found:
        return [*[""] * (len(STAGES) + 1), found["error"]]
    notes = list(found["notes"])
    if found is not stock and "pixels" in stock:
        distance = math.dist(found["pixels"], stock["pixels"]) / math.hypot(*stock["pixels"])
        notes.append(f"pixels differ by {distance:.1%}")
    times = (*found["stages"].values(), _seconds(found))
    return [*(f"{seconds:.2f}" if seconds else "" for seconds in times), "; ".join(notes)]
