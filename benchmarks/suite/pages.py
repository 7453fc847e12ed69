"""Writes results into the README and the manual, so that both show one run."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from .default_figures import HEADLINES
from .figures import Results
from .report import duration, sections, table

PAGES = ("README.md", "docs/benchmarks.md")


def publish(results: Results, root: Path) -> None:
    if results.machine["models"] != "full-size":
        raise ValueError("These results are of miniature models, whose figures mean nothing.")
    fill(root, "results", {**sections(results), "headline": _headline(results)})


def fill(root: Path, benchmark: str, texts: Mapping[str, str]) -> None:
    """Replaces whatever stands between `<!-- BENCHMARK: SECTION -->` and `<!-- end -->`."""
    # Both pages are made before either is written, so that a refusal leaves them in step.
    pages = {root / page: _filled(root / page, benchmark, texts) for page in PAGES}
    for path, text in pages.items():
        path.write_text(text, encoding="utf-8")


def _filled(page: Path, benchmark: str, texts: Mapping[str, str]) -> str:
    def filled(place: re.Match[str]) -> str:
        opening, name, closing = place.groups()
        if not texts.get(name):
            raise ValueError(f"{page} shows the section {name!r}, and these results have nothing for it.")
        return f"{opening}{texts[name]}\n{closing}"

    place = rf"(<!-- {benchmark}: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(place, filled, page.read_text(encoding="utf-8"), flags=re.DOTALL)


def _headline(results: Results) -> str:
    rows = []
    for title, figure in HEADLINES.items():
        ours, theirs = (results.get(case) for case in figure.cases[:2])
        if ours and theirs:
            rows.append([title, duration(theirs), duration(ours), f"{theirs / ours:.2f}"])
    return table(["Model and card's memory", "Stock", "PagedQuant", "Times as fast"], rows)
