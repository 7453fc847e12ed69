"""The books of one address range, and the choice of victims among several."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TypeVar

RESIDENT = 1
PINNED = 2


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class PageTable:
    """A page at or above the watermark is resident only for as long as it is pinned."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        #: 0 for an absent page; otherwise a number that no earlier mapping of it had.
        self.generations = [0] * pages
        self.pins = [0] * pages
        self.resident_pages = 0
        self.watermark = pages
        self.floor = 0
        self._mappings = 0

    def span(self, offset: int, size: int) -> range:
        first = offset // self.page_size
        return range(first, round_up(offset + size, self.page_size) // self.page_size if size else first)

    def note_mapped(self, page: int) -> None:
        self._mappings += 1
        self.generations[page] = self._mappings
        self.resident_pages += 1

    def note_unmapped(self, page: int) -> None:
        self.generations[page] = 0
        self.resident_pages -= 1

    def unpinned_from(self, lowest: int) -> Iterator[int]:
        """Resident, unpinned pages from the top down to `lowest`."""
        for page in range(len(self.pins) - 1, lowest - 1, -1):
            if self.generations[page] and not self.pins[page]:
                yield page

    def flags(self) -> list[int]:
        return [
            (RESIDENT if generation else 0) | (PINNED if pins else 0)
            for generation, pins in zip(self.generations, self.pins, strict=True)
        ]

    def imbalance(self) -> str | None:
        """What is wrong with the books, if anything."""
        if self.resident_pages != sum(map(bool, self.generations)):
            return "the count of resident pages is off"
        if any(pins and not generation for generation, pins in zip(self.generations, self.pins, strict=True)):
            return "an absent page is pinned"
        if next(self.unpinned_from(self.watermark), None) is not None:
            return "an unpinned page lies above the watermark"
        return None


Table = TypeVar("Table", bound=PageTable)


def choose_victims(candidates: Iterable[tuple[Table, int]], size: int) -> dict[Table, list[int]]:
    """The fewest pages that free `size` bytes, or all there are.

    `candidates` lists tables from the lowest rank up, each with the lowest page that it may lose.
    """
    victims: dict[Table, list[int]] = {}
    for table, lowest in candidates:
        for page in table.unpinned_from(max(lowest, table.floor)):
            if size <= 0:
                return victims
            victims.setdefault(table, []).append(page)
            size -= table.page_size
    return victims
