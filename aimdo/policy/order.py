"""The order in which a model uses its blocks, learned from the steps that it has run."""

from __future__ import annotations

from collections.abc import Sequence

from .loops import visits

# A text generator loops over its layers thousands of times in one step; a few rounds predict the rest.
_MAX_ROUNDS = 32
# Only a vocabulary's head is this large. It is seldom called, so the first guess leaves it out.
_OUTSIZED = 512 << 20


def first_guess(sizes: Sequence[int | None]) -> list[int]:
    """The blocks as they were declared, without those that are never streamed, whose size is None."""
    return [block for block, size in enumerate(sizes) if size is not None and size <= _OUTSIZED]


def first_rounds(trace: list[int]) -> list[int]:
    return trace[: _MAX_ROUNDS * len(set(trace))]


def without_repeats(trace: list[int], loops: Sequence[int]) -> list[int]:
    """The uses that need a copy, given the number of each block's loop."""
    return [block for visit in visits(trace, loops) for block in visit] if any(loops) else trace


class ExecutionOrder:
    def __init__(self, guess: Sequence[int]) -> None:
        self.blocks = list(guess)
        self.learned = False
        self._previous: list[int] = []

    def learn(self, trace: list[int]) -> bool:
        """Takes in one step's uses, and says whether the prediction changed."""
        trace = first_rounds(trace)
        repeated, self._previous = trace == self._previous, trace
        if not trace:
            return False
        # Caches that skip blocks alternate long and short steps. The long ones are worth predicting.
        if self.learned and len(trace) < len(self.blocks) and not repeated:
            return False
        changed = trace != self.blocks
        self.blocks, self.learned = trace, True
        return changed


def next_use(order: Sequence[int], block: int, start: int) -> int | None:
    """The first position from `start` on that uses `block`. Positions count on through later steps."""
    here = start % max(len(order), 1)
    try:
        return start - here + order.index(block, here)
    except ValueError:
        return start - here + len(order) + order.index(block) if block in order else None
