"""The operating system's calls on address ranges, which Python's `mmap` lacks or makes under the GIL."""

from __future__ import annotations

import ctypes
import errno
import mmap
import sys
from ctypes import c_int, c_size_t, c_void_p

from ..errors import DriverError, OutOfDeviceMemory

if sys.platform == "win32":
    _COMMIT, _RESERVE, _DECOMMIT, _RELEASE = 0x1000, 0x2000, 0x4000, 0x8000
    _NO_ACCESS, _READ_WRITE = 0x01, 0x04
    # No memory, out of memory, a size beyond the address space, and a paging file that is too small.
    _SHORT_OF_MEMORY = (8, 14, 87, 1455)

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.VirtualAlloc.argtypes = (c_void_p, c_size_t, ctypes.c_ulong, ctypes.c_ulong)
    _kernel.VirtualAlloc.restype = c_void_p
    _kernel.VirtualFree.argtypes = (c_void_p, c_size_t, ctypes.c_ulong)

    def _checked(call: str, result: int | None) -> int:
        if not result:
            code = ctypes.get_last_error()
            kind = OutOfDeviceMemory if code in _SHORT_OF_MEMORY else DriverError
            raise kind(call, code, ctypes.FormatError(code))
        return result

    def reserve(size: int) -> int:
        return _checked("VirtualAlloc", _kernel.VirtualAlloc(None, size, _RESERVE, _NO_ACCESS))

    def commit(address: int, size: int) -> None:
        _checked("VirtualAlloc", _kernel.VirtualAlloc(address, size, _COMMIT, _READ_WRITE))

    def decommit(address: int, size: int) -> None:
        _checked("VirtualFree", _kernel.VirtualFree(address, size, _DECOMMIT))

    def release(address: int, size: int) -> None:
        _checked("VirtualFree", _kernel.VirtualFree(address, 0, _RELEASE))

    def populate(address: int, size: int) -> bool:
        return False

    def allocate(size: int) -> int:
        return _checked("VirtualAlloc", _kernel.VirtualAlloc(None, size, _RESERVE | _COMMIT, _READ_WRITE))

    def let_go(address: int, size: int) -> None:
        """Windows trims a process's mapped pages by itself."""

else:
    _PROT_NONE, _MAP_FIXED, _MADV_HUGEPAGE, _MADV_POPULATE_READ = 0, 0x10, 14, 22
    _ANONYMOUS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS

    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.argtypes = (c_void_p, c_size_t, c_int, c_int, c_int, ctypes.c_int64)
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mprotect.argtypes = (c_void_p, c_size_t, c_int)
    _libc.madvise.argtypes = (c_void_p, c_size_t, c_int)
    _libc.munmap.argtypes = (c_void_p, c_size_t)

    def _checked(call: str, result: int) -> int:
        if result == -1:
            code = ctypes.get_errno()
            kind = OutOfDeviceMemory if code == errno.ENOMEM else DriverError
            raise kind(call, code, errno.errorcode.get(code, "unknown"))
        return result

    def reserve(size: int) -> int:
        return _checked("mmap", _libc.mmap(None, size, _PROT_NONE, _ANONYMOUS, -1, 0))

    def commit(address: int, size: int) -> None:
        _checked("mprotect", _libc.mprotect(address, size, mmap.PROT_READ | mmap.PROT_WRITE))

    def decommit(address: int, size: int) -> None:
        # Mapping over the range frees it at once everywhere; madvise is only a hint on macOS.
        _checked("mmap", _libc.mmap(address, size, _PROT_NONE, _ANONYMOUS | _MAP_FIXED, -1, 0))

    def release(address: int, size: int) -> None:
        _checked("munmap", _libc.munmap(address, size))

    def populate(address: int, size: int) -> bool:
        """Brings a mapped file's pages into RAM. False if that failed, as it does before Linux 5.14."""
        return sys.platform == "linux" and _libc.madvise(address, size, _MADV_POPULATE_READ) == 0

    def allocate(size: int) -> int:
        """Ordinary RAM, which `release` frees. Huge pages are quicker both to fill and to lock."""
        address = _checked(
            "mmap", _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, _ANONYMOUS, -1, 0)
        )
        if sys.platform == "linux":
            _libc.madvise(address, size, _MADV_HUGEPAGE)
        return address

    def let_go(address: int, size: int) -> None:
        """Takes the whole pages in a range of a mapped file out of this process. They stay in the cache."""
        lead = -address % mmap.PAGESIZE
        _libc.madvise(
            address + lead, max(0, size - lead) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_DONTNEED
        )
