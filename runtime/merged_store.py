"""Where merged weights wait while they are not on the device."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from .. import quant
from ..aimdo.ram import system_ram
from .layer import PagedLayer

# Merged weights may take as much of the RAM as ComfyUI pins for its own models on Windows.
_SHARE_OF_RAM = 0.4


def room_for_merged() -> int:
    """It ignores how much RAM is free, since an earlier prompt could otherwise change the arithmetic."""
    return int(system_ram()[1] * _SHARE_OF_RAM)


def keep(layer: PagedLayer, weight: quant.PackedWeight) -> quant.PackedWeight:
    """The same weight, taken off the device to where the layer's pager can read it."""
    return weight.with_tensors({name: _in_ram(tensor) for name, tensor in weight.tensors.items()})


def _in_ram(tensor: Tensor) -> Tensor:
    """Most of a plain download's time goes to the system handing out fresh pages, one by one.

    NumPy asks for huge pages, and torch clears them on all cores.
    """
    if tensor.is_cpu:
        return tensor
    space = torch.from_numpy(np.empty(tensor.nbytes, dtype=np.uint8)).zero_()
    return space.view(tensor.dtype).view(tensor.shape).copy_(tensor)
