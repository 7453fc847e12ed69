"""A file mapped read-only, whose bytes are handed out as tensors without a copy."""

from __future__ import annotations

import math
import mmap
import os
import stat
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..errors import CheckpointError

DOWNLOAD_AGAIN = "Download it again."

# Larger tensors stay in the file even when misaligned: the pager copies bytes to aligned pages anyway.
_LARGEST_REALIGNED = 1 << 20


class MappedFile:
    """The mapping lives as long as any tensor that points into it. Writing to such a tensor is fatal."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        try:
            if not stat.S_ISREG(self.path.stat().st_mode):
                raise CheckpointError(path, "this is not a file", "Name a .safetensors or .gguf file.")
            self._descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            weakref.finalize(self, os.close, self._descriptor)
            self._identity = self._identify()
            self.size = self._identity[0]
            if not self.size:
                raise CheckpointError(path, "the file is empty", DOWNLOAD_AGAIN)
            self.buffer = mmap.mmap(self._descriptor, self.size, access=mmap.ACCESS_READ)
        except OSError as error:
            problem = f"the file cannot be opened ({error.strerror})"
            raise CheckpointError(path, problem, "Check its path and its permissions.") from error
        with warnings.catch_warnings():
            # torch has no read-only tensors, and says so once in a process.
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            self.address = torch.frombuffer(self.buffer, dtype=torch.uint8).data_ptr()

    def __repr__(self) -> str:
        return f"MappedFile({str(self.path)!r})"

    def __deepcopy__(self, memo: object) -> MappedFile:
        return self

    def fileno(self) -> int:
        return self._descriptor

    def view(self, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        """The tensor at `offset`. It has a storage of its own, so cloning it copies no more than it."""
        count = math.prod(shape)
        if not count:
            return torch.empty(shape, dtype=dtype)
        tensor = torch.frombuffer(self.buffer, dtype=dtype, count=count, offset=offset).view(shape)
        return tensor.clone() if offset % dtype.itemsize and tensor.nbytes <= _LARGEST_REALIGNED else tensor

    def offset_of(self, tensor: Tensor) -> int | None:
        """Where a contiguous view of the mapping starts in the file; None for any other tensor."""
        if tensor.device.type != "cpu" or not tensor.is_contiguous():
            return None
        offset = tensor.data_ptr() - self.address
        return offset if 0 <= offset <= self.size - tensor.nbytes else None

    def release(self, tensor: Tensor) -> None:
        """Lets the pages under a view leave this process's resident set. They stay in the OS's cache."""
        offset = self.offset_of(tensor)
        if offset is not None and hasattr(mmap, "MADV_DONTNEED"):
            lead = offset % mmap.PAGESIZE
            self.buffer.madvise(mmap.MADV_DONTNEED, offset - lead, tensor.nbytes + lead)

    def check_unchanged(self) -> None:
        """Raises if the file was rewritten in place. After a rename or a delete the old bytes remain ours."""
        if self._identify() != self._identity:
            raise CheckpointError(
                self.path,
                "the file was changed on disk while it was loaded",
                "Wait until it is completely written, then load it again.",
            )

    def _identify(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
