"""The tables of the patches."""

from __future__ import annotations

from typing import Any

from .report import duration, table

Measurement = dict[str, Any]
#: By case, then by side.
Results = dict[str, dict[str, Measurement]]

#: Each model's subject on the slice and the whole card, and at 8 GiB.
_MODELS = {
    "Z-Image int8": ("short_int8", "z_image_int8"),
    "Z-Image bf16": ("short_bf16", "short_bf16"),
    "SDXL": ("sdxl", "sdxl"),
}
_FIRST_SUBJECTS = {
    "z_image_int8": "Z-Image int8",
    "short_int8": "Ten blocks in int8",
    "short_fp8": "Ten blocks in fp8",
    "short_bf16": "Ten blocks in bf16",
}
_KINDS = {
    "none": "no patch",
    "lora": "LoRA",
    "locon": "LoRA with convolutions",
    "dora": "DoRA by rows",
    "dora_by_columns": "DoRA by columns",
    "lokr": "LoKr",
    "loha": "LoHa",
    "oft": "OFT",
    "diff": "full diff",
    "merge": "model merge",
}
_PLACES = {"slice": "slice", "whole": "whole card", "8GiB": "8 GiB"}


def every_case(results: Results) -> str:
    steps = {key: sides for key, sides in results.items() if not _is_first_prompt(key)}
    return "\n\n".join(filter(None, (_steps(steps) if steps else "", first_prompts(results))))


def first_prompts(results: Results) -> str:
    """Empty if none was measured."""
    rows = [
        [
            _title(key),
            *_times(results, key),
            _speedup(results, key),
            *(_pair(results, key, figure) for figure in ("first_step_seconds", "changed_seconds")),
        ]
        for key in filter(_is_first_prompt, results)
    ]
    header = ["First prompt of four steps", "Stock", "Ours", "Speed-up", "Its first step ends: stock / ours"]
    return table([*header, "Next, at another strength: stock / ours"], rows) if rows else ""


def _is_first_prompt(key: str) -> bool:
    return key.split()[1].startswith("first")


def _title(key: str) -> str:
    subject, place, kind = key.split()
    return (
        f"{_FIRST_SUBJECTS[subject]}, {place.removeprefix('first_').replace('GiB', ' GiB')}, {_KINDS[kind]}"
    )


def _times(results: Results, key: str) -> list[str]:
    sides = _sides(results, key)
    return [side.get("error", "").partition("\n")[0] or duration(side.get("seconds")) for side in sides]


def _steps(results: Results) -> str:
    rows = [
        [
            key,
            *_times(results, key),
            _speedup(results, key),
            _cost(results, key),
            _errors(results, key),
        ]
        for key in results
    ]
    return table(["Case", "Stock", "Ours", "Speed-up", "Patch's cost", "Error: stock / ours"], rows)


def kinds(results: Results) -> str:
    rows = []
    for model, subjects in _MODELS.items():
        for kind in _KINDS:
            keys = _keys(subjects, kind)
            speedups = [_speedup(results, key) for key in keys.values()]
            errors = _errors(results, keys["whole"])
            rows += [[f"{model}, {_KINDS[kind]}", *speedups, errors]] if any(speedups) else []
    header = ["Model and patch", "Speed-up: slice", "whole card", "8 GiB"]
    return table([*header, "Error: stock / ours"], rows)


def _keys(subjects: tuple[str, str], kind: str) -> dict[str, str]:
    return {place: f"{subjects[place == '8GiB']} {place} {kind}" for place in _PLACES}


def _sides(results: Results, key: str) -> list[Measurement]:
    return [results.get(key, {}).get(side, {}) for side in ("stock", "ours")]


def _both(results: Results, key: str, figure: str) -> list[float]:
    """Stock's and ours, or neither."""
    sides = _sides(results, key)
    return [side[figure] for side in sides] if all(figure in side for side in sides) else []


def _speedup(results: Results, key: str) -> str:
    return f"{both[0] / both[1]:.2f}x" if (both := _both(results, key, "seconds")) else ""


def _cost(results: Results, key: str) -> str:
    ours, plain = (_sides(results, each)[1] for each in (key, f"{key.rpartition(' ')[0]} none"))
    return f"{ours['seconds'] / plain['seconds'] - 1:.1%}" if "seconds" in plain and "seconds" in ours else ""


def _pair(results: Results, key: str, figure: str) -> str:
    return " / ".join(map(duration, _both(results, key, figure)))


def _errors(results: Results, key: str) -> str:
    return " / ".join(f"{100 * error:.3g}%" for error in _both(results, key, "deviation"))
