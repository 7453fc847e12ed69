"""A file without a name, for weights that no model file holds and that RAM should not."""

from __future__ import annotations

import errno
import mmap
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from ..aimdo.backends.file_calls import SECTOR
from ..aimdo.policy.pages import round_up
from ..quant import MappedFile

# Pictures, logs and the system's swap need the same disk.
_LEFT_FREE = 2 << 30


def room_for(*tensors: Tensor) -> int:
    return sum(round_up(tensor.nbytes, SECTOR) for tensor in tensors)


class ScratchFile(MappedFile):
    """Nobody else can change it. The system caches it like any file, and deletes it with its last tensor."""

    def __init__(self, folder: Path, size: int, spared: int = 0) -> None:
        """Raises `OSError` unless the disk has room for `size` and `spared` bytes more."""
        folder.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(folder).free < size + spared + _LEFT_FREE:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self.path = folder / "a temporary file of PagedQuant's"
        with tempfile.TemporaryFile(dir=folder, prefix="paged_quant_") as stream:
            if sys.platform == "win32":  # There `truncate` would write all the zeros.
                mmap.mmap(stream.fileno(), size).close()
            else:
                stream.truncate(size)
            self._map(os.dup(stream.fileno()))
        self.room = size

    def put(self, tensor: Tensor) -> Tensor:
        """Returns a view of the copy, which must not be written. Raises `OSError` if the disk fails."""
        if not tensor.numel():
            return tensor.cpu()
        offset = self.size - self.room
        self.room -= room_for(tensor)
        with open(self.fileno(), "r+b", closefd=False) as stream:
            stream.seek(offset)
            stream.write(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
        return self._mapped(offset, tensor.dtype, tensor.shape)

    def check_unchanged(self) -> None:
        """What was put in it stays as it is."""
