"""Every figure that the benchmark reports."""

from __future__ import annotations

from . import default_figures, family_figures, paging_figures
from .figures import Figure

MEASURES = (*default_figures.MEASURES, *family_figures.MEASURES, *paging_figures.MEASURES)
FIGURES: tuple[Figure, ...] = (
    *default_figures.SPEEDUPS,
    *family_figures.SPEEDUPS,
    *paging_figures.SPEEDUPS,
    *MEASURES,
)
