"""Swaps loaders in workflows, which it treats as plain JSON. Imports neither torch nor ComfyUI."""

from .loaders import (
    DIRECTIONS,
    FILE_INPUTS,
    NO_FILE,
    OTHER_LOADERS,
    PAGED_LOADERS,
    STOCK_LOADERS,
    paged_inputs,
    stand_in_for,
)
from .swap import NoWorkflow, Swapped, WorkflowError, swap_loaders

__all__ = [
    "DIRECTIONS",
    "FILE_INPUTS",
    "NO_FILE",
    "OTHER_LOADERS",
    "PAGED_LOADERS",
    "STOCK_LOADERS",
    "NoWorkflow",
    "Swapped",
    "WorkflowError",
    "paged_inputs",
    "stand_in_for",
    "swap_loaders",
]
