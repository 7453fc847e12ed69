"""The tables of the small machines, from what each side measured."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .cases import STOCK
from .report import MEASURE_COLUMNS, duration, table

#: A case's measurements, by side.
Sides = Mapping[str, Mapping[str, Any]]

_WINDOWS = "Krea 2 fp8, 5 GiB, RAM pinned as on Windows"
_DISK = "H3 int8, 8 GiB, with 12 GiB of RAM"
_EXPERTS = "T5 and two Wan 14B files, 12 GiB, with 24 GiB of RAM"
#: Each time's case, its key in a side's measurement, and its title.
_TIMES = (
    ("windows", "seconds", f"{_WINDOWS}: a first prompt of four steps"),
    ("windows", "step_seconds", f"{_WINDOWS}: a later step"),
    ("disk", "seconds", f"{_DISK}: a step"),
    ("experts", "usual", f"{_EXPERTS}: new text and 81 frames"),
)
_MORE_TIMES = (
    ("experts", "short", f"{_EXPERTS}: new text and 33 frames"),
    ("experts", "first", f"{_EXPERTS}: a first prompt of 33 frames"),
)
_GB = 1e9


def sections(cases: Mapping[str, Sides]) -> dict[str, str]:
    return {"headline": _headline(cases), "times": _times(cases), "ratios": _ratios(cases)}


def _best(sides: Sides, key: str) -> float | None:
    """The better of stock's figures, if one of its sides ran and finished."""
    return min((float(sides[side][key]) for side in STOCK if key in sides.get(side, ())), default=None)


def _over_stock(sides: Sides, key: str) -> float | None:
    return None if (stock := _best(sides, key)) is None else sides["ours"][key] / stock


def _headline(cases: Mapping[str, Sides]) -> str:
    rows = []
    for case, key, title in _TIMES:
        if sides := cases.get(case):
            ours, stock = sides["ours"][key], _best(sides, key)
            if key == "step_seconds":
                title += f", which takes {duration(sides['locked'][key])} from a locked file"
            rows.append([title, duration(stock), duration(ours), f"{stock / ours:.2f}" if stock else ""])
    return table(["Model, card's memory and machine", "Stock", "PagedQuant", "Times as fast"], rows)


def _times(cases: Mapping[str, Sides]) -> str:
    rows = []
    for case, key, title in (*_TIMES, *_MORE_TIMES):
        if sides := cases.get(case):
            each = (sides.get(side, {}) for side in (*STOCK, "ours"))
            cells = ("failed" if "error" in side else duration(side.get(key)) for side in each)
            stock = _best(sides, key)
            rows.append([title, *cells, f"{stock / sides['ours'][key]:.2f}x" if stock else ""])
    return table(["Case", "Stock", "Stock `--fast-disk`", "Ours", "Speed-up"], rows)


def _ratios(cases: Mapping[str, Sides]) -> str:
    rows = [[title, f"{value:.3g}"] for title, value in _figures(cases) if value is not None]
    return table(MEASURE_COLUMNS, rows)


def _figures(cases: Mapping[str, Sides]) -> Iterator[tuple[str, float | None]]:
    if sides := cases.get("windows"):
        ours, locked = sides["ours"], sides["locked"]
        yield (
            "As on Windows: a later step over one from a locked file",
            ours["step_seconds"] / locked["step_seconds"],
        )
        yield "As on Windows: latents with other bits", int(ours["sha256"] != locked["sha256"])
    if sides := cases.get("disk"):
        ours = sides["ours"]
        beyond, rate = ours["beyond_bytes"], ours["disk_bytes_per_second"]
        title = (
            f"H3: a step over its bound, with {beyond / _GB:.1f} GB beyond memory at {rate / _GB:.2f} GB/s"
        )
        yield title, ours["seconds"] / max(ours["compute"], beyond / rate)
    if sides := cases.get("experts"):
        for frames, key in ((81, "usual_outside"), (33, "short_outside")):
            title = f"Wan, {frames} frames: time outside compute over stock's"
            yield title, _over_stock(sides, key)
