"""Turns results into Markdown tables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from . import default_figures, family_figures, paging_figures
from .cases import Case
from .catalogue import LIMITS
from .figures import Limit, Results, Speedup
from .split import PARTS, part_of, split

_TIME_COLUMNS = ("Time", "Slowest", "First step", "Waited for copies")
_CASE_COLUMNS = ("Case", *_TIME_COLUMNS, "Streamed a step", "Activations", "Peak VRAM", "Peak private RAM")
LIMIT_COLUMNS = ["Figure", "Measured", "At most", "Met"]
_VERDICT_COLUMNS = ("Ours", "Speed-up", "Target", "Met", "Output differs")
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


def markdown(results: Results) -> str:
    return "\n\n".join(section for section in sections(results).values() if section) + "\n"


def sections(results: Results) -> dict[str, str]:
    """The figures whose cases were tried, then every case by itself. A section without any is empty."""

    def speedups(figures: Iterable[Speedup], *rivals: str) -> str:
        rows = [_speedup_row(results, figure) for figure in figures if _tried(results, figure.cases[:2])]
        return table(["Case", *rivals, *_VERDICT_COLUMNS], rows)

    limits = [_limit_row(results, figure) for figure in LIMITS if _tried(results, figure.cases)]
    return {
        "machine": _machine(results),
        "skipped": "\n".join(f"- Skipped {what}: {reason}." for what, reason in results.skipped.items()),
        "defaults": speedups(default_figures.SPEEDUPS, "Against", "Theirs"),
        "families": speedups(family_figures.SPEEDUPS, "Against", "Theirs"),
        "splits": table(_SPLIT_COLUMNS, [_split_row(*traced) for traced in _traced(results)]),
        "paging": speedups(paging_figures.SPEEDUPS, "Stock", "Stock `--fast`"),
        "limits": table(LIMIT_COLUMNS, limits),
        "cases": table(_CASE_COLUMNS, [_case_row(results, key) for key in results.cases]),
    }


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
    return (
        f"{machine['device']}, {link}, {machine['cores']} cores, {machine['ram_bytes'] / 2**30:.0f} GiB RAM; "
        f"ComfyUI {machine['comfyui']}, torch {machine['torch']}, Python {machine['python']}; "
        f"{machine['models']} models."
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


def verdict(met: bool, target: float | None) -> str:
    if target is None:
        return ""
    return "yes" if met else "**no**"


def _speedup_row(results: Results, figure: Speedup) -> list[str]:
    ours, theirs = figure.cases[:2]
    if ours.traced:
        times = [_rival(results, theirs), _time(results, theirs), _time(results, ours)]
    else:
        times = [_time(results, case) for case in (theirs, ours.on("fast"), ours)]
    target = f"{figure.target:g}x" if figure.target else ""
    if results.get(ours) is None or results.get(theirs) is None:
        return [figure.title, *times, "", target, verdict(False, figure.target), ""]
    ratio = results.get(theirs) / results.get(ours)
    met = verdict(ratio >= (figure.target or 0), figure.target)
    return [figure.title, *times, f"{ratio:.2f}x", target, met, _difference(results, ours, theirs)]


def _rival(results: Results, case: Case) -> str:
    if case.side == "int8_attention":
        return f"Stock with the int8 attention of comfy-kitchen {results.get(case, 'comfy_kitchen') or ''}"
    return "ComfyUI-GGUF" if case.side == "gguf" else "Stock"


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
    return f"{math.dist(values, reference) / math.hypot(*reference):.1%}" if values else ""


def _limit_row(results: Results, figure: Limit) -> list[str]:
    target = "" if figure.target is None else f"{figure.target:.3g}{figure.unit}"
    if any(results.get(case) is None for case in figure.cases):
        return [figure.title, "failed", target, verdict(False, figure.target)]
    value = figure.formula(results, *figure.cases)
    if value is None:
        return [figure.title, "not measured", target, ""]
    digits = {"": 0, "%": 1}.get(figure.unit, 2)
    met = verdict(value <= (figure.target or 0), figure.target)
    return [figure.title, f"{value:.{digits}f}{figure.unit}", target, met]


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
