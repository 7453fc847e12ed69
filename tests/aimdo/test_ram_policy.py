"""Properties of the functions that share out RAM, over seeded random cases."""

import dataclasses
import itertools
import random

import pytest

from paged_quant.aimdo.policy import placement
from paged_quant.aimdo.policy.ram import History, Model, Need, Part, Room, Snapshot, Tier, expected, plan

MIB = 1 << 20
# With a turn before at 5, these are expected first, second and not at all.
WORKING, NEXT, LATER, STALE = History(1, 9), History(2, 6), History(3, 7), History(4, 4)
ABSENT, PRESENT = True, False


def cases(count=2000):
    chance = random.Random(0)
    for _ in range(count):
        keys, models = itertools.count(), []
        for history in (WORKING, NEXT, STALE):
            parts = [
                Part(next(keys), chance.randint(1, 9), chance.random() < 0.8, chance.choice(list(Need)))
                for _ in range(chance.randrange(6))
            ]
            models.append(Model(parts, history, history is WORKING, locks_in_place=chance.random() < 0.5))
        ram, lockable, pins = (chance.randrange(50) for _ in range(3))
        absent = {part.key: 0 for model in models for part in model.parts if chance.random() < 0.4}
        yield Snapshot(models, Room(ram, ram, lockable, pins), 5, 0, chance.random() < 0.5, absent)


def test_no_limit_is_passed_and_no_room_is_wasted():
    for snapshot in cases():
        tiers, room = plan(snapshot).tiers, snapshot.room
        rows = [(model, part, tiers[part.key]) for model in snapshot.models for part in model.parts]
        ram = room.ram - sum(part.size for _, part, tier in rows if part.in_file and tier > Tier.DISK)
        locked = [part for _, part, tier in rows if tier is Tier.LOCKED]
        lockable = room.lockable - sum(part.size for part in locked if part.in_file)
        pins = room.pins - sum(part.size for part in locked)
        assert min(ram, lockable, pins) >= 0
        for model, part, tier in rows:
            is_worth_locking = model.locks_in_place or part.need is Need.STREAMED
            if tier is Tier.DISK:
                assert part.in_file and part.size > ram
            elif tier is Tier.CACHED and is_worth_locking:
                assert part.size > (min(pins, lockable) if part.in_file else pins)
            else:
                assert (tier is Tier.LOCKED) == is_worth_locking


def test_only_what_has_ram_is_fetched_and_only_what_has_none_is_dropped():
    for snapshot in cases():
        made, stale = plan(snapshot), {part.key for part in snapshot.models[2].parts}
        assert all(made.tiers[part.key] > Tier.DISK and part.key not in stale for part in made.fetches)
        assert all(made.tiers[key] is Tier.DISK and key not in snapshot.absent for key in made.drops)


def test_what_is_streamed_gets_its_ram_wherever_it_is_now_and_whoever_else_wants_it():
    for snapshot in cases():
        streamed = [part for part in snapshot.models[0].parts if part.need is Need.STREAMED]
        alone = Snapshot([dataclasses.replace(snapshot.models[0], parts=streamed)], snapshot.room)
        assert plan(alone).tiers.items() <= plan(snapshot).tiers.items()


@pytest.mark.parametrize("seed", range(5))
def test_what_is_left_for_the_disk_is_spread_over_the_step(seed):
    chance = random.Random(seed)
    sizes = [chance.randint(10, 120) * MIB for _ in range(5)] * 64
    order, total = range(len(sizes)), sum(sizes)
    offsets = placement.place(sizes, order, sizes)
    by_address = sorted(order, key=offsets.__getitem__)
    for resident, ram in itertools.product((0, total // 4), (total // 8, total // 2)):
        streamed = [block for block in by_address if offsets[block] + sizes[block] > resident]
        model = Model([Part(block, sizes[block], True, Need.STREAMED) for block in streamed], WORKING, True)
        eighths = [0] * 8
        for block, tier in plan(Snapshot([model], Room(ram, ram, ram, ram // 2))).tiers.items():
            eighths[block * 8 // len(sizes)] += sizes[block] * (tier is Tier.DISK)
        assert max(eighths) < 1.3 * min(eighths)


@pytest.mark.parametrize("step_begins", [False, True])
def test_the_order_in_which_bytes_get_ram(step_begins):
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
    # Bytes that a step reads only to fill a page push out only what no model is expected to need.
    queue.insert(5 if step_begins else 2, (Need.TO_FILL, WORKING, ABSENT))
    models = [
        Model(
            [Part(key, 1, True, key[0]) for key in reversed(queue) if key[1] is each], each, each is WORKING
        )
        for each in (STALE, LATER, NEXT, WORKING)
    ]
    for ram in range(len(queue)):
        absent = {key: 0 for key in queue if key[2]}
        tiers = plan(Snapshot(models, Room(ram, ram, 0, 0), 5, 0, step_begins, absent)).tiers
        assert [key for key in queue if tiers[key] is Tier.CACHED] == queue[:ram]


@pytest.mark.parametrize(
    ("histories", "since", "order"),
    [
        ([History(2, 0), History(1, 0)], 0, [1, 0]),  # a first prompt: as they were loaded
        ([History(1, 4), History(3, 0)], 0, [1]),  # its encoder is done
        ([History(1, 7), History(2, 6)], 5, [1, 0]),  # a later prompt: the second expert, then the encoder
        ([History(1, 3), History(2, 0)], 5, []),  # left from an earlier workflow, and never used
        ([History(1, 6), History(7, 0)], 5, [1, 0]),  # another model has been chosen
    ],
)
def test_the_models_that_are_expected_next(histories, since, order):
    assert expected(histories, since) == order


def test_a_first_turn_expects_the_next_loaders_model_and_then_those_of_its_prompt():
    left_over, encoder, first_expert, to_come = History(1, 2), History(3, 5), History(6, 7), History(8, 0)
    assert expected([left_over, first_expert, encoder, to_come], 0, prompt_began=4) == [3, 2, 1]
