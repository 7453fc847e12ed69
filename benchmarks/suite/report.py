"""Turns results into Markdown tables."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from .cases import Case
from .figures import LIMITS, SPEEDUPS, Limit, Results, Speedup

_TIME_COLUMNS = ("Time", "Slowest", "First step", "Waited for copies")
_CASE_COLUMNS = ("Case", *_TIME_COLUMNS, "Streamed a step", "Peak VRAM", "Peak private RAM")


def markdown(results: Results) -> str:
    """The figures whose cases were tried, then every case by itself."""
    speedups = [_speedup_row(results, figure) for figure in SPEEDUPS if _tried(results, figure.cases[:2])]
    limits = [_limit_row(results, figure) for figure in LIMITS if _tried(results, figure.cases)]
    against_stock = ["Case", "Stock", "Stock `--fast`", "Ours", "Speed-up", "Target", "Met", "Output differs"]
    sections = [
        _machine(results),
        _table(against_stock, speedups),
        _table(["Figure", "Measured", "At most", "Met"], limits),
        _table(_CASE_COLUMNS, [_case_row(results, key) for key in results.cases]),
    ]
    return "\n\n".join(section for section in sections if section) + "\n"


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


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if rows else ""


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.2f} s"


def _time(results: Results, case: Case) -> str:
    return "failed" if results.get(case, "error") else duration(results.get(case))


def _verdict(met: bool, target: float | None) -> str:
    if target is None:
        return ""
    return "yes" if met else "**no**"


def _speedup_row(results: Results, figure: Speedup) -> list[str]:
    ours, stock = figure.ours, figure.ours.on("stock")
    times = [_time(results, case) for case in (stock, ours.on("fast"), ours)]
    target = f"{figure.target:g}x" if figure.target else ""
    if results.get(ours) is None or results.get(stock) is None:
        return [figure.title, *times, "", target, _verdict(False, figure.target), ""]
    ratio = results.get(stock) / results.get(ours)
    met = _verdict(ratio >= (figure.target or 0), figure.target)
    return [figure.title, *times, f"{ratio:.2f}x", target, met, _difference(results, ours, stock)]


def _difference(results: Results, ours: Case, stock: Case) -> str:
    """Shows at a glance that both did the same work."""
    values, reference = results.get(ours, "output_sample"), results.get(stock, "output_sample")
    return f"{math.dist(values, reference) / math.hypot(*reference):.1%}" if values else ""


def _limit_row(results: Results, figure: Limit) -> list[str]:
    target = "" if figure.target is None else f"{figure.target:g}{figure.unit}"
    if any(results.get(case) is None for case in figure.cases):
        return [figure.title, "failed", target, _verdict(False, figure.target)]
    value = figure.formula(results, *figure.cases)
    digits = {"": 0, "%": 1}.get(figure.unit, 2)
    met = _verdict(value <= (figure.target or 0), figure.target)
    return [figure.title, f"{value:.{digits}f}{figure.unit}", target, met]


def _case_row(results: Results, key: str) -> list[str]:
    measurement = results.cases[key]
    if "error" in measurement:
        reason = measurement["error"].splitlines()[0][:160].replace("|", "/")
        return [key, f"failed: {reason}", *[""] * (len(_CASE_COLUMNS) - 2)]
    slowest = max(measurement.get("samples", []), default=None)  # what a median would hide
    times = [measurement["seconds"], slowest, *map(measurement.get, ("first_step_seconds", "stall_seconds"))]
    sizes = [measurement.get(field) for field in ("streamed_bytes", "peak_vram_bytes", "peak_ram_bytes")]
    return [
        key,
        *map(duration, times),
        *("" if size is None else f"{size / 2**30:.2f} GiB" for size in sizes),
    ]
