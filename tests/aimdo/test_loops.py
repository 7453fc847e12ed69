"""Blocks that a step goes through again and again are copied once, and still hold their own bytes."""

import random

import pytest

from paged_quant.aimdo.policy.loops import find_loops, number_loops, visits
from paged_quant.tests.aimdo.support import small_page
from paged_quant.tests.aimdo.test_pager import PLENTY, Model


@pytest.mark.parametrize(
    ("trace", "expected"),
    [
        ([0, 1, 2, 3], []),
        ([0, 1, 1, 2], [{1}]),
        ([0, 1, 2, 1, 2, 3, 4, 5, 3, 4, 5], [{1, 2}, {3, 4, 5}]),
        ([0, 1, 2, 3, 0], [{0, 1, 2, 3}]),
        ([0, 1, 2, 3, 4] * 3, []),
    ],
)
def test_short_cycles_are_loops(trace, expected):
    assert find_loops(trace) == expected


def test_loops_are_joined_while_they_fit():
    loops = [frozenset(loop) for loop in ({1, 2}, {2, 3}, {4, 5})]
    assert number_loops(loops, [1, 1, 1, 1, 2, 2], 4) == [0, 2, 2, 2, 5, 5]
    assert number_loops(loops, [1, 1, 1, 1, 2, 2], 2) == [0, 2, 2, 0, 0, 0]
    assert visits([0, 0, 1, 2, 1, 3, 1], [0, 2, 2, 0]) == [[0], [0], [1, 2], [3], [1]]


def chunked(chunks):
    """Six transformer blocks: two layers of attention, then a feed-forward of three in pieces."""
    return [first + layer for first in range(0, 30, 5) for layer in [0, 1, *[2, 3, 4] * chunks]]


def uneven(backend):
    return [[small_page(backend) * (3 + index * 7 % 5) // 4] for index in range(30)]


def streamed_by(model, *step):
    before = model.pager.meter.bytes_streamed
    model.step(*step)
    return model.pager.meter.bytes_streamed - before


@pytest.mark.parametrize("lock_limit", [0, PLENTY])
@pytest.mark.parametrize("resident_pages", [0, 14])
def test_a_loop_is_streamed_once(backend, tmp_path, resident_pages, lock_limit):
    sizes = uneven(backend)
    with Model(backend, tmp_path, sizes, lock_limit) as model:
        resident, pager = resident_pages * model.page, model.pager
        for chunks in (4, 2, 1):
            for _ in range(4):
                streamed = streamed_by(model, resident, chunked(chunks), backend.current_stream())
            places = zip(sizes, pager.offsets, pager.blocks, strict=True)
            assert streamed == sum(
                size for (size,), offset, block in places if offset + block.size > resident
            )
            assert pager.in_loop(2) == (chunks > 1)


def test_an_expected_loop_is_streamed_once_in_the_first_step(backend, tmp_path):
    with Model(backend, tmp_path, uneven(backend), PLENTY) as model:
        model.pager.expect_loops([frozenset(range(first + 2, first + 5)) for first in range(0, 30, 5)])
        # The step also copies ahead for the next.
        assert streamed_by(model, 0, chunked(4)) <= model.pager.total_bytes + model.pager.ring_bytes


@pytest.mark.parametrize("seed", range(3))
def test_wrong_expectations_cost_copies_and_nothing_else(backend, tmp_path, seed):
    chance = random.Random(seed)
    with Model(backend, tmp_path, uneven(backend), PLENTY) as model:
        for _ in range(8):
            model.pager.expect_loops(
                [frozenset(chance.sample(range(8), 3)) for _ in range(chance.randrange(3))]
            )
            order = chunked(chance.randint(1, 3))
            for _ in range(6):
                order.insert(chance.randrange(len(order)), chance.randrange(8))
            slow = chance.choice([backend.current_stream(), backend.copy_stream])
            model.step(chance.choice([0, 9]) * model.page, order, slow)
