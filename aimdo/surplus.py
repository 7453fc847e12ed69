"""What the system still caches of the extents that were left to the disk."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable

from .sources import Extent

#: The method of an extent's locker that takes it out of the cache.
Drop = Callable[[Extent], None]


class Surplus:
    """Each extent stays until another is read into its RAM.

    A turn may end long before the next model has been read ahead. Whatever had been dropped to make room
    for the rest of that model would then have to be read again, for nothing.

    Any thread may call. There is no lock, because its holder might collect a pager, and so wait for a thread
    that needs it. A race only miscounts the cache by one extent.
    """

    def __init__(self) -> None:
        # These are weak, because an extent keeps its file open.
        self._leavers: deque[tuple[weakref.ref[Extent], weakref.WeakMethod[Drop]]] = deque()
        self._newcomers: weakref.WeakSet[Extent] = weakref.WeakSet()
        self._spare = 0

    def plan(self, leavers: Iterable[tuple[Extent, Drop]], newcomers: Iterable[Extent], spare: int) -> None:
        """`spare` is the RAM that is free before any leaves or comes. It may be negative."""
        queue = deque((weakref.ref(extent), weakref.WeakMethod(drop)) for extent, drop in leavers)
        self._spare, self._leavers, self._newcomers = spare, queue, weakref.WeakSet(newcomers)

    def expect(self, extent: Extent) -> None:
        """The extent is about to be read."""
        if extent in self._newcomers:
            self._newcomers.discard(extent)
            self._spare -= extent.size

    def drop_one(self) -> bool:
        """False if none has to go, or none is left."""
        if self._spare >= 0:
            return False
        try:
            weak_extent, weak_drop = self._leavers.popleft()
        except IndexError:
            return False
        if (extent := weak_extent()) and (drop := weak_drop()):
            drop(extent)
            self._spare += extent.size - extent.cached_bytes()
        return True
