"""What a pager has learned from its steps: which blocks they use, in what order, and in which loops."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from . import placement
from .loops import Loop, find_loops, number_loops
from .order import ExecutionOrder, first_guess, first_rounds, without_repeats


class Route(NamedTuple):
    """The blocks that are to be copied ahead, in this order."""

    blocks: Sequence[int]
    #: For each block of the model, the number of its loop, or 0.
    loops: Sequence[int]
    #: Whether the first block follows the last.
    goes_round: bool


class Schedule:
    def __init__(self, sizes: Sequence[int | None]) -> None:
        """The size of a block that is never streamed is None."""
        self._sizes = list(sizes)
        self.order = ExecutionOrder(first_guess(sizes))
        self.prelude = ExecutionOrder(self.order.blocks)
        #: For each block, the number of its loop, or 0.
        self.loops = [0] * len(sizes)
        #: The streamable blocks that steps or preludes have used, or until the first step, are guessed to.
        self.called: frozenset[int] = frozenset()
        #: The ring that those need.
        self.ring_bytes = 0
        #: Counts the changes in how often blocks are expected to be copied.
        self.version = 0
        self._of_preludes: set[int] = set()
        self._seen_loops: list[Loop] = []
        self._expected_loops: list[Loop] = []
        self._set_called(self.order.blocks)

    @property
    def route(self) -> Route:
        return Route(self.order.blocks, self.loops, goes_round=True)

    def inherit(self, former: Schedule) -> None:
        """Takes over what was learned of the same blocks at other sizes."""
        self.order, self.prelude = former.order, former.prelude
        self._of_preludes, self._seen_loops = former._of_preludes, former._seen_loops
        self._set_called(former.called)
        self._number_loops()

    def detour(self, blocks: Iterable[int], goes_round: bool) -> Route:
        """A block that is not called may not fit in the ring, so it is left out."""
        return Route([block for block in blocks if block in self.called], [0] * len(self.loops), goes_round)

    def of_preludes_alone(self) -> set[int]:
        """They are copied once for many steps, so they must not take RAM from those that each step copies."""
        return self._of_preludes.difference(self.order.blocks)

    def note_called(self, block: int) -> None:
        self._set_called({*self.called, block})

    def expect_loops(self, loops: Sequence[Loop]) -> bool:
        """Says whether the route has changed."""
        if loops == self._expected_loops:
            return False
        self._expected_loops = list(loops)
        return bool(loops) and self._number_loops()

    def learn_prelude(self, trace: list[int]) -> None:
        self.prelude.learn(trace)
        self._of_preludes.update(trace)

    def learn(self, trace: list[int]) -> bool:
        """Takes in a step's uses, and says whether the route has changed."""
        used = set(trace)
        if trace and not self.order.learned:
            self._set_called(used | self._of_preludes)
            self.version += bool(self._of_preludes)
        elif not used <= self.called:
            self._set_called(used | self.called)
        if len(used) < len(trace) or self._seen_loops:
            # A step that a cache cut short says nothing about the blocks that it skipped.
            skipped = [loop for loop in self._seen_loops if loop.isdisjoint(used)]
            self._seen_loops = find_loops(first_rounds(trace)) + skipped
        renumbered = self._number_loops()
        return self.order.learn(without_repeats(trace, self.loops)) or renumbered

    def _set_called(self, blocks: Iterable[int]) -> None:
        sizes = {block: size for block in blocks if (size := self._sizes[block]) is not None}
        if sizes.keys() != self.called:
            self.called, self.ring_bytes = frozenset(sizes), placement.ring_size(sizes.values())
            self.version += 1

    def _number_loops(self) -> bool:
        """Says whether they changed."""
        loops = self._seen_loops + self._expected_loops
        if not loops and not any(self.loops):
            return False
        numbers = number_loops(loops, [size or 0 for size in self._sizes], self.ring_bytes)
        if numbers == self.loops:
            return False
        self.loops, self.order.blocks = numbers, without_repeats(self.order.blocks, numbers)
        return True
