"""What each layer's attention ran on in the latest run, for the statistics and the log."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from ....runtime.attention_check import Error

_NUMBERED = re.compile(r"(.*\.)(\d+)(\..*|)")


class Note(NamedTuple):
    kernel: str
    #: Why it is not int8.
    reason: str | None
    error: Error | None = None
    #: The share of the pairs of blocks that a sparse kernel computed.
    density: float | None = None


#: By the layer's name, and the kind of call, since a layer may make several.
Notes = dict[tuple[str, Hashable], Note]


def add(notes: Notes, key: tuple[str, Hashable], note: Note) -> bool:
    """Whether it changed anything. Of a layer's items and steps, a failure and the largest figures stay."""
    known = notes.get(key)
    if known and bool(known.reason) > bool(note.reason):
        return False
    if known and known.reason == note.reason and known.error and note.error:
        note = note._replace(error=Error(*map(max, known.error, note.error)))
    if known and known.density and note.density is not None:
        note = note._replace(density=max(known.density, note.density))
    notes[key] = note
    return note != known


def whole_model(reason: str, advice: str | None) -> list[dict[str, Any]]:
    return [_row("all layers", {}, "ComfyUI's choice", reason) | {"advice": advice}]


def rows(notes: Notes) -> list[dict[str, Any]]:
    """Layers whose numbers follow each other, with the same kernel for the same reason, share a row."""
    stacks: dict[tuple[str, str], dict[tuple[str, str | None], dict[int, Note]]] = {}
    for (name, _), note in sorted(notes.items(), key=lambda item: item[1].error or ()):
        found = _NUMBERED.fullmatch(name)
        stack, number = ((found[1], found[3]), int(found[2])) if found else ((name, ""), -1)
        stacks.setdefault(stack, {}).setdefault((note.kernel, note.reason), {})[number] = note
    result = []
    for (before, after), kinds in stacks.items():
        for (kernel, reason), own in kinds.items():
            for _, run in itertools.groupby(enumerate(sorted(own)), lambda pair: pair[1] - pair[0]):
                numbers = [number for _, number in run]
                span = "-".join(str(number) for number in sorted({numbers[0], numbers[-1]} - {-1}))
                layers = {f"{before}{'' if n < 0 else n}{after}": own[n] for n in numbers}
                row = _row(f"{before}{span}{after}" or "the model", layers, kernel, reason)
                result.append(((before, after, numbers[0]), row))
    return [row for _, row in sorted(result, key=lambda pair: pair[0])]


def _row(names: str, layers: Mapping[str, Note], kernel: str, reason: str | None) -> dict[str, Any]:
    measured = {name: note.error for name, note in layers.items() if note.error and note.error.is_finite}
    densities = {name: round(note.density, 5) for name, note in layers.items() if note.density is not None}
    return {
        "names": names,
        "count": len(layers) or None,
        "kernel": kernel,
        "reason": reason,
        "error": max((error.layer for error in measured.values()), default=None),
        "head_error": max((error.head for error in measured.values()), default=None),
        "row_error": max((error.row for error in measured.values()), default=None),
        "layer_errors": {name: round(error.layer, 5) for name, error in measured.items()},
        "density": max(densities.values(), default=None),
        "layer_densities": densities,
    }


def sentence(report: list[dict[str, Any]], with_figures: bool = True) -> str:
    kinds: dict[tuple[str, str | None], list[dict[str, Any]]] = {}
    for row in report:
        kinds.setdefault((row["kernel"], row["reason"]), []).append(row)
    clauses = []
    for (kernel, reason), own in kinds.items():
        count = sum(row["count"] or 0 for row in own)
        if with_figures and own[0]["density"] is not None:
            reason = f"density {_span(own, 'layer_densities')}, error {_span(own, 'layer_errors')}"
        layers = f" in {count} layer{'s' * (count > 1)}" * bool(count)
        clauses.append((count, kernel + layers + f" ({reason})" * bool(reason)))
    remarks = [f"no layer is sparse ({row['why_dense']})" for row in report if "why_dense" in row]
    return "; ".join([clause for _, clause in sorted(clauses, key=lambda pair: -pair[0])] + remarks)


def _span(rows: list[dict[str, Any]], field: str) -> str:
    percents = [round(100 * share) for row in rows for share in row[field].values()]
    return "-".join(map(str, sorted({min(percents), max(percents)}))) + "%"
