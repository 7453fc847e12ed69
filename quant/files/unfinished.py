"""Knows a download that has its full size, but still has zeros where parts of it never arrived.

Models have zeros too: biases, layers that were never trained, pruned heads, padding. Those fill whole
tensors, rows or columns. A download stops wherever it happens to be, so the edges of a run of zeros tell
the two apart.
"""

from __future__ import annotations

import bisect
import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping

import numpy as np
import torch

from ..errors import CheckpointError
from ..packed import MARKER, Shape
from .mapped import DOWNLOAD_AGAIN, MappedFile

# A tensor's start and stop, counted from the end of the header, its type and its shape.
Span = tuple[int, int, torch.dtype, Shape]

# Each probe is a seek on a hard disk, so their number does not grow with the file.
_PROBES = 512
_PAGE = 4096
_LISTED_HOLES = 64
_CHUNK = 1 << 18
# Values have zero bytes of their own, so an edge this close to a boundary counts as lying on it.
_SLACK = 16
# Shorter dimensions, such as a kernel's, are parts of a row.
_SHORTEST_ROW = 128
# A block that starts as zeros has a few kinds of layer so. With all of them so it could never be trained.
_MOST_ZERO_KINDS = 3


def check_finished(file: MappedFile, spans: Mapping[str, Span], data_start: int) -> None:
    """Looks at evenly spread pages, at the end, and wherever the file system has a hole."""
    placed = sorted(
        (data_start + start, data_start + stop, key)
        for key, (start, stop, *_) in spans.items()
        if stop > start
    )
    if not placed or placed[-1][1] - placed[0][0] < _PAGE:
        return
    data, stop = _Data(file, spans, placed), 0
    for probe in sorted({*_spread(data.start, data.stop), *_holes(file, data.start)}):
        if not stop <= probe <= data.stop - _PAGE or data.read(probe, probe + _PAGE).any():
            continue
        start = data.zeros_start(probe)
        # This settles most cases before gigabytes of zeros are read.
        is_lost = data.tears_a_row(start, 1)
        if not is_lost:
            stop = data.zeros_stop(probe)
            is_lost = data.tears_a_row(stop, -1) or data.ignores_tensors(start, stop)
        if is_lost:
            problem = f"from byte {start:,} of {file.size:,} on, there are zeros where weights should be"
            fix = f"The download did not finish, though the file has its full size. {DOWNLOAD_AGAIN}"
            raise CheckpointError(file.path, problem, fix, data.layer_at(start))


def _spread(start: int, stop: int) -> list[int]:
    stride = math.ceil((stop - start) / _PROBES / _PAGE) * _PAGE
    return [*range(start + -start % _PAGE, stop, stride), stop - _PAGE]


def _holes(file: MappedFile, start: int) -> Iterator[int]:
    """Only a place to look: a copy or a compressing file system makes holes of a model's own zeros too."""
    if hasattr(os, "SEEK_HOLE"):  # Windows has none.
        with contextlib.suppress(OSError):  # The search for data fails after the last of it.
            for _ in range(_LISTED_HOLES):
                start = os.lseek(file.fileno(), start, os.SEEK_HOLE)
                yield start
                start = os.lseek(file.fileno(), start, os.SEEK_DATA)


class _Data:
    """The bytes of a file's tensors. Offsets count from the start of the file."""

    def __init__(
        self, file: MappedFile, spans: Mapping[str, Span], placed: list[tuple[int, int, str]]
    ) -> None:
        self._file, self._spans, self._placed = file, spans, placed
        self.start, self.stop = placed[0][0], placed[-1][1]

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(self._file.read_bytes(start, stop), np.uint8)

    def zeros_start(self, offset: int) -> int:
        for stop in range(offset, self.start, -_CHUNK):
            chunk = self.read(max(stop - _CHUNK, self.start), stop)
            if chunk.any():
                return stop - int((chunk != 0)[::-1].argmax())
        return self.start

    def zeros_stop(self, offset: int) -> int:
        for start in range(offset, self.stop, _CHUNK):
            chunk = self.read(start, min(start + _CHUNK, self.stop))
            if chunk.any():
                return start + int((chunk != 0).argmax())
        return self.stop

    def layer_at(self, offset: int) -> str:
        key = self._tensor_at(offset)[2]
        return key.rpartition(".")[0] or key

    def tears_a_row(self, edge: int, direction: int) -> bool:
        """Whether more than a row of zeros begins amid a row of values. `direction` leads into the zeros."""
        start, stop, key = self._tensor_at(edge)
        if not self._is_matrix(key):
            return False
        _, _, dtype, shape = self._spans[key]
        sizes = (math.prod(shape[dim:]) * dtype.itemsize for dim in reversed(range(len(shape))))
        row = next((size for size in sizes if size >= _SHORTEST_ROW), stop - start)
        column = (edge - start) % row
        kept = column if direction > 0 else row - column
        if min(kept, row - kept) < _SLACK:
            return False

        def ahead(near: int, far: int) -> np.ndarray:
            low, high = sorted((edge + direction * near, edge + direction * far))
            return self.read(low, min(high, self.stop))

        if not start <= edge - direction * row <= stop or edge + direction * row < self.start:
            return False
        # Columns that were added as zeros are so in the neighbouring row too.
        neighbour, beside_the_edge = ahead(-row, -kept), ahead(-min(kept, _SHORTEST_ROW), 0)
        return _is_dense(neighbour) and _is_dense(beside_the_edge) and not ahead(0, row).any()

    def ignores_tensors(self, start: int, stop: int) -> bool:
        """Whether a run that tears no row still takes in more than a model's own zeros would."""
        covered = [key for first, last, key in self._placed if start <= first and last <= stop]
        matrices = [key for key in covered if self._is_matrix(key)]
        reaches_the_end = stop == self.stop
        if reaches_the_end and len({re.sub(r"\d+", "", key) for key in matrices}) > _MOST_ZERO_KINDS:
            return True
        takes_a_layer = bool(matrices) or any(key.endswith((MARKER, "weight_scale")) for key in covered)
        # Some good files have markers of zeros, so a run that begins among the markers shows nothing.
        begins_inside = self._is_inside(start) and not self._tensor_at(start)[2].endswith(MARKER)
        return takes_a_layer and begins_inside and (reaches_the_end or self._is_inside(stop))

    def _tensor_at(self, offset: int) -> tuple[int, int, str]:
        return self._placed[bisect.bisect_right(self._placed, offset, key=lambda place: place[0]) - 1]

    def _is_inside(self, offset: int) -> bool:
        start, stop, _ = self._tensor_at(offset)
        return start + _SLACK <= offset <= stop - _SLACK

    def _is_matrix(self, key: str) -> bool:
        """Block scales are left out, since they lie in tiles and not in rows."""
        return key.endswith("weight") and len(self._spans[key][-1]) > 1


def _is_dense(data: np.ndarray) -> bool:
    """Half of the bytes are zero in f32 values that were widened from 16 bits."""
    return bool(3 * np.count_nonzero(data) > len(data))
