"""The policy is integers alone, so every small case is tried."""

import itertools
import random

import pytest

from paged_quant.aimdo.policy import placement
from paged_quant.aimdo.policy.order import ExecutionOrder, next_use
from paged_quant.aimdo.policy.pages import PageTable, choose_victims

MIB = 1 << 20


def table(flags, page_size=4, floor=0):
    made = PageTable(len(flags), page_size)
    made.floor = floor
    for page, flag in enumerate(flags):
        if flag:
            made.note_mapped(page)
        made.pins[page] = flag >> 1
    return made


def test_a_span_is_exactly_the_pages_that_its_bytes_touch():
    for offset, size in itertools.product(range(13), repeat=2):
        assert list(table([]).span(offset, size)) == sorted(
            {byte // 4 for byte in range(offset, offset + size)}
        )


def test_victims_are_the_fewest_of_the_lowest_rank_and_never_pinned_or_protected():
    states = list(itertools.product((0, 1, 3), repeat=3))
    for low_flags, high_flags, floor, lowest in itertools.product(states, states, range(4), range(3)):
        low, high = table(low_flags, 4, floor), table(high_flags, 8)
        line = [(low, page) for page in (2, 1, 0) if low_flags[page] == 1 and page >= floor]
        line += [(high, page) for page in (2, 1, 0) if high_flags[page] == 1 and page >= lowest]
        for size in (-1, 0, 1, 4, 5, 13, 21, 99):
            victims = choose_victims([(low, 0), (high, lowest)], size)
            chosen = [(owner, page) for owner, pages in victims.items() for page in pages]
            freed = [owner.page_size for owner, _ in chosen]
            assert chosen == line[: len(chosen)]
            assert sum(freed) >= size or chosen == line
            assert not chosen or sum(freed[:-1]) < size


@pytest.mark.parametrize(
    ("field", "value", "problem"),
    [("resident_pages", 1, "count"), ("pins", [0, 1, 1], "absent"), ("watermark", 0, "above")],
)
def test_the_audit_notices_each_kind_of_damage(field, value, problem):
    books = table([1, 3, 0])
    assert books.flags() == [1, 3, 0] and books.imbalance() is None
    setattr(books, field, value)
    assert problem in books.imbalance()


def test_next_use_counts_on_through_later_steps():
    for length in range(5):
        for blocks in itertools.product(range(3), repeat=length):
            for block, start in itertools.product(range(3), range(9)):
                later = (at for at in range(start, start + length) if blocks[at % length] == block)
                assert next_use(blocks, block, start) == next(later, None)


def test_a_short_step_is_learned_only_when_it_repeats():
    order = ExecutionOrder([0, 1, 2, 3])
    steps = [[3, 2, 1], [3], [], [3, 2, 1], [3], [3], [0, 1] * 5000]
    assert [order.learn(step) for step in steps] == [True, False, False, False, False, True, True]
    assert order.blocks[:4] == [0, 1, 0, 1] and len(order.blocks) < 100


def test_placement_packs_every_block_and_puts_unused_ones_on_top():
    for sizes in itertools.product((0, 512, 3 * MIB), repeat=3):
        for order in (order for length in range(5) for order in itertools.product(range(3), repeat=length)):
            offsets = placement.place(sizes, order, sizes)
            spans = sorted((offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))
            assert [start for start, _ in spans] + [sum(sizes)] == [0] + [end for _, end in spans]
            assert all(offsets[used] <= offsets[idle] for used in order for idle in {0, 1, 2} - set(order))


def test_streamed_bytes_are_spread_over_the_step_wherever_the_watermark_falls():
    chance = random.Random(0)
    sizes = [chance.choice([9, 27, 36, 54]) * MIB for _ in range(300)]
    order, in_file_order = range(300), [0, *itertools.accumulate(sizes)]
    offsets = placement.place(sizes, order, sizes)
    for tenths in range(2, 9):
        kept = sum(sizes) * tenths // 10
        spread, plain = (
            placement.traffic(sizes, order, sizes, at, kept).burstiness for at in (offsets, in_file_order)
        )
        assert spread < plain / 3


def test_every_use_fits_the_ring():
    for length in range(6):
        for sizes in itertools.product((0, 512, 1536, 4096), repeat=length):
            capacity = placement.ring_size(sizes)
            assert capacity >= 2 * max(sizes, default=0)
            for offset, size in zip(placement.ring_offsets(sizes, capacity), sizes, strict=True):
                assert offset % 512 == 0 and offset + size <= capacity
