"""Tells whether the bytes of a resident block are still the ones that belong there."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from .backends import Backend
from .sources import Block, Extent


class Verifier:
    def __init__(self, backend: Backend, blocks: Sequence[Block]) -> None:
        self._backend, self._blocks = backend, blocks
        # No source holds an edited block's bytes, so it is compared with what it held at its first check.
        self._edited: dict[int, list[int]] = {}

    def forget(self, block: int) -> None:
        """Before the block is edited anew."""
        self._edited.pop(block, None)

    def differs(self, block: int, address: int, is_edited: bool) -> bool:
        parts = self._blocks[block].parts
        resident = [self._resident_checksum(address + offset, extent.size) for offset, extent in parts]
        if is_edited:
            return resident != self._edited.setdefault(block, resident)
        return resident != [_source_checksum(extent) for _, extent in parts]

    def _resident_checksum(self, address: int, size: int) -> int:
        scratch, stream = np.empty(size, dtype=np.uint8), self._backend.current_stream()
        self._backend.copy_to_host(scratch.ctypes.data, address, size, stream)
        self._backend.fence([stream])
        return zlib.crc32(scratch.data)


def _source_checksum(extent: Extent) -> int:
    scratch = np.empty(extent.size, dtype=np.uint8)
    extent.read(scratch.ctypes.data, 0, extent.size)
    return zlib.crc32(scratch.data)
