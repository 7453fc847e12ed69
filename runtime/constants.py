"""Biases and small scales: one allocation and one copy for a whole model."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch

from .. import aimdo
from ..quant.files.mapped import FileView
from .layer import PagedLayer


class Constants:
    """It keeps a copy in RAM, so that staging again touches neither the file nor a thousand tensors."""

    def __init__(self, layers: Sequence[PagedLayer]) -> None:
        self._places: list[tuple[PagedLayer, str, slice, torch.dtype, torch.Size]] = []
        # They are joined without torch, whose `cat` can stand still while the model's RAM is being locked.
        joined = bytearray()
        for layer in layers:
            for name, tensor in layer.small_tensors().items():
                values = tensor.read() if isinstance(tensor, FileView) else tensor
                place, dense = slice(len(joined), len(joined) + tensor.nbytes), values.cpu().contiguous()
                self._places.append((layer, name, place, tensor.dtype, tensor.shape))
                joined += ctypes.string_at(dense.data_ptr(), dense.nbytes)
                joined += bytes(-len(joined) % aimdo.ALIGNMENT)
        self.nbytes = len(joined)
        self._bytes = torch.frombuffer(joined, dtype=torch.uint8) if joined else torch.empty(0)

    def stage(self, device: torch.device) -> None:
        staged = self._bytes.to(device)
        for layer, name, place, dtype, shape in self._places:
            layer.constants[name] = staged[place].view(dtype).view(shape)
