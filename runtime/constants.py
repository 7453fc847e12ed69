"""Biases and small scales: one allocation and one copy for a whole model."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import aimdo
from .layer import PagedLayer


class Constants:
    """It keeps a copy in RAM, so that staging again touches neither the file nor a thousand tensors."""

    def __init__(self, layers: Sequence[PagedLayer]) -> None:
        self._places: list[tuple[PagedLayer, str, slice, torch.dtype, torch.Size]] = []
        parts: list[Tensor] = []
        padding = torch.zeros(aimdo.ALIGNMENT, dtype=torch.uint8)
        self.nbytes = 0
        for layer in layers:
            for name, tensor in layer.small_tensors().items():
                place = slice(self.nbytes, self.nbytes + tensor.nbytes)
                self._places.append((layer, name, place, tensor.dtype, tensor.shape))
                parts += (tensor.reshape(-1).view(torch.uint8), padding[: -place.stop % aimdo.ALIGNMENT])
                self.nbytes = place.stop + len(parts[-1])
        self._bytes = torch.cat(parts) if parts else padding[:0]

    def stage(self, device: torch.device) -> None:
        staged = self._bytes.to(device)
        for layer, name, place, dtype, shape in self._places:
            layer.constants[name] = staged[place].view(dtype).view(shape)
