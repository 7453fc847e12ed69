"""Writes results into the README and the manual, so that both show one run."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from . import default_figures, paging_figures
from .figures import Results
from .report import measures, sections

PAGES = ("README.md", "docs/benchmarks.md")
_PAGING_KEYS = ("bound-8", "lora-cost-1-8", "lora-cost-4-8", "ram")
#: The measures that the manual shows. results.md has all.
_SHOWN = (*default_figures.MEMORY, *(each for each in paging_figures.MEASURES if each.key in _PAGING_KEYS))


def publish(results: Results, root: Path) -> None:
    if results.machine["models"] != "full-size":
        raise ValueError("These results are of miniature models, whose figures mean nothing.")
    texts = sections(results)
    texts["losses"] = texts["losses"] or "This run has none."
    fill(root, "results", {**texts, "measures": measures(results, _SHOWN)})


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
