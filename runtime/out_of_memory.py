"""Recognizing a lack of memory, and explaining one that eviction could not cure."""

from __future__ import annotations

import torch

from .. import aimdo
from .sizes import size_text

# Libraries that allocate outside torch report the same condition in their own words. The last is torch's
# for RAM on Windows.
_PHRASES = (
    "out of memory",
    "_alloc_failed",
    "allocation_failed",
    "can't allocate memory",
    "not enough memory",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.cuda.OutOfMemoryError | aimdo.OutOfDeviceMemory):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in _PHRASES)


def explain(name: str, device: torch.device, weights: int, floors: int, activations: int) -> RuntimeError:
    """`weights` is all that our models still hold; `floors` is the part under other models' `keep_gb`."""
    free, total = aimdo.device_memory(device)
    others = max(0, total - free - weights - activations)
    fixes = ["lower the resolution, the frame count or the batch size"]
    if floors:
        fixes.insert(0, f"lower keep_gb on the other models (it holds {size_text(floors)})")
    if others > total // 8:
        fixes.append("close other programs that use the card")
    return torch.cuda.OutOfMemoryError(
        f"{name} ran out of memory on {device}, with every page that it could free gone. "
        f"Of {size_text(total)}, weights hold {size_text(weights)}, activations {size_text(activations)}, "
        f"and other programs and loaders {size_text(others)}. To fit, {', or '.join(fixes)}."
    )
