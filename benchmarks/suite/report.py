"""Turns results into Markdown tables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from . import default_figures, family_figures, paging_figures
from .cases import Case
from .catalogue import MEASURES
from .figures import Measure, Results, Speedup, other_bits
from .split import PARTS, part_of, split

_TIME_COLUMNS = ("Time", "Slowest", "First step", "Waited for copies")
_CASE_COLUMNS = ("Case", *_TIME_COLUMNS, "Streamed a step", "Activations", "Peak VRAM", "Peak private RAM")
MEASURE_COLUMNS = ("Figure", "Measured")
_SPEEDUP_COLUMNS = ("Stock", "Tuned", "Ours", "Speed-up", "Over tuned", "Output differs")
_SPLIT_COLUMNS = (
    "Case",
    "Step",
    "Attention",
    "Matmul",
    "The rest",
    "Activations",
    "Fused blocks",
    "Int8 attention",
)
_LISTED_KERNELS = 30
#: A smaller lead is within what two runs differ by.
_WIN = 1.05
#: The tables of speed-ups, each with its heading.
_GROUPS = {
    "mma": ("With mma", default_figures.MMA),
    "own": ("With the card's own kernels", default_figures.OWN),
    "families": ("With ComfyUI's attention", family_figures.SPEEDUPS),
    "paging": ("Paging", paging_figures.SPEEDUPS),
}


def markdown(results: Results) -> str:
    return "\n\n".join(section for section in sections(results).values() if section) + "\n"


def sections(results: Results) -> dict[str, str]:
    """The figures whose cases were tried, then every case by itself. A section without any is empty."""

    def speedups(title: str, figures: Iterable[Speedup]) -> str:
        rows = [_speedup_row(results, figure) for figure in figures if _tried(results, figure.cases[:2])]
        return table([title, *_SPEEDUP_COLUMNS], rows)

    losses = [
        replace(figure, title=f"{heading}: {figure.title}")
        for heading, figures in _GROUPS.values()
        for figure in figures
        if _is_no_win(results, figure)
    ]
    return {
        "machine": _machine(results),
        "skipped": "\n".join(f"- Skipped {what}: {reason}." for what, reason in results.skipped.items()),
        **{name: speedups(*group) for name, group in _GROUPS.items()},
        "losses": speedups(f"Under {_WIN}x", losses),
        "splits": table(_SPLIT_COLUMNS, [_split_row(*traced) for traced in _traced(results)]),
        "measures": measures(results, MEASURES),
        "cases": table(_CASE_COLUMNS, [_case_row(results, key) for key in results.cases]),
    }


def measures(results: Results, figures: Iterable[Measure]) -> str:
    rows = [[figure.title, _value(results, figure)] for figure in figures if _tried(results, figure.cases)]
    return table(MEASURE_COLUMNS, rows)


def faults(results: Results) -> list[str]:
    """What is wrong and not merely slow: cases that failed, and latents that depend on the card's size."""
    failed = [f"{key} failed" for key, measurement in results.cases.items() if "error" in measurement]
    return failed + [
        figure.title
        for figure in MEASURES
        if figure.formula is other_bits
        and all(map(results.get, figure.cases))
        and other_bits(results, *figure.cases)
    ]


def _is_no_win(results: Results, figure: Speedup) -> bool:
    return not results.get(figure.ours) or any(ratio < _WIN for ratio in figure.ratios(results) if ratio)


def kernel_lists(results: Results) -> str:
    """The slowest kernels of each traced step: milliseconds, launches, stream, part and name."""
    lines = []
    for key, measurement in _traced(results):
        lines.append(f"==== {key}")
        for kernel in measurement["trace"][:_LISTED_KERNELS]:
            numbers = f"{1000 * kernel['seconds']:9.2f} ms {kernel['count']:6}x  stream {kernel['stream']:<4}"
            lines.append(f"{numbers} {part_of(kernel['name']):9} {kernel['name']}")
    return "".join(f"{line}\n" for line in lines)


def _traced(results: Results) -> list[tuple[str, Mapping[str, Any]]]:
    return [(key, measurement) for key, measurement in results.cases.items() if "trace" in measurement]


def _tried(results: Results, cases: Iterable[Case]) -> bool:
    return all(case.key in results.cases for case in cases)


def _machine(results: Results) -> str:
    machine = results.machine
    rate = machine["link_bytes_per_second"]
    link = f"link {rate / 1e9:.1f} GB/s" if rate else "no card, so card sizes have no effect"
    kitchens = {
        case["comfy_kitchen"]
        for key, case in results.cases.items()
        if key.startswith("int8_attention") and case.get("comfy_kitchen")
    }
    tuned = "".join(f" Stock's int8 attention is comfy-kitchen {version}'s." for version in sorted(kitchens))
    return (
        f"{machine['device']}, {link}, {machine['cores']} cores, {machine['ram_bytes'] / 2**30:.0f} GiB RAM; "
        f"ComfyUI {machine['comfyui']}, torch {machine['torch']}, Python {machine['python']}; "
        f"{machine['models']} models.{tuned}"
    )


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"


def _size(size: float | None) -> str:
    return "" if size is None else f"{size / 2**30:.2f} GiB"


def _time(results: Results, case: Case) -> str:
    return "failed" if results.get(case, "error") else duration(results.get(case))


def _speedup_row(results: Results, figure: Speedup) -> list[str]:
    ours, theirs = figure.cases[:2]
    tuned = _time(results, ours.on(figure.tuned)) if figure.tuned else ""
    ratios = [f"{ratio:.2f}x" if ratio else "" for ratio in [*figure.ratios(results), None][:2]]
    times = _time(results, theirs), tuned, _time(results, ours)
    return [figure.title, *times, *ratios, _difference(results, ours, theirs)]


def _split_row(key: str, measurement: Mapping[str, Any]) -> list[str]:
    parts = split(measurement["trace"])
    times = [measurement["seconds"], *(parts[part] for part in PARTS)]
    blocks = measurement.get("blocks")
    fused = (
        f"{sum(b['count'] for b in blocks if b['fused'])} of {sum(b['count'] for b in blocks)}"
        if blocks
        else ""
    )
    return [
        key,
        *(f"{1000 * seconds:.0f} ms" for seconds in times),
        _size(measurement["activation_bytes"]),
        fused,
        _int8_layers(measurement.get("attention") or []),
    ]


def _int8_layers(rows: Sequence[Mapping[str, Any]]) -> str:
    """Shows at a glance whether `auto` took int8, and in which kernel."""
    chosen = [row for row in rows if not row["reason"]]
    kernels = ", ".join(sorted({row["kernel"] for row in chosen}))
    return f"{sum(row['count'] for row in chosen)} layers, {kernels}" if chosen else ""


def _difference(results: Results, ours: Case, stock: Case) -> str:
    """Shows at a glance that both did the same work."""
    values, reference = results.get(ours, "output_sample"), results.get(stock, "output_sample")
    return f"{math.dist(values, reference) / math.hypot(*reference):.1%}" if values and reference else ""


def _value(results: Results, figure: Measure) -> str:
    if any(results.get(case) is None for case in figure.cases):
        return "failed"
    value = figure.formula(results, *figure.cases)
    digits = {"": 0, "%": 1}.get(figure.unit, 2)
    return "not measured" if value is None else f"{value:.{digits}f}{figure.unit}"


def _case_row(results: Results, key: str) -> list[str]:
    measurement = results.cases[key]
    if "error" in measurement:
        reason = measurement["error"].splitlines()[0][:160].replace("|", "/")
        return [key, f"failed: {reason}", *[""] * (len(_CASE_COLUMNS) - 2)]
    slowest = max(measurement.get("samples", []), default=None)  # what a median would hide
    times = [measurement["seconds"], slowest, *map(measurement.get, ("first_step_seconds", "stall_seconds"))]
    sizes = [
        measurement.get(field)
        for field in ("streamed_bytes", "activation_bytes", "peak_vram_bytes", "peak_ram_bytes")
    ]
    return [key, *map(duration, times), *map(_size, sizes)]
