"""What a comparison says: its verdict, its warnings, and the report to paste."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

# Two sides that are nearer than this, or whose runs overlap, count as equally fast.
_NOISE = 0.03
# A side is unsteady if a next run exceeds its quickest run by both of these.
_UNSTEADY_RATIO, _UNSTEADY_SECONDS = 1.3, 0.2


def label(settings: Json) -> str:
    chosen = {name: value for name, value in settings.items() if isinstance(value, str) and value != "auto"}
    return f"PagedQuant, {offer(chosen)}" if chosen else "PagedQuant"


def offer(changes: Json) -> str:
    """Such as "exact", "fast matmul" or "fast matmul, int8 attention"."""
    if len(changes) > 1 and len(values := set(changes.values())) == 1:
        return str(*values)
    return ", ".join(f"{value} {name}" for name, value in changes.items())


def verdict(stock: Json | None, ours: Json | None) -> Json:
    """From each side's next run, which is None where it failed."""
    if ours is None:
        text = "PagedQuant failed, and stock finished." if stock else "Neither side finished."
        return {"ratio": None, "outcome": "failed", "verdict": text}
    if stock is None:
        return {"ratio": None, "outcome": "faster", "verdict": "PagedQuant finished, and stock did not."}
    ratio = stock["seconds"] / ours["seconds"]
    times = f"{seconds(ours['seconds'])} against {seconds(stock['seconds'])}."
    spreads = stock["all_seconds"], ours["all_seconds"]
    if abs(ratio - 1) < _NOISE or max(map(min, spreads)) <= min(map(max, spreads)):
        return {"ratio": ratio, "outcome": "even", "verdict": f"About as fast as stock: {times}"}
    if ratio > 1:
        return {"ratio": ratio, "outcome": "faster", "verdict": f"{ratio:.2f}x as fast as stock: {times}"}
    return {"ratio": ratio, "outcome": "slower", "verdict": f"{1 / ratio - 1:.0%} slower than stock: {times}"}


def warnings(side: str, results: list[Json], left_to_stock: list[Json], was_disturbed: bool) -> list[str]:
    """They go into the report, so they name no file."""
    found = []
    if not all(result["is_finite"] for result in results):
        found.append(f"{side} made values that are no numbers.")
    repeats = [result["repeat"] for result in results if result["repeat"] and result["is_finite"]]
    if moved := next((each for each in repeats if each["level"] != "same"), None):
        found.append(
            f"{side} does not repeat itself, so part of any difference is chance. "
            f"Its next run against its first: {moved['text']}"
        )
    if loaders := sorted({entry["loader"] for entry in left_to_stock}):
        found.append(f"{side} had to leave a file to {', '.join(loaders)}. ComfyUI's log says why.")
    if was_disturbed:
        found.append(f"Another prompt ran between the runs of {side}, so its times may be too long.")
    return found


def unsteadiness(side: str, first: Json | None, later: Json | None) -> list[str]:
    """The first run has more to do, so it can only show that a next one was held up."""
    if not (first and later):
        return []
    least, most = min(first["seconds"], *later["all_seconds"]), max(later["all_seconds"])
    if most <= max(least * _UNSTEADY_RATIO, least + _UNSTEADY_SECONDS):
        return []
    return [
        f"The times of {side} are unsteady, from {seconds(least)} to {seconds(most)}. "
        "If another program was busy, compare again."
    ]


def seconds(value: float) -> str:
    return f"{value:.2f} s" if value < 10 else f"{value:.1f} s"


def report(facts: list[str], sides: list[Json]) -> str:
    """It has no prompt text and no folder, and so no node's title and no error's message either."""
    stock, *ours = sides
    parts = [facts, *([*_findings(side), "", *_table([stock, side])] for side in ours), _troubles(stock)]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def _table(pair: list[Json]) -> Iterator[str]:
    """One for each side of ours, since a third column would not fit the panel."""
    rows = [["", "Stock", "PagedQuant"], *_rows(pair)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()


def _rows(sides: list[Json]) -> Iterator[list[str]]:
    for name, key in (("First run", "first"), ("Next run", "next")):
        runs = [side[key] for side in sides]
        yield [name, *(seconds(run["seconds"]) if run else "failed" for run in runs)]
        for stage in dict.fromkeys(stage for run in runs if run for stage, time in run["stages"].items()):
            if any(run and run["stages"][stage] >= 0.005 for run in runs):
                yield [f"  {stage}", *(seconds(run["stages"][stage]) if run else "" for run in runs)]
    for name, key in (("Peak VRAM", "vram_bytes"), ("Peak RAM", "ram_bytes")):
        peaks = [max((side[run] or {}).get(key) or 0 for run in ("first", "next")) for side in sides]
        if any(peaks):
            yield [name, *(f"{peak / 2**30:.1f} GiB" if peak else "" for peak in peaks)]


def _findings(side: Json) -> Iterator[str]:
    yield f"{side['label']}: {side['verdict']}"
    for result in side["results"]:
        if distance := result["distance"]:
            psnr = f" PSNR {distance['psnr']:.1f} dB." if distance["psnr"] is not None else ""
            yield f"{_size(result)}{distance['text']}{psnr}"
    yield from _troubles(side)


def _troubles(side: Json) -> list[str]:
    failure = [f"{side['label']} failed: {side['error']['brief']}."] if side["error"] else []
    return [*failure, *side["warnings"]]


def _size(result: Json) -> str:
    if result["kind"] not in ("picture", "clip"):
        return ""
    count, height, width, _ = result["shape"]
    return f"{width}x{height}{f'x{count}' if count > 1 else ''}: "
