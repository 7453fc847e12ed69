"""RAM goes to the pager that needs it, and then to those that are expected next."""

import dataclasses
import os

import pytest

from paged_quant import aimdo
from paged_quant.aimdo import Tier, ram
from paged_quant.aimdo.backends import machine
from paged_quant.aimdo.policy import ram as policy
from paged_quant.aimdo.ram import fetcher, owner
from paged_quant.aimdo.ram.budget import MARGIN
from paged_quant.tests.aimdo.test_pager import PLENTY
from paged_quant.tests.aimdo.turns import (
    BLOCKS,
    cached,
    empty_the_cache,
    extents,
    in_ram,
    on_linux,
    tiers,
    until,
    work,
)

pytestmark = pytest.mark.usefixtures("collecting")


@on_linux
def test_what_lingers_in_the_cache_of_the_disks_layers_counts_against_the_ram(build, page):
    with build(aimdo.LockBudget(0, ram=8 * page)) as model:
        empty_the_cache(model)
        edge, first = page // 4, extents(model)[0]
        first.allow_guesses(False)
        for extent in extents(model):
            os.pread(first.file.fileno(), edge, extent.file_offset)
        assert [extent.cached_bytes() for extent in extents(model)] == [edge] * BLOCKS
        model.pager.begin(0, prefetch=False)
        assert tiers(model)[1] == 8 - BLOCKS // 4
        model.use(0)
        model.pager.end()


@on_linux
def test_a_short_machine_caches_nothing_beside_what_it_gave_ram_to(build, page, locking):
    with build(aimdo.LockBudget(2 * page, ram=4 * page)) as model:
        empty_the_cache(model)
        model.pager.lock_sources(0)
        model.pager.ram.wait()
        left_out = [extent for extent in extents(model) if extent.tier is Tier.DISK]
        assert [extent.cached_bytes() for extent in left_out] == [0] * (BLOCKS - 4)
        work(model, 0)


@on_linux
def test_the_next_model_is_read_ahead_into_the_ram_that_resident_weights_give_up(build, page, locking):
    budget = aimdo.LockBudget(4 * page, ram=(BLOCKS + 2) * page)
    with build(budget, "first") as first, build(budget, "second") as second:
        for model in (first, second):
            empty_the_cache(model)
        work(first, BLOCKS - 2, second)
        assert tiers(first) == (2, 0, BLOCKS - 2) and tiers(second)[2] == 0
        assert cached(second) == BLOCKS and not second.pager.meter.bytes_loaded
        first.pager.vbar.set_watermark(0)
        assert work(second, BLOCKS - 2, first, steps=1).uncached_bytes == 0


@pytest.mark.parametrize(
    ("prompts", "kept"),
    [((1, 1), BLOCKS), ((1, 2), 2), ((None, None), 2)],
    ids=["same", "earlier", "unknown"],
)
def test_a_first_turn_leaves_the_ram_to_the_models_of_its_own_prompt(
    build, page, locking, unseen_cache, prompts, kept
):
    budget = aimdo.LockBudget(2 * page, ram=(BLOCKS + 2) * page)
    with build(budget, "encoder") as encoder:
        work(encoder, BLOCKS, prompt=prompts[0])
        encoder.pager.vbar.set_watermark(0)
        with build(budget, "model") as model:
            model.pager.ram.take_turn(prompts[1])
            model.pager.begin((BLOCKS - 2) * page)
            # A step this small could end before the background has made room for it.
            for each in (model, encoder):
                each.pager.ram.wait()
            for block in range(BLOCKS):
                model.use(block)
            model.pager.end()
            for each in (model, encoder):
                each.pager.ram.wait()
            assert in_ram(encoder) == kept


def test_a_turn_that_goes_on_after_a_merge_expects_the_same_models(build, page, locking, unseen_cache):
    budget = aimdo.LockBudget(2 * page, ram=(BLOCKS + 2) * page)
    with build(budget, "encoder") as encoder:
        work(encoder, BLOCKS, prompt=1)
        encoder.pager.vbar.set_watermark(0)
        with build(budget, "model") as model:
            for _ in range(2):
                work(model, BLOCKS - 2, encoder, steps=1, prompt=1)
            assert in_ram(encoder) == BLOCKS


def test_a_new_pager_expects_the_models_that_followed_the_former_one(build, page, locking, unseen_cache):
    budget = aimdo.LockBudget(0)
    with build(budget, "model") as model, build(budget, "decoder") as decoder:
        work(model, 0, decoder, prompt=1)
        work(decoder, 0, model, prompt=1)
        model.reopen()
        model.pager.ram.wait()
        decoder.pager.ram.unlock()
        for extent in extents(decoder):
            extent.uncache()
        work(model, 0, decoder, prompt=2)
        assert in_ram(decoder) == BLOCKS


@pytest.mark.parametrize("read_ahead", [0, 2, BLOCKS])
def test_models_that_take_turns_wait_only_for_what_the_ram_cannot_hold(
    build, page, locking, unseen_cache, monkeypatch, read_ahead
):
    """A turn ends when `read_ahead` blocks of the next model have come, as a slow disk would have it."""
    lack, asked, plan = 6, {}, policy.plan

    def slowly(snapshot):
        whole, ahead = plan(snapshot), set(extents(other)) & snapshot.absent.keys()
        asked.update(dict.fromkeys(part.key for part in whole.fetches if part.key in ahead))
        too_late = list(asked)[read_ahead:]
        return dataclasses.replace(
            whole, fetches=[part for part in whole.fetches if part.key not in too_late]
        )

    monkeypatch.setattr(policy, "plan", slowly)
    budget = aimdo.LockBudget(4 * page, ram=(2 * BLOCKS - lack) * page)
    with build(budget, "first") as first, build(budget, "second") as second:
        waited_for = []
        for working, other in [(first, second), (second, first)] * 4:
            other.pager.vbar.set_watermark(0)
            waited_for.append(BLOCKS - in_ram(working))
            asked.clear()
            work(working, BLOCKS - 2, other, steps=1)
            working.pager.drop_staging()  # A read for its next step could otherwise end in the other's turn.
            assert in_ram(first) + in_ram(second) <= 2 * BLOCKS - lack
        assert sum(waited_for[-2:]) == max(0, lack - read_ahead)


@pytest.mark.parametrize(("steps_before", "is_read_ahead"), [(0, False), (1, True)])
def test_a_step_that_fills_pages_holds_up_reading_ahead_only_if_it_needs_the_disk(
    build, page, unseen_cache, steps_before, is_read_ahead
):
    """Pages grow in a prompt's second step, from layers that the first has streamed."""
    budget = aimdo.LockBudget(0, ram=(BLOCKS + 4) * page)
    with build(budget, "first") as first:
        first.pager.ram.take_turn()
        for _ in range(steps_before):
            first.step(2 * page, range(BLOCKS))
        with build(budget, "second") as second:
            first.pager.begin(6 * page)
            second.pager.ram.wait()
            assert bool(in_ram(second)) == is_read_ahead
            first.use(0)
            first.pager.end()
            work(second, 0, first, steps=1)


def test_what_a_short_turn_leaves_unread_of_the_next_model_is_spread_over_its_step(
    build, page, unseen_cache, monkeypatch
):
    budget, read, cache = aimdo.LockBudget(0, ram=(BLOCKS + 2) * page), [], fetcher._cache
    with build(budget, "first") as first, build(budget, "second") as second:
        monkeypatch.setattr(fetcher, "_cache", lambda job: (read.append(job.extent), cache(job)))
        # Several threads would note their reads in any order.
        monkeypatch.setattr(fetcher, "_MOST_THREADS", 1)
        work(first, BLOCKS - 2, second)
        order = [extents(second).index(extent) for extent in read if extent in extents(second)]
        assert sorted(order) == list(range(BLOCKS))
        unread = order[BLOCKS // 2 :]
        assert {3 * block // BLOCKS for block in unread} == {0, 1, 2}
        work(second, BLOCKS, first)


@pytest.mark.parametrize(
    "limits", [{"limit": BLOCKS}, {"limit": 100, "ram": BLOCKS + 2}], ids=["pins", "RAM"]
)
def test_a_model_that_streams_keeps_its_pins_beside_encoders_that_fit(
    build, page, locking, unseen_cache, limits
):
    budget = aimdo.LockBudget(**{name: pages * page for name, pages in limits.items()})
    with build(budget, "first") as first, build(budget, "second") as second, build(budget, "big") as big:
        unlocks = []
        for _ in range(3):
            work(first, BLOCKS, second, big)
            work(second, BLOCKS, first, big)
            work(big, 0, first, second)
            unlocks.append(big.pager.ram.unlocks)
        assert len(set(unlocks)) == 1 and tiers(big)[0] == BLOCKS


def test_what_a_step_once_read_is_read_ahead_again_since_the_system_may_have_dropped_it(
    build, unseen_cache, reads
):
    with build(aimdo.LockBudget(0)) as model:
        work(model, 0)
        model.pager.drop_staging()
        model.pager.ram.unlock()
        reads.clear()
        model.pager.lock_sources()
        model.pager.ram.wait()
        assert len(reads) == BLOCKS


@pytest.mark.parametrize("retires", [False, True])
def test_a_new_pager_is_read_ahead_unless_it_has_retired(build, page, locking, unseen_cache, retires):
    budget = aimdo.LockBudget(0)
    with build(budget, "first") as first, build(budget, "second") as second:
        if retires:
            second.pager.ram.retire()
        work(first, 0, second)
        assert sum(extent.was_cached for extent in extents(second)) == (0 if retires else BLOCKS)
        work(second, 0, first)
        assert tiers(second) == (0, BLOCKS, 0)


def test_a_cache_that_cannot_be_seen_is_not_believed_to_hold_more_than_the_ram(
    build, page, unseen_cache, monkeypatch
):
    budget = aimdo.LockBudget(0)
    with build(budget) as model:
        work(model, 0)
        model.pager.drop_staging()  # A read for the next step could otherwise end after its extent's drop.
        monkeypatch.setattr(machine, "system_ram", lambda: (MARGIN // 3 + 4 * page, PLENTY))
        work(model, 0)
        assert in_ram(model) == 4


def test_scarce_pins_go_to_the_model_that_works(build, page, locking):
    budget = aimdo.LockBudget(8 * page)
    with build(budget, "first") as first, build(budget, "second") as second:
        for model, other in [(first, second), (second, first)] * 2:
            assert work(model, BLOCKS - 6, other).ram_bytes == 6 * page
            assert budget.used <= 8 * page


def test_blocks_that_only_later_steps_use_get_pins_too(build, page, monkeypatch, backend):
    monkeypatch.setattr(backend, "locks_files", False)
    with build(aimdo.LockBudget(PLENTY)) as model:
        for used in (4, 4, BLOCKS, BLOCKS):
            model.step(0, range(used))
            model.pager.ram.wait()
        assert tiers(model) == (BLOCKS, 0, 0)


def test_models_that_alternate_steps_keep_their_pins(build, page, locking):
    budget = aimdo.LockBudget(8 * page)
    with build(budget, "first") as first, build(budget, "second") as second:
        unlocks = []
        for _ in range(5):
            for model in (first, second):
                model.step(6 * page, range(BLOCKS))
                model.pager.ram.wait()
            unlocks.append(first.pager.ram.unlocks + second.pager.ram.unlocks)
        assert len(set(unlocks[2:])) == 1 and budget.used == 8 * page


def test_a_step_inside_another_models_step_leaves_that_ones_pins_alone(build, page, locking):
    budget = aimdo.LockBudget(6 * page)
    with build(budget, "outer") as outer, build(budget, "inner") as inner:
        work(outer, 0, inner)
        outer.pager.begin(0)
        work(inner, 0)
        assert (tiers(outer)[0], tiers(inner)[0]) == (6, 0)
        outer.use(0)
        outer.pager.end()


def test_copies_are_made_from_the_load_on_and_only_of_what_will_be_streamed(
    build, backend, ledger, page, monkeypatch
):
    monkeypatch.setattr(backend, "locks_files", False)
    budget = aimdo.LockBudget(PLENTY)
    with build(budget) as model:
        model.pager.lock_sources(resident_bytes=4 * page)
        model.pager.ram.wait()
        assert budget.used == budget.copied == 8 * page
        assert not ledger.count("allocate_host"), "that call would hold up the steps"
        work(model, 4)
        assert not model.pager.ram.unlocks


def test_locked_ram_is_given_back_unasked_when_the_machine_runs_short(build, page, locking, monkeypatch):
    budget = aimdo.LockBudget(PLENTY)
    monkeypatch.setattr(owner, "MARGIN", 0)
    with build(budget) as model:
        work(model, 0)
        version = model.pager.address_version
        assert budget.used == BLOCKS * page
        monkeypatch.setattr(
            machine, "system_ram", lambda: (budget.kept_free() + 5 * page - budget.copied, PLENTY)
        )
        until(lambda: budget.used == 5 * page)
        assert model.pager.address_version != version, "a graph that copies from there has to go"
        assert work(model, 0).ram_bytes == 5 * page


def test_a_shortage_in_mid_step_waits_for_the_next_step(build, page, monkeypatch):
    budget = aimdo.LockBudget(PLENTY)
    with build(budget) as model:
        work(model, 0)
        model.pager.begin(0)
        monkeypatch.setattr(budget, "pins", lambda: page)
        ram.relieve(budget)
        assert budget.used == BLOCKS * page
        model.pager.end()
        model.step(0, range(BLOCKS))
        assert budget.used == page
