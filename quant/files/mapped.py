"""A file mapped read-only, whose bytes are handed out as tensors without a copy."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import stat
import sys
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..errors import CheckpointError

DOWNLOAD_AGAIN = "Download it again."

# Larger tensors stay in the file even when misaligned: the pager copies bytes to aligned pages anyway.
_LARGEST_REALIGNED = 1 << 20


if sys.platform == "win32":
    import msvcrt

    _GENERIC_READ, _SHARE_ALL, _OPEN_EXISTING = 0x80000000, 0x7, 3
    _create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _create_file.argtypes = (
        *(ctypes.c_wchar_p, ctypes.c_ulong, ctypes.c_ulong, ctypes.c_void_p),
        *(ctypes.c_ulong, ctypes.c_ulong, ctypes.c_void_p),
    )
    _create_file.restype = ctypes.c_ssize_t

    def _open(path: Path) -> int:
        """`os.open` would forbid everyone to delete or rename the file for as long as it is open."""
        handle = _create_file(str(path), _GENERIC_READ, _SHARE_ALL, None, _OPEN_EXISTING, 0, None)
        if handle == -1:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)

else:

    def _open(path: Path) -> int:
        return os.open(path, os.O_RDONLY)


class MappedFile:
    """The mapping lives as long as any tensor that points into it. Writing to such a tensor is fatal."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        try:
            if not stat.S_ISREG(self.path.stat().st_mode):
                raise CheckpointError(path, "this is not a file", "Name a .safetensors or .gguf file.")
            self._descriptor = _open(self.path)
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

    def read(self, tensor: Tensor) -> Tensor:
        """A view's values, safe to touch: if the file is shortened, its mapping ends the process.

        Any other tensor comes back as it is, and so does a view on Windows, which shortens no mapped file.
        """
        offset = self.offset_of(tensor)
        if offset is None or not tensor.nbytes or sys.platform == "win32":
            return tensor
        copy, done = np.empty(tensor.nbytes, dtype=np.uint8), 0
        while done < len(copy):
            try:
                count = os.preadv(self._descriptor, [copy[done:].data], offset + done)
            except OSError as error:
                problem = f"the file cannot be read ({error.strerror})"
                raise CheckpointError(self.path, problem, "Check its disk, and try again.") from error
            if not count:
                raise self._changed()
            done += count
        return torch.from_numpy(copy).view(tensor.dtype).view(tensor.shape)

    def release(self, tensor: Tensor) -> None:
        """Lets the pages under a view leave this process's resident set. They stay in the OS's cache."""
        offset = self.offset_of(tensor)
        if offset is not None and hasattr(mmap, "MADV_DONTNEED"):
            lead = offset % mmap.PAGESIZE
            self.buffer.madvise(mmap.MADV_DONTNEED, offset - lead, tensor.nbytes + lead)

    def check_unchanged(self) -> None:
        """Raises if the file was rewritten in place. After a rename or a delete the old bytes remain ours."""
        if self._identify() != self._identity:
            raise self._changed()

    def _changed(self) -> CheckpointError:
        return CheckpointError(
            self.path,
            "the file was changed on disk while it was loaded",
            "Wait until it is completely written, then load it again.",
        )

    def _identify(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
