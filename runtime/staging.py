"""What a model keeps on the device beside its pages: biases, small scales, balances and adapters."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch

from .. import aimdo
from ..quant.files.mapped import in_ram
from .layer import PagedLayer
from .staged_patch import Workspace


class Staging:
    """The constants take one allocation and one copy for a whole model.

    They wait joined in RAM, so that staging again touches neither the file nor a thousand tensors.
    """

    def __init__(self, layers: Sequence[PagedLayer]) -> None:
        self._layers = layers
        self.constant_bytes = self.adapter_bytes = 0
        self._has_patches = True
        self._workspace = Workspace()
        self._places: list[tuple[PagedLayer, str, slice, torch.dtype, torch.Size]] = []
        # They are joined without torch, whose `cat` can stand still while the model's RAM is being locked.
        joined = bytearray()
        for layer in layers:
            for name, tensor in layer.small_tensors().items():
                place = slice(len(joined), len(joined) + tensor.nbytes)
                dense = in_ram(tensor).cpu().contiguous()
                self._places.append((layer, name, place, tensor.dtype, tensor.shape))
                joined += ctypes.string_at(dense.data_ptr(), dense.nbytes)
                joined += bytes(-len(joined) % aimdo.ALIGNMENT)
        self._joined = torch.frombuffer(joined, dtype=torch.uint8) if joined else torch.empty(0)

    @property
    def nbytes(self) -> int:
        return self.constant_bytes + self.adapter_bytes

    def lacking_bytes(self) -> int:
        """What `stage` would add to the device."""
        if self.constant_bytes and self._has_patches:
            return 0
        adapters = sum(layer.unstaged_bytes() for layer in self._layers)
        return max(self._all_constant_bytes() - self.constant_bytes, 0) + adapters

    def note_patch_change(self) -> None:
        self._has_patches = False

    def stage(self, device: torch.device) -> None:
        if not self.constant_bytes:
            staged = self._joined.to(device)
            for layer, name, place, dtype, shape in self._places:
                layer.constants[name] = staged[place].view(dtype).view(shape)
            self.constant_bytes, self._has_patches = self._all_constant_bytes(), False
        if not self._has_patches:
            for layer in self._layers:
                layer.stage_patch(self._workspace)
            staged_bytes = sum(layer.staged.nbytes for layer in self._layers if layer.staged)
            self.adapter_bytes = staged_bytes + self._workspace.nbytes
            self._has_patches = True

    def unstage(self) -> None:
        for layer in self._layers:
            layer.unstage()
        self._workspace.clear()
        self.constant_bytes = self.adapter_bytes = 0

    def _all_constant_bytes(self) -> int:
        return self._joined.nbytes + sum(layer.guard.nbytes for layer in self._layers if layer.guard)
