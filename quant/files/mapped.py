"""A file mapped read-only, whose bytes are handed out as tensors without a copy.

Touching a mapped page that was cut off its file ends the process, and `cp` cuts off its target before it
writes. So the mapping gives each tensor an address, and whoever needs the values reads them from the file.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import mmap
import os
import stat
import sys
import warnings
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import CheckpointError

DOWNLOAD_AGAIN = "Download it again."

# Larger tensors stay in the file even when misaligned: the pager copies bytes to aligned pages anyway.
_LARGEST_REALIGNED = 1 << 20
# Scales, biases and norms are all needed at load, and one read costs less than one for each operation.
_LARGEST_VECTOR = 256 << 10
# A longer run of bytes may be a layer's blocks.
_LARGEST_MARKER = 256
# Pieces of this size take the same memory again. Larger ones may get fresh pages, which are slow to fill.
_PIECE = 1 << 20
# Windows lets nobody shorten a mapped file.
_CAN_VANISH = sys.platform != "win32"
_aten = torch.ops.aten
_TAKE_ONLY_ITS_FORM = frozenset(
    getattr(_aten, name).default
    for kind in ("empty", "zeros", "ones", "full")
    for name in (f"{kind}_like", f"new_{kind}")
)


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
    """The mapping lives as long as any tensor that points into it. Such a tensor must not be written."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        try:
            if not stat.S_ISREG(self.path.stat().st_mode):
                raise CheckpointError(path, "this is not a file", "Name a .safetensors or .gguf file.")
            self._map(_open(self.path))
        except OSError as error:
            problem = f"the file cannot be opened ({error.strerror})"
            raise CheckpointError(path, problem, "Check its path and its permissions.") from error

    def _map(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self._identity = self._identify()
        self.size = self._identity[0]
        if not self.size:
            raise CheckpointError(self.path, "the file is empty", DOWNLOAD_AGAIN)
        try:
            self.buffer = mmap.mmap(descriptor, self.size, access=mmap.ACCESS_READ)
        except ValueError:  # It is shorter than it was a moment ago.
            raise self._changed() from None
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
        size = count * dtype.itemsize
        limit = _LARGEST_MARKER if dtype is torch.uint8 else _LARGEST_VECTOR
        is_vector = count == max(shape, default=1) and size <= limit
        if is_vector or (offset % dtype.itemsize and size <= _LARGEST_REALIGNED):
            values = torch.frombuffer(self._array(offset, size), dtype=dtype)
            return values if len(shape) == 1 else values.view(shape)
        with torch.inference_mode(False):
            tensor = self._mapped(offset, dtype, shape)
            return FileView(tensor, self) if _CAN_VANISH else tensor

    def _mapped(self, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        return torch.frombuffer(self.buffer, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)

    def offset_of(self, tensor: Tensor) -> int | None:
        """Where a contiguous view of the mapping starts in the file; None for any other tensor."""
        if tensor.device.type != "cpu" or not tensor.is_contiguous():
            return None
        offset = tensor.data_ptr() - self.address
        return offset if 0 <= offset <= self.size - tensor.nbytes else None

    def read_bytes(self, start: int, stop: int) -> bytes:
        """As in a slice, those past the end are left out."""
        return self._array(start, max(0, min(stop, self.size) - start)).tobytes()

    def _values(self, offset: int, size: int) -> Tensor:
        return torch.from_numpy(self._array(offset, size))

    def _array(self, offset: int, size: int) -> np.ndarray:
        values = np.empty(size, dtype=np.uint8)
        self._fill(values.data, offset)
        self.check_unchanged()
        return values

    def _fill(self, target: memoryview, offset: int) -> None:
        if sys.platform == "win32":
            target[:] = memoryview(self.buffer)[offset : offset + len(target)]
            return
        while target:
            try:
                count = os.preadv(self._descriptor, [target], offset)
            except OSError as error:
                problem = f"the file cannot be read ({error.strerror})"
                raise CheckpointError(self.path, problem, "Check its disk, and try again.") from error
            if not count:
                raise self._changed()
            target, offset = target[count:], offset + count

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


class FileView(Tensor):
    """Lies in a mapping that it never touches. Its views are of its kind, and other operations get a copy."""

    file: MappedFile

    @staticmethod
    def __new__(cls: type[FileView], mapped: Tensor, file: MappedFile) -> FileView:
        view: FileView = Tensor._make_subclass(cls, mapped)
        view.file = file
        return view

    def read(self) -> Tensor:
        """The values, as a plain tensor. Raises `CheckpointError` if the file has changed."""
        if (offset := self._offset()) is None:
            with torch._C._DisableTorchDispatch():
                return self.detach()
        count = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        values = self.file._values(offset, count * self.itemsize).view(self.dtype)
        return values.as_strided(self.shape, self.stride())

    def _offset(self) -> int | None:
        """None if it is empty, or if `Module.to` has given it other memory."""
        offset = self.data_ptr() - self.file.address
        return offset if self.is_cpu and self.numel() and 0 <= offset < self.file.size else None

    def _rows(self, offset: int, index: Tensor) -> Tensor:
        """A prompt needs few of an embedding's rows."""
        rows, size = index.tolist(), self.nbytes // len(self)
        if min(rows) < 0 or max(rows) >= len(self):
            raise IndexError("index out of range in self")
        values = np.empty((len(rows), size), dtype=np.uint8)
        # Neighbours take one read.
        for _, run in itertools.groupby(range(len(rows)), lambda place: rows[place] - place):
            places = list(run)
            target = values[places[0] : places[-1] + 1].reshape(-1)
            self.file._fill(target.data, offset + rows[places[0]] * size)
        self.file.check_unchanged()
        return torch.from_numpy(values).view(self.dtype).view(len(rows), *self.shape[1:])

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def tolist(self) -> Any:
        return self.read().tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.read().__dlpack__(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.read())

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, FileView) and (offset := first._offset()) is not None:
            if func.is_view:
                return first._view_by(func, args, kwargs)
            if func in _TAKE_ONLY_ITS_FORM:
                form = torch.empty_strided(first.shape, first.stride(), dtype=first.dtype, device="meta")
                return func(form, *args[1:], **kwargs | {"device": kwargs.get("device") or first.device})
            if first.is_contiguous():
                if func is _aten.clone.default and not kwargs:
                    return first.read()
                if func is _aten.index_select.default and args[1] == 0 and args[2].ndim and len(args[2]):
                    return first._rows(offset, args[2])
        for target in written_by(func, args, kwargs):
            if isinstance(target, FileView) and target._offset() is not None:
                raise RuntimeError(f"This tensor lies in {target.file.path.name}. Clone it to change it.")
        args, kwargs = tree_map_only(FileView, FileView.read, (args, kwargs))
        return func(*args, **kwargs)

    def _view_by(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # `reshape` and `to` count as views, but may copy. The operations that they are made of do not.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        # Torch goes on to tie a view to its base, which is a normal tensor, so the view must be one too.
        with torch.inference_mode(False):
            with torch._C._DisableTorchDispatch():
                result = func(*args, **kwargs)
            if isinstance(result, Tensor):
                return FileView(result, self.file)
            return [FileView(part, self.file) for part in result]


def in_ram(tensor: Tensor) -> Tensor:
    """A `FileView`'s values. Any other tensor comes back as it is, and so does a file's on Windows."""
    return tensor.read() if isinstance(tensor, FileView) else tensor


def bytes_in_pieces(tensor: Tensor) -> Iterator[np.ndarray]:
    """For one look at all the bytes of a tensor, which may lie in a file."""
    if isinstance(tensor, FileView) and (offset := tensor.file.offset_of(tensor)) is not None:
        for start in range(0, tensor.nbytes, _PIECE):
            yield tensor.file._array(offset + start, min(_PIECE, tensor.nbytes - start))
    else:
        yield tensor.view(torch.uint8).numpy()


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that one of torch's operations is about to change."""
    if not func._schema.is_mutable:
        return []
    written = [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return list(tree_leaves(written))
