"""What each layer's attention ran on in the latest run, for the statistics and the log."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from ....runtime.attention_check import Error

_NUMBERED = re.compile(r"(.*\.)(\d+)(\..*|)")


class Note(NamedTuple):
    kernel: str
    #: Why it is not int8.
    reason: str | None
    error: Error | None = None


#: By the layer's name, and the kind of call, since a layer may make several.
Notes = dict[tuple[str, Hashable], Note]


def add(notes: Notes, key: tuple[str, Hashable], note: Note) -> bool:
    """Whether it changed anything. Of a layer's items and steps, a failure and the largest errors stay."""
    known = notes.get(key)
    if known and bool(known.reason) > bool(note.reason):
        return False
    if known and known.reason == note.reason and known.error and note.error:
        note = note._replace(error=Error(*map(max, known.error, note.error)))
    notes[key] = note
    return note != known


def whole_model(reason: str, advice: str | None) -> list[dict[str, Any]]:
    return [_row("all layers", {}, "ComfyUI's choice", reason) | {"advice": advice}]


def rows(notes: Notes) -> list[dict[str, Any]]:
    """Layers whose numbers follow each other, with the same kernel for the same reason, share a row."""
    stacks: dict[tuple[str, str], dict[tuple[str, str | None], dict[int, Error | None]]] = {}
    for (name, _), note in sorted(notes.items(), key=lambda item: item[1].error or ()):
        found = _NUMBERED.fullmatch(name)
        stack, number = ((found[1], found[3]), int(found[2])) if found else ((name, ""), -1)
        stacks.setdefault(stack, {}).setdefault((note.kernel, note.reason), {})[number] = note.error
    result = []
    for (before, after), kinds in stacks.items():
        for (kernel, reason), errors in kinds.items():
            for _, run in itertools.groupby(enumerate(sorted(errors)), lambda pair: pair[1] - pair[0]):
                numbers = [number for _, number in run]
                span = "-".join(str(number) for number in sorted({numbers[0], numbers[-1]} - {-1}))
                layers = {f"{before}{'' if n < 0 else n}{after}": errors[n] for n in numbers}
                row = _row(f"{before}{span}{after}" or "the model", layers, kernel, reason)
                result.append(((before, after, numbers[0]), row))
    return [row for _, row in sorted(result, key=lambda pair: pair[0])]


def _row(names: str, layers: Mapping[str, Error | None], kernel: str, reason: str | None) -> dict[str, Any]:
    measured = {name: error for name, error in layers.items() if error and error.is_finite}
    return {
        "names": names,
        "count": len(layers) or None,
        "kernel": kernel,
        "reason": reason,
        "error": max((error.layer for error in measured.values()), default=None),
        "head_error": max((error.head for error in measured.values()), default=None),
        "row_error": max((error.row for error in measured.values()), default=None),
        "layer_errors": {name: round(error.layer, 5) for name, error in measured.items()},
    }


def sentence(report: list[dict[str, Any]]) -> str:
    counts: Counter[tuple[str, str | None]] = Counter()
    for row in report:
        counts[row["kernel"], row["reason"]] += row["count"] or 0
    clauses = (
        kernel + f" in {count} layer{'s' * (count > 1)}" * bool(count) + f" ({reason})" * bool(reason)
        for (kernel, reason), count in counts.most_common()
    )
    return "; ".join(clauses)
