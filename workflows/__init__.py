"""Swaps loaders in workflows, which it treats as plain JSON. Imports neither torch nor ComfyUI."""

from .loaders import (
    DIRECTIONS,
    FILE_INPUTS,
    NO_FILE,
    OTHER_LOADERS,
    PAGED_LOADERS,
    SIDE_LOADERS,
    STOCK_LOADERS,
    paged_inputs,
    stand_in_for,
    tiny_vae,
)
from .swap import NoWorkflow, Swapped, WorkflowError, swap_loaders

__all__ = [
    "DIRECTIONS",
    "FILE_INPUTS",
    "NO_FILE",
    "OTHER_LOADERS",
    "PAGED_LOADERS",
    "SIDE_LOADERS",
    "STOCK_LOADERS",
    "NoWorkflow",
    "Swapped",
    "WorkflowError",
    "paged_inputs",
    "stand_in_for",
    "swap_loaders",
    "tiny_vae",
]
