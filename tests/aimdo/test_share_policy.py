"""Properties of the functions that share out a device, over seeded random cases."""

import random

from paged_quant.aimdo.policy.share import Appetite, pages_after_giving, pages_to_keep, to_take

MIB = 1 << 20


def holding(appetite, resident):
    streams = appetite.streams_at_cap or resident < appetite.cap
    return appetite._replace(resident=resident, held=resident + streams * appetite.ring)


def cases(count=5000):
    """A model, its room, and the room that has lasted."""
    chance = random.Random(0)
    for _ in range(count):
        cap, ring, room = (chance.randrange(*span) * MIB for span in ((0, 3000), (1, 500), (-500, 4500)))
        appetite = Appetite(cap, ring, chance.random() < 0.5, 0, 0)
        resident = chance.choice([0, cap, chance.randint(0, cap)])
        yield holding(appetite, resident), room, room - chance.choice([0, chance.randrange(1000)]) * MIB


def test_pages_and_ring_fit_the_room_and_the_cap():
    for appetite, room, lasting in cases():
        pages = pages_to_keep(appetite, room, lasting)
        assert 0 <= pages <= appetite.cap
        assert not pages or holding(appetite, pages).held <= room


def test_pages_that_fit_stay_and_grow_only_into_room_that_has_lasted():
    for appetite, room, lasting in cases():
        pages = pages_to_keep(appetite, room, lasting)
        assert pages >= appetite.resident or appetite.held > room
        assert pages <= appetite.resident or holding(appetite, pages).held < max(lasting, appetite.held)


def test_the_same_room_again_moves_nothing():
    for appetite, room, _ in cases():
        pages = pages_to_keep(appetite, room, room)
        assert pages_to_keep(holding(appetite, pages), room, room) == pages


def test_more_room_never_gives_fewer_pages():
    for appetite, room, lasting in cases():
        assert pages_to_keep(appetite, room, room) >= pages_to_keep(appetite, lasting, lasting)


def test_what_is_taken_from_others_is_enough_for_the_cap():
    for appetite, room, _ in cases():
        enough = room + to_take(appetite, room, contested=True)
        assert pages_to_keep(appetite, enough, enough) == appetite.cap
        assert enough == max(room, appetite.goal)
        assert bool(to_take(appetite, room, contested=False)) == (room < min(appetite.held, appetite.goal))


def test_giving_frees_the_size_and_the_ring_unless_the_floor_is_in_the_way():
    assert pages_after_giving(resident=96, size=10, ring_to_come=20, floor=33, page=16) == 66
    assert pages_after_giving(resident=96, size=90, ring_to_come=20, floor=33, page=16) == 48
