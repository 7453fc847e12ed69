"""Where blocks lie in a VBAR and in the staging ring.

The watermark keeps the low addresses, so a block's address decides whether it is streamed. The link
keeps up only if streamed bytes are spread evenly over the step's time, wherever the watermark falls.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

MIB = 1 << 20
_SLICES = 32
# Below this, queueing a copy costs more than the copy.
_SMALL_BLOCK = MIB
_RING_TARGET = 384 * MIB
# A move that has to read the disk must make up for it within about one prompt.
_STEPS_TO_PAY_OFF = 8


class Traffic(NamedTuple):
    """What one step asks of the link, in bytes."""

    streamed: int
    #: The buffer that a link of constant rate would need to feed the step without a stall.
    burstiness: int


def _start_times(order: Sequence[int], work: Sequence[int]) -> list[float]:
    """When each use begins, as a fraction of the step."""
    total = sum(work[block] for block in order) or 1
    times, elapsed = [], 0
    for block in order:
        times.append(elapsed / total)
        elapsed += work[block]
    return times


def _spread(index: int) -> int:
    """Bit reversal: ties between slices go to the one farthest from those already served."""
    return int(f"{index:0{_SLICES.bit_length() - 1}b}"[::-1], 2)


def place(sizes: Sequence[int], order: Sequence[int], work: Sequence[int]) -> list[int]:
    """Each block's offset. Blocks that `order` leaves out lie on top, and so are the first to be evicted."""
    times: dict[int, float] = {}
    repeated = set()
    for block, time in zip(order, _start_times(order, work), strict=True):
        if block in times:
            repeated.add(block)
        times.setdefault(block, time)
    # A block that is used several times in a step would be copied as many times.
    precious = {block for block in times if sizes[block] < _SMALL_BLOCK or block in repeated}
    if len(precious) == len(times):
        precious = set()

    slices: list[list[int]] = [[] for _ in range(_SLICES)]
    for block in sorted(times.keys() - precious, key=lambda block: (sizes[block], block)):
        slices[min(int(times[block] * _SLICES), _SLICES - 1)].append(block)

    top_down = [block for block in range(len(sizes)) if block not in times]
    lightest = sorted((0, _spread(index), index) for index in range(_SLICES) if slices[index])
    while lightest:
        streamed, tie, index = heapq.heappop(lightest)
        top_down.append(slices[index].pop())
        if slices[index]:
            heapq.heappush(lightest, (streamed + sizes[top_down[-1]], tie, index))
    top_down += sorted(precious, key=lambda block: (-sizes[block], block))

    offsets, end = [0] * len(sizes), 0
    for block in reversed(top_down):
        offsets[block] = end
        end += sizes[block]
    return offsets


def traffic(
    sizes: Sequence[int], order: Sequence[int], work: Sequence[int], offsets: Sequence[int], kept_bytes: int
) -> Traffic:
    streamed = [sizes[block] if offsets[block] + sizes[block] > kept_bytes else 0 for block in order]
    total, needed, lags = sum(streamed), 0, [0.0]
    for size, time in zip(streamed, _start_times(order, work), strict=True):
        needed += size
        lags.append(needed - total * time)
    return Traffic(total, int(max(lags) - min(lags)))


def is_worth_moving(now: Traffic, then: Traffic, ring_bytes: int, reread_bytes: int) -> bool:
    """`reread_bytes` must come from the disk again after a move. A smoother link does not pay for those."""
    if reread_bytes:
        return (now.streamed - then.streamed) * _STEPS_TO_PAY_OFF > reread_bytes
    return sum(now) - sum(then) > ring_bytes // 4


def ring_size(sizes: Iterable[int]) -> int:
    """Room for the block in use and at least one more. Beyond a few, VRAM is better spent on pages."""
    largest = max(sizes, default=0)
    return max(2 * largest, min(6 * largest, _RING_TARGET))


def ring_offsets(sizes: Sequence[int], capacity: int) -> list[int]:
    """Where each use lies in the ring: the same place in every step, so that its kernels stay bound.

    The next step starts again at 0, and has to wait for whatever the last lap left there. Of several
    lap lengths, this takes the one whose last lap leaves the most room ahead of that restart.
    """
    best: tuple[int, list[int]] = (-1, [])
    for sixteenths in range(16, 11, -1):
        lap = max(capacity * sixteenths // 16, max(sizes, default=0))
        offsets, head = [], 0
        for size in sizes:
            if head + size > lap:
                head = 0
            offsets.append(head)
            head += size
        best = max(best, (head + lap, offsets), key=lambda scored: scored[0])
    return best[1]
