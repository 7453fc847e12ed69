"""Blocks that a step goes through several times in a row, as a feed-forward does that works in pieces.

Such a loop stays in the ring until the step leaves it, so each of its blocks is copied once.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

Loop = frozenset[int]

# A gated feed-forward has three layers, and q, k, v and a gate are four. Longer cycles are whole networks.
_MOST_BLOCKS = 4


def find_loops(trace: Sequence[int]) -> list[Loop]:
    """The blocks between each use and the same block's next, where those are few. They may overlap."""
    loops: set[Loop] = set()
    recent: list[int] = []  # distinct, with the latest last
    for block in trace:
        if block in recent:
            loops.add(frozenset(recent[recent.index(block) :]))
            recent.remove(block)
        recent = [*recent[1 - _MOST_BLOCKS :], block]
    return sorted(loops, key=sorted)


def number_loops(loops: Iterable[Loop], sizes: Sequence[int], capacity: int) -> list[int]:
    """For each block, a number that it shares with the rest of its loop, or 0.

    Loops that overlap become one, unless that one would not fit in a ring of `capacity`.
    """
    joined: dict[int, Loop] = {}
    for loop in loops:
        whole = loop.union(*(joined.get(block, ()) for block in loop))
        if len(whole) <= _MOST_BLOCKS and sum(sizes[block] for block in whole) <= capacity:
            joined.update(dict.fromkeys(whole, whole))
    return [min(joined[block]) + 1 if block in joined else 0 for block in range(len(sizes))]


def visits(order: Iterable[int], numbers: Sequence[int]) -> list[list[int]]:
    """Each stay in a loop as its distinct blocks, and each other use as a list of one."""
    found: list[list[int]] = []
    for number, uses in itertools.groupby(order, numbers.__getitem__):
        blocks = list(uses)
        found += [list(dict.fromkeys(blocks))] if number else [[block] for block in blocks]
    return found
