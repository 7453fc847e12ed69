"""Every figure that the benchmark reports."""

from __future__ import annotations

from . import family_figures, paging_figures
from .figures import Figure

LIMITS = (*family_figures.LIMITS, *paging_figures.LIMITS, *paging_figures.KEPT)
FIGURES: tuple[Figure, ...] = (*family_figures.SPEEDUPS, *paging_figures.SPEEDUPS, *LIMITS)
