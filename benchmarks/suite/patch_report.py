"""The tables of the patches and of text generation."""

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
    rows = [
        [
            key,
            *(
                side.get("error", "").partition("\n")[0] or duration(side.get("seconds"))
                for side in _sides(results, key)
            ),
            _speedup(results, key),
            _cost(results, key),
            _first_steps(results, key),
            _errors(results, key),
        ]
        for key in results
    ]
    header = [
        "Case",
        "Stock",
        "Ours",
        "Speed-up",
        "Patch's cost",
        "First step: stock / ours",
        "Error: stock / ours",
    ]
    return table(header, rows)


def sections(results: Results) -> dict[str, str]:
    return {"kinds": _kinds(results), "costs": _costs(results), "text": _text(results)}


def _kinds(results: Results) -> str:
    rows = []
    for model, subjects in _MODELS.items():
        for kind in _KINDS:
            keys = _keys(subjects, kind)
            speedups = [_speedup(results, key) for key in keys.values()]
            more = _first_steps(results, keys["8GiB"]), _errors(results, keys["whole"])
            rows += [[f"{model}, {_KINDS[kind]}", *speedups, *more]] if any(speedups) else []
    header = ["Model and patch", "Speed-up: slice", "whole card", "8 GiB"]
    return table([*header, "First step at 8 GiB: stock / ours", "Error: stock / ours"], rows)


def _costs(results: Results) -> str:
    rows = [
        [title, *(_cost(results, key) for key in _keys(subjects, kind).values())]
        for title, subjects, kind in (
            ("Z-Image int8, DoRA by rows", ("z_image_whole", "z_image_int8"), "dora"),
            ("Ten of its blocks, DoRA by rows", ("short_int8", "short_int8"), "dora"),
            ("Ten of its blocks, LoRA", ("short_int8", "short_int8"), "lora"),
        )
    ]
    return table(["Added to our step without a patch", *_PLACES.values()], rows)


def _text(results: Results) -> str:
    keys = {title: key for place, title in _PLACES.items() if (key := f"qwen3_4b {place} text") in results}
    rows = [
        [title, *(duration(side.get("seconds")) for side in _sides(results, key)), _speedup(results, key)]
        for title, key in keys.items()
    ]
    return table(["A token of Qwen3-4B", "Stock", "Ours", "Speed-up"], rows)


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


def _first_steps(results: Results, key: str) -> str:
    return " / ".join(map(duration, _both(results, key, "first_step_seconds")))


def _errors(results: Results, key: str) -> str:
    return " / ".join(f"{100 * error:.3g}%" for error in _both(results, key, "deviation"))
