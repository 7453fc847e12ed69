"""Properties of the functions that share out RAM, over seeded random cases."""

import itertools
import random

import pytest

from paged_quant.aimdo.policy import placement
from paged_quant.aimdo.policy.tiers import (
    Need,
    Room,
    Standing,
    Tier,
    Visit,
    Wish,
    assign,
    expected,
    urgency,
    urgency_in_shortage,
)

MIB = 1 << 20
WORKING, NEXT, LATER, STALE = (Standing(place, is_due=place < 3) for place in range(4))
ABSENT, PRESENT = True, False


def cases(count=2000):
    chance = random.Random(0)
    for _ in range(count):
        wishes = [
            Wish(chance.randint(1, 9), chance.random() < 0.8, chance.random() < 0.7)
            for _ in range(chance.randrange(12))
        ]
        yield wishes, Room(*(chance.randrange(50) for _ in range(3)))


def left_of(room, wishes, tiers):
    pairs = list(zip(wishes, tiers, strict=True))
    return Room(
        room.ram - sum(wish.size for wish, tier in pairs if wish.in_file and tier > Tier.DISK),
        room.lockable - sum(wish.size for wish, tier in pairs if wish.in_file and tier is Tier.LOCKED),
        room.pins - sum(wish.size for wish, tier in pairs if tier is Tier.LOCKED),
    )


def test_no_limit_is_passed_and_no_room_is_wasted():
    for wishes, room in cases():
        tiers = assign(wishes, room)
        left = left_of(room, wishes, tiers)
        assert min(left) >= 0
        for wish, tier in zip(wishes, tiers, strict=True):
            if tier is Tier.DISK:
                assert wish.in_file and wish.size > left.ram
            elif tier is Tier.CACHED and wish.worth_locking:
                assert wish.size > (min(left.pins, left.lockable) if wish.in_file else left.pins)
            else:
                assert (tier is Tier.LOCKED) == wish.worth_locking


def test_later_wishes_take_nothing_from_earlier_ones():
    for wishes, room in cases():
        half = len(wishes) // 2
        assert assign(wishes, room)[:half] == assign(wishes[:half], room)


@pytest.mark.parametrize("seed", range(5))
def test_what_is_left_for_the_disk_is_spread_over_the_step(seed):
    chance = random.Random(seed)
    sizes = [chance.randint(10, 120) * MIB for _ in range(5)] * 64
    order, total = range(len(sizes)), sum(sizes)
    offsets = placement.place(sizes, order, sizes)
    by_address = sorted(order, key=offsets.__getitem__)
    for resident, ram in itertools.product((0, total // 4), (total // 8, total // 2)):
        streamed = [block for block in by_address if offsets[block] + sizes[block] > resident]
        tiers = assign([Wish(sizes[block], True, True) for block in streamed], Room(ram, ram, ram // 2))
        eighths = [0] * 8
        for block, tier in zip(streamed, tiers, strict=True):
            eighths[block * 8 // len(sizes)] += sizes[block] * (tier is Tier.DISK)
        assert max(eighths) < 1.3 * min(eighths)


def test_the_next_model_comes_after_what_is_streamed_and_before_what_is_resident():
    queue = sorted(itertools.product(Need, (0, 1)), key=lambda pair: urgency(*pair))
    assert queue[:5] == [
        (Need.STREAMED, 0),
        (Need.TO_FILL, 0),
        (Need.STREAMED, 1),
        (Need.TO_FILL, 1),
        (Need.RESIDENT, 0),
    ]


@pytest.mark.parametrize("filling", [False, True])
def test_in_a_shortage_bytes_that_fill_a_page_push_out_only_what_no_model_is_expected_to_need(filling):
    read_once = Need.TO_FILL, WORKING, ABSENT
    queue = [
        (Need.STREAMED, WORKING, ABSENT),
        (Need.TO_FILL, WORKING, PRESENT),
        (Need.TO_FILL, NEXT, PRESENT),
        (Need.STREAMED, LATER, PRESENT),
        (Need.RESIDENT, NEXT, PRESENT),
        (Need.STREAMED, STALE, PRESENT),
        (Need.RESIDENT, WORKING, PRESENT),
        (Need.RESIDENT, WORKING, ABSENT),
        (Need.RESIDENT, NEXT, ABSENT),
    ]
    queue.insert(5 if filling else 2, read_once)
    keys = [urgency_in_shortage(*each, filling) for each in queue]
    assert keys == sorted(set(keys))


def test_what_is_streamed_gets_its_ram_wherever_it_is_now():
    assert len({urgency_in_shortage(Need.STREAMED, WORKING, where, True) for where in (ABSENT, PRESENT)}) == 1


@pytest.mark.parametrize(
    ("visits", "since", "order"),
    [
        ([Visit(2, 0), Visit(1, 0)], 0, [1, 0]),  # a first prompt: as they were loaded
        ([Visit(1, 4), Visit(3, 0)], 0, [1]),  # its encoder is done
        ([Visit(1, 7), Visit(2, 6)], 5, [1, 0]),  # a later prompt: the second expert, then the encoder
        ([Visit(1, 3), Visit(2, 0)], 5, []),  # left from an earlier workflow, and never used
        ([Visit(1, 6), Visit(7, 0)], 5, [1, 0]),  # another model has been chosen
    ],
)
def test_the_models_that_are_expected_next(visits, since, order):
    assert expected(visits, since) == order


def test_a_first_turn_expects_the_next_loaders_model_and_then_those_of_its_prompt():
    left_over, encoder, first_expert, to_come = Visit(1, 2), Visit(3, 5), Visit(6, 7), Visit(8, 0)
    assert expected([left_over, first_expert, encoder, to_come], 0, prompt_began=4) == [3, 2, 1]
