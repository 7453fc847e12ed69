"""How one pager's extents are locked: where they lie if the driver can, or else as copies."""

from __future__ import annotations

import mmap
from collections.abc import Collection, Container, Iterable
from typing import NamedTuple

import numpy as np

from ..backends import Backend, address_space
from ..files import OpenFile
from ..policy.pages import round_up
from ..sources import Extent
from .budget import LockBudget

# An extent has two neighbours in its file, so one of three views is free of both.
_VIEWS_PER_FILE = 3
#: An extent below this size may share a page with any number of others, so it is copied.
TINY = 2 * mmap.PAGESIZE


class FileView:
    """A mapping of a file that exists to be locked.

    The driver refuses a range that shares a page with a locked one, and a copy that runs across two.
    Neighbouring tensors do share pages, so they are locked in different views of the same page cache.
    """

    def __init__(self, file: OpenFile) -> None:
        self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.address = int(np.frombuffer(self._mapping, dtype=np.uint8).ctypes.data)
        self.edge_pages: set[int] = set()


class Span(NamedTuple):
    """A range that the driver is to lock, and where an extent's bytes lie in it."""

    start: int
    size: int
    address: int
    view: FileView | None = None
    is_copy: bool = False

    @property
    def edge_pages(self) -> set[int]:
        return {self.start, self.start + self.size - mmap.PAGESIZE}


class Locks:
    """Changed by the RAM thread alone. Any thread may read the counts."""

    def __init__(self, backend: Backend, budget: LockBudget) -> None:
        self.backend = backend
        self._budget = budget
        self._views: dict[OpenFile, list[FileView]] = {}
        self._places: dict[Extent, Span] = {}
        self.held: dict[Extent, Span] = {}
        self.locked_bytes = 0
        #: The part of them that is locked where it lies in the system's cache.
        self.bytes_in_files = 0
        #: Counts the times that locked addresses have become invalid.
        self.unlocks = 0

    def place(self, extent: Extent) -> Span | None:
        """Where the extent can be locked without a copy, if anywhere. It keeps that place until `forget`."""
        if extent.size < TINY or extent.is_borrowed:
            return None
        if extent.file is None:
            return Span(extent.address, extent.size, extent.address)
        if extent not in self._places:
            first = extent.file_offset // mmap.PAGESIZE * mmap.PAGESIZE
            size = round_up(extent.file_offset + extent.size, mmap.PAGESIZE) - first
            views = self._views.setdefault(extent.file, [])
            for index in range(_VIEWS_PER_FILE):
                if index == len(views):
                    views.append(FileView(extent.file))
                view = views[index]
                span = Span(view.address + first, size, view.address + extent.file_offset, view)
                if view.edge_pages.isdisjoint(span.edge_pages):
                    view.edge_pages |= span.edge_pages
                    self._places[extent] = span
                    break
        return self._places.get(extent)

    def views_of(self, extent: Extent) -> tuple[FileView, ...]:
        return tuple(self._views.get(extent.file, ())) if extent.file else ()

    def forget(self, kept: Container[Extent]) -> None:
        """Keeps no other extents alive, nor their files, unless they are locked."""
        for extent in [each for each in self._places if each not in kept and each not in self.held]:
            span = self._places.pop(extent)
            assert span.view is not None
            span.view.edge_pages -= span.edge_pages
        files = {extent.file for extent in self._places}
        self._views = {file: views for file, views in self._views.items() if file in files}

    def lock(self, extent: Extent, span: Span) -> None:
        self.backend.lock(span.start, span.size, read_only=span.view is not None)
        self.held[extent] = span
        self._count(extent, span, 1)
        # Nothing reads the file's pages behind a copy, so the system will let them go.
        extent.was_cached = extent.is_locked_in_file = span.view is not None
        extent.locked_address = span.address  # Last, since a step may use it at once.

    def unlock(self, extents: Collection[Extent], streams: Iterable[int]) -> None:
        """If a call fails, the extent stays `held`, but no step copies from it any more."""
        if extents:
            self.unlocks += 1
            self.backend.fence({*streams, self.backend.copy_stream})
        for extent in extents:
            span = self.held[extent]
            extent.locked_address, extent.is_locked_in_file = 0, False
            self.backend.unlock(span.start)
            del self.held[extent]
            self._count(extent, span, -1)
            self.discard(extent, span)

    def discard(self, extent: Extent, span: Span) -> None:
        """For a span that is not locked."""
        if span.is_copy:
            self._budget.copied -= extent.size
            address_space.release(span.start, span.size)

    def _count(self, extent: Extent, span: Span, sign: int) -> None:
        self.locked_bytes += sign * extent.size
        self.bytes_in_files += sign * extent.size * (span.view is not None)
