"""The operating system's positional reads, through its cache or past it. A failed call raises `OSError`."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from ctypes import c_size_t, c_ulong, c_void_p

#: A direct read's position, size and target are multiples of this. It covers disks with smaller sectors too.
SECTOR = 4096

if sys.platform == "win32":
    import msvcrt

    _GENERIC_READ, _SHARE_ALL, _OVERLAPPED, _NO_BUFFERING = 0x80000000, 0x7, 0x40000000, 0x20000000
    _END_OF_FILE, _PENDING = 38, 997

    class _Request(ctypes.Structure):
        """OVERLAPPED."""

        _fields_ = (("status", c_size_t), ("count", c_size_t), ("at", ctypes.c_uint64), ("event", c_void_p))

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.ReOpenFile.argtypes = (c_void_p, c_ulong, c_ulong, c_ulong)
    _kernel.ReOpenFile.restype = ctypes.c_ssize_t
    _kernel.CreateEventW.restype = c_void_p
    _kernel.ReadFile.argtypes = (c_void_p, c_void_p, c_ulong, c_void_p, c_void_p)
    _kernel.GetOverlappedResult.argtypes = (c_void_p, c_void_p, c_void_p, ctypes.c_int)
    _kernel.CloseHandle.argtypes = (c_void_p,)

    def reopen(descriptor: int, direct: bool) -> int:
        """An overlapped handle, since Windows serves the reads of an ordinary one strictly in turn."""
        flags = _OVERLAPPED | (_NO_BUFFERING if direct else 0)
        handle: int = _kernel.ReOpenFile(msvcrt.get_osfhandle(descriptor), _GENERIC_READ, _SHARE_ALL, flags)
        if handle == -1:
            raise ctypes.WinError(ctypes.get_last_error())
        return handle

    def close(handle: int) -> None:
        _kernel.CloseHandle(handle)

    def read(handle: int, target: int, position: int, size: int) -> int:
        event, count = _kernel.CreateEventW(None, True, False, None), c_ulong()
        if not event:
            raise ctypes.WinError(ctypes.get_last_error())
        request = ctypes.byref(_Request(at=position, event=event))
        try:
            begun = (
                _kernel.ReadFile(handle, target, size, None, request) or ctypes.get_last_error() == _PENDING
            )
            if begun and _kernel.GetOverlappedResult(handle, request, ctypes.byref(count), True):
                return count.value
            if ctypes.get_last_error() == _END_OF_FILE:
                return 0
            raise ctypes.WinError(ctypes.get_last_error())
        finally:
            close(event)

else:

    def reopen(descriptor: int, direct: bool) -> int:
        """By its descriptor, since another file may have taken the name."""
        if not direct:
            return os.dup(descriptor)
        if sys.platform == "linux":
            return os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)
        raise OSError("this system has no direct reads")

    close = os.close

    def read(handle: int, target: int, position: int, size: int) -> int:
        return os.preadv(handle, [(ctypes.c_char * size).from_address(target)], position)


if sys.platform == "linux":
    _libc = ctypes.CDLL(None)
    _libc.mincore.argtypes = (c_void_p, c_size_t, c_void_p)

    def shows_cache(descriptor: int) -> bool:
        """To someone who may not write to a file, Linux says that all of it is cached."""
        return os.fstat(descriptor).st_uid == os.geteuid() or os.access(
            f"/proc/self/fd/{descriptor}", os.W_OK
        )

    def cached_bytes(address: int, size: int) -> int:
        """How much of a range of a file's mapping is in the cache, to within a page. It touches none."""
        lead = address % mmap.PAGESIZE
        flags = ctypes.create_string_buffer(-(-(lead + size) // mmap.PAGESIZE))
        _libc.mincore(address - lead, lead + size, flags)  # A failure leaves the flags at 0.
        return max(0, size - flags.raw.count(0) * mmap.PAGESIZE)

    def uncache(descriptor: int, position: int, size: int) -> None:
        os.posix_fadvise(descriptor, position, size, os.POSIX_FADV_DONTNEED)

    def allow_guesses(descriptor: int, allowed: bool) -> None:
        """Whether a read may bring the bytes that follow it into the cache too."""
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_NORMAL if allowed else os.POSIX_FADV_RANDOM)

else:

    def shows_cache(descriptor: int) -> bool:
        return False

    def cached_bytes(address: int, size: int) -> int:
        return 0

    def uncache(descriptor: int, position: int, size: int) -> None:
        """The system offers no way, and drops the oldest of its cache when it needs the room."""

    def allow_guesses(descriptor: int, allowed: bool) -> None:
        """The system decides that when a file is opened."""
