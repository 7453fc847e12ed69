"""Every figure that the benchmark reports."""

from __future__ import annotations

from . import default_figures, family_figures, paging_figures
from .figures import Figure

LIMITS = (*default_figures.LIMITS, *family_figures.LIMITS, *paging_figures.LIMITS, *paging_figures.KEPT)
FIGURES: tuple[Figure, ...] = (
    *default_figures.SPEEDUPS,
    *family_figures.SPEEDUPS,
    *paging_figures.SPEEDUPS,
    *LIMITS,
)
