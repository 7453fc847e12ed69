"""What a figure is: the cases that it needs, and its formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .cases import Case, Side


@dataclass(frozen=True)
class Results:
    """The contents of results.json."""

    machine: Mapping[str, Any]
    cases: Mapping[str, Mapping[str, Any]]
    skipped: Mapping[str, str] = field(default_factory=dict)  # the reason for each side or model left out

    def merged(self, later: Results) -> Results:
        """Where both have a case, the later one counts."""
        for name in ("device", "models"):
            if self.machine[name] != later.machine[name]:
                raise ValueError(
                    f"One run has {self.machine[name]} as {name}, another {later.machine[name]}."
                )
        cases = {**self.cases, **later.cases}
        measured = {word for key in cases for word in key.split()[:2]}
        skipped = {
            what: why for what, why in {**self.skipped, **later.skipped}.items() if what not in measured
        }
        return Results(later.machine, cases, skipped)

    def get(self, case: Case, field: str = "seconds") -> Any:
        """None where the case failed or did not run."""
        return self.cases.get(case.key, {}).get(field)

    def link_seconds(self, case: Case) -> float:
        """What the bytes streamed in one step take on the link alone."""
        rate = self.machine["link_bytes_per_second"]
        return float(self.get(case, "streamed_bytes") / rate) if rate else 0.0


@dataclass(frozen=True)
class Speedup:
    """The times of other sides over ours, for the same work."""

    key: str
    title: str
    ours: Case
    tuned: Side | None = None  # stock as people set it up for speed
    rival: Side = "stock"

    @property
    def cases(self) -> tuple[Case, ...]:
        return self.ours, *(self.ours.on(side) for side in (self.rival, self.tuned) if side)

    def ratios(self, results: Results) -> list[float | None]:
        """Over the rival, then over tuned stock. None where either time is missing."""
        ours, *others = (results.get(case) for case in self.cases)
        return [theirs / ours if ours and theirs else None for theirs in others]


@dataclass(frozen=True)
class Measure:
    """Any other figure.

    The formula gets the results, then the cases. It gives None for what the machine could not measure.
    """

    key: str
    title: str
    formula: Callable[..., float | None]
    cases: tuple[Case, ...]
    unit: str = "x"


Figure = Speedup | Measure


def time_ratio(results: Results, case: Case, base: Case) -> float:
    return float(results.get(case) / results.get(base))


def percent_slower(results: Results, case: Case, base: Case) -> float:
    return 100 * (time_ratio(results, case, base) - 1)


def over_bound(results: Results, case: Case, resident: Case, scale: int = 1) -> float:
    """A step can be no shorter than its arithmetic or its copies."""
    return float(results.get(case) / max(scale * results.get(resident), results.link_seconds(case)))


def ram_growth(results: Results, case: Case) -> float:
    return float(results.get(case, "peak_ram_bytes") - results.get(case, "idle_ram_bytes")) / 1e9


def peak_vram(results: Results, case: Case) -> float:
    return float(results.get(case, "peak_vram_bytes")) / 2**30


def more_vram(results: Results, case: Case, base: Case) -> float:
    return peak_vram(results, case) - peak_vram(results, base)


def activation_ratio(results: Results, case: Case, base: Case) -> float | None:
    ours, theirs = (results.get(each, "activation_bytes") for each in (case, base))
    return float(ours / theirs) if ours and theirs else None


def polling_cost(results: Results, case: Case) -> float:
    return float(100 * (results.get(case) / results.get(case, "unpolled_seconds") - 1))


def other_bits(results: Results, base: Case, *others: Case) -> float:
    """How many latents differ from the first. A replay that never happened counts as differing."""
    return sum(
        results.get(case, "sha256") != results.get(base, "sha256")
        or (case.replay and not results.get(case, "replays"))
        for case in others
    )


def same_bits(key: str, title: str, *cases: Case) -> Measure:
    return Measure(key, f"Latents with other bits: {title}", other_bits, cases, "")
