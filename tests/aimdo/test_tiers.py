"""Locked RAM, the cache and the disk give the same bytes, and RAM goes to the pager that needs it."""

import errno
import gc
import os
import sys
import threading
import time
from collections import Counter

import pytest

from paged_quant import aimdo
from paged_quant.aimdo import Tier, ram, ram_arbiter, reader
from paged_quant.aimdo.backends import file_calls
from paged_quant.aimdo.errors import MissingCall
from paged_quant.aimdo.locking import Locker
from paged_quant.aimdo.policy import order
from paged_quant.aimdo.workers import CLOSING, READING
from paged_quant.tests.aimdo.support import finish, small_page
from paged_quant.tests.aimdo.test_pager import PLENTY, Model

BLOCKS = 12
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="asks Linux what it has cached")


@pytest.fixture
def page(backend):
    return small_page(backend)


@pytest.fixture
def build(backend, ledger, tmp_path, page):
    def made(budget, name="model"):
        return Model(backend, tmp_path / name, [[page]] * BLOCKS, budget=budget, in_files=True)

    return made


@pytest.fixture(params=["in place", "copies"])
def locking(request, backend, monkeypatch):
    if request.param == "copies":
        monkeypatch.setattr(backend, "locks_files", False)


@pytest.fixture
def unseen_cache(monkeypatch):
    """As on Windows. The files of these tests are fresh, and would otherwise be found in the cache."""
    monkeypatch.setattr(file_calls, "shows_cache", lambda _: False)


@pytest.fixture
def reads(monkeypatch):
    """The thread and the position of each read."""
    made, real = [], file_calls.read

    def read(handle, target, position, size):
        made.append((threading.current_thread().name, position))
        return real(handle, target, position, size)

    monkeypatch.setattr(file_calls, "read", read)
    return made


def work(model, resident_pages, *others, steps=3):
    """A turn, with the background at rest after each step."""
    model.pager.take_turn()
    for _ in range(steps):
        model.step(resident_pages * model.page, range(BLOCKS))
        for each in (model, *others):
            each.pager.locker.wait()
    model.pager.meter.collect(wait=True)
    return model.pager.meter.history[-1]


def tiers(model):
    count = Counter(model.pager.block_tiers())
    return count[Tier.LOCKED], count[Tier.CACHED], count[Tier.DISK]


def extents(model):
    return [block.parts[0][1] for block in model.pager.blocks]


def in_ram(model):
    return sum(extent.seems_in_ram() for extent in extents(model))


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_step_takes_a_fixed_share_from_each_tier(build, page, locking, unseen_cache, reads):
    with build(aimdo.LockBudget(3 * page, ram=5 * page)) as model:
        step = work(model, 3, steps=4)
        assert (step.ram_bytes, step.disk_bytes, step.uncached_bytes) == (3 * page, 6 * page, 4 * page)
        assert tiers(model) == (3, 2, 4 + 3), "the resident blocks get no RAM"
        assert model.pager.meter.disk.bytes_per_second > 0
    assert reads and threading.current_thread().name not in {thread for thread, _ in reads}


@pytest.mark.parametrize("lead", [0, 1, 4095])
def test_direct_reads_fit_any_position_up_to_the_end_of_the_file(
    backend, ledger, tmp_path, unseen_cache, lead
):
    sizes = [[lead + 4096], [(4 << 20) + 4097], [1], [4096], [333]]
    with Model(backend, tmp_path, sizes, budget=aimdo.LockBudget(1, ram=0), in_files=True) as model:
        file_reads = extents(model)[0]._reads
        could = file_reads.reads_directly
        model.step(0, range(len(sizes)))
        assert file_reads.reads_directly == could, "the slots are fit for direct reads"


def test_a_file_system_that_refuses_direct_reads_is_read_through_the_cache(build, unseen_cache, monkeypatch):
    with build(aimdo.LockBudget(0, ram=0)) as model:
        file_reads, real = extents(model)[0]._reads, file_calls.read
        direct = file_reads._direct

        def read(handle, *where):
            if handle == direct:
                raise OSError(errno.EINVAL, "Invalid argument")
            return real(handle, *where)

        monkeypatch.setattr(file_calls, "read", read)
        work(model, 0, steps=1)
        assert not file_reads.reads_directly


def test_reads_go_on_while_the_step_does_not(build, page, reads):
    with build(aimdo.LockBudget(0)) as model:
        model.pager.begin(0)
        until(lambda: len(reads) >= BLOCKS)
        assert model.pager.meter.bytes_streamed == 2 * page
        for index in range(BLOCKS):
            model.use(index)
        model.pager.end()


def test_the_disk_works_on_behind_a_long_run_of_cached_layers(
    backend, ledger, tmp_path, page, unseen_cache, monkeypatch
):
    """More cached layers than there are slots or threads come first, and none of their reads ends."""
    count, from_disk, go_on, real = 3 * reader._SLOTS, [], threading.Event(), file_calls.read

    def read(handle, target, position, size):
        from_disk.append(position) if position >= (count - 2) * page else go_on.wait()
        return real(handle, target, position, size)

    with Model(backend, tmp_path, [[page]] * count, lock_limit=0, in_files=True) as model:
        disk_reader = reader.DiskReader(backend, model.lock_budget, model.pager.meter.disk)
        with monkeypatch.context() as patch:
            patch.setattr(file_calls, "read", read)
            for position, extent in enumerate(extents(model)):
                extent.tier = Tier.DISK if position >= count - 2 else Tier.CACHED
                disk_reader.request(extent, position, recurs=False)
            try:
                disk_reader.read_on()
                until(lambda: len(from_disk) == 2)
            finally:
                go_on.set()
                disk_reader.close()
        model.step(0, range(count))


def test_slots_that_are_made_after_a_failed_closing_lie_in_their_buffers(build, ledger):
    def refuse(call):
        if call == "free_host":
            raise aimdo.DriverError(call, 999, "INJECTED")

    with build(aimdo.LockBudget(1)) as model:
        work(model, 0, steps=1)
        ledger.before = refuse
        with pytest.raises(aimdo.DriverError):
            model.pager.drop_staging()
        ledger.before, buffers = lambda call: None, ledger.count("allocate_host")
        work(model, 0, steps=1)
        assert ledger.count("allocate_host") == 2 * buffers


def empty_the_cache(model):
    file = extents(model)[0].file
    os.fsync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached(model):
        pytest.skip("this file system keeps everything in RAM")


def cached(model):
    return sum(extent.is_cached(0, extent.size) for extent in extents(model))


@on_linux
def test_the_disk_tier_stays_out_of_the_cache_and_uses_what_is_there(build, page):
    with build(aimdo.LockBudget(0, ram=0)) as model:
        empty_the_cache(model)
        assert work(model, 0).uncached_bytes == BLOCKS * page and not cached(model)
        extents(model)[0].file.path.read_bytes()
        model.pager.drop_staging()  # and with it what was read ahead for the next step
        model.step(0, range(BLOCKS))
        model.pager.meter.collect(wait=True)
        assert model.pager.meter.history[-1].uncached_bytes == 0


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
        model.pager.locker.wait()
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


@pytest.mark.parametrize("read_ahead", [0, 2, BLOCKS])
def test_models_that_take_turns_wait_only_for_what_the_ram_cannot_hold(
    build, page, locking, unseen_cache, monkeypatch, read_ahead
):
    """A turn ends when `read_ahead` blocks of the next model have come, as a slow disk would have it."""
    lack, allowed, make_way = 6, [0], Locker._make_way

    def slowly(locker, extent):
        if extent is not None and locker is not working.pager.locker and not extent.seems_in_ram():
            allowed[0] -= 1
            locker._stopping |= allowed[0] < 0
        make_way(locker, extent)

    monkeypatch.setattr(Locker, "_make_way", slowly)
    budget = aimdo.LockBudget(4 * page, ram=(2 * BLOCKS - lack) * page)
    with build(budget, "first") as first, build(budget, "second") as second:
        waited_for = []
        for working, other in [(first, second), (second, first)] * 4:
            other.pager.vbar.set_watermark(0)
            waited_for.append(BLOCKS - in_ram(working))
            allowed[0] = read_ahead
            work(working, BLOCKS - 2, other, steps=1)
            assert in_ram(first) + in_ram(second) <= 2 * BLOCKS - lack
        assert sum(waited_for[-2:]) == max(0, lack - read_ahead)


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
            unlocks.append(big.pager.locker.unlocks)
        assert len(set(unlocks)) == 1 and tiers(big)[0] == BLOCKS


def test_what_a_step_once_read_is_read_ahead_again_since_the_system_may_have_dropped_it(
    build, unseen_cache, reads
):
    with build(aimdo.LockBudget(0)) as model:
        work(model, 0)
        model.pager.drop_staging()
        model.pager.unlock_sources()
        reads.clear()
        model.pager.lock_sources()
        model.pager.locker.wait()
        assert len(reads) == BLOCKS


def test_a_cache_that_cannot_be_seen_is_not_believed_to_hold_more_than_the_ram(
    build, page, unseen_cache, monkeypatch
):
    budget = aimdo.LockBudget(0)
    with build(budget) as model:
        work(model, 0)
        monkeypatch.setattr(ram, "system_ram", lambda: (ram._LEFT_OF_CACHE + 4 * page, PLENTY))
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
            model.pager.locker.wait()
        assert tiers(model) == (BLOCKS, 0, 0)


def test_models_that_alternate_steps_keep_their_pins(build, page, locking):
    budget = aimdo.LockBudget(8 * page)
    with build(budget, "first") as first, build(budget, "second") as second:
        unlocks = []
        for _ in range(5):
            for model in (first, second):
                model.step(6 * page, range(BLOCKS))
                model.pager.locker.wait()
            unlocks.append(first.pager.locker.unlocks + second.pager.locker.unlocks)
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
        model.pager.locker.wait()
        assert budget.used == budget.copied == 8 * page
        assert not ledger.count("allocate_host"), "that call would hold up the steps"
        work(model, 4)
        assert not model.pager.locker.unlocks


def test_locked_ram_is_given_back_unasked_when_the_machine_runs_short(build, page, locking, monkeypatch):
    budget = aimdo.LockBudget(PLENTY)
    monkeypatch.setattr(ram_arbiter, "_TOLERANCE", 0)
    with build(budget) as model:
        work(model, 0)
        version = model.pager.address_version
        assert budget.used == BLOCKS * page
        monkeypatch.setattr(
            ram, "system_ram", lambda: (budget.kept_free() + 5 * page - budget.copied, PLENTY)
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
        aimdo.arbiter_of_ram(budget).relieve()
        assert budget.used == BLOCKS * page
        model.pager.end()
        model.step(0, range(BLOCKS))
        assert budget.used == page


def test_a_pager_may_be_collected_in_the_middle_of_one_of_its_reads(build, backend, ledger, monkeypatch):
    model, dropped, real = build(aimdo.LockBudget(1, ram=0)), threading.Event(), file_calls.read
    last_reference = [model.pager]

    def read(handle, target, position, size):
        if position == 5 * size and dropped.wait():
            assert threading.current_thread().name.startswith(READING)
            last_reference.clear()
        return real(handle, target, position, size)

    monkeypatch.setattr(file_calls, "read", read)
    model.step(0, [0, 1], learn=False)
    finish(backend)
    del model.pager
    dropped.set()
    until(lambda: gc.collect() >= 0 and not last_reference and not ledger.held)
    until(lambda: CLOSING not in [thread.name for thread in threading.enumerate()])


@pytest.fixture
def with_a_head(backend, ledger, tmp_path, page, monkeypatch):
    """Small blocks, and last a vocabulary's head."""
    monkeypatch.setattr(order, "_OUTSIZED", 4 * page)
    with Model(backend, tmp_path, [[page]] * 8 + [[8 * page]]) as model:
        yield model


def test_a_head_that_is_never_called_is_neither_copied_nor_given_room_in_the_ring(with_a_head, page):
    model = with_a_head
    for _ in range(2):
        model.step(0, range(8))
        assert model.pager.ring_bytes == 6 * page
    assert model.pager.meter.bytes_streamed <= (2 * 8 + 6) * page
    model.step(8 * page, range(8))
    assert model.pager.ring_bytes == 0


@pytest.mark.parametrize("resident_pages", [0, 8])
def test_the_ring_grows_when_the_head_is_called_after_all(with_a_head, page, resident_pages):
    model = with_a_head
    for blocks in (8, 9, 9, 8):
        model.step(resident_pages * page, range(blocks))
    assert model.pager.full_ring_bytes >= 2 * 8 * page


def test_the_ring_shrinks_to_the_blocks_that_a_step_uses(backend, ledger, tmp_path, page):
    with Model(backend, tmp_path, [[page]] * 8 + [[3 * page]]) as model:
        for ring_pages in (18, 6, 6):
            model.step(0, range(8))
            assert model.pager.ring_bytes == ring_pages * page


def test_a_driver_that_batches_is_flushed_after_each_copy(build, backend, ledger, monkeypatch):
    calls, flush = [], backend.flush
    monkeypatch.setattr(backend, "batches", True)
    monkeypatch.setattr(backend, "flush", lambda stream: calls.append(stream) or flush(stream))
    with build(aimdo.LockBudget(PLENTY)) as model:
        ledger.before = lambda call: call == "copy_to_device" and calls.append("copy")
        work(model, 0, steps=1)
    assert calls and calls == ["copy", backend.current_stream(), backend.copy_stream] * (len(calls) // 3)


def test_a_driver_that_cannot_time_events_costs_the_timings_and_one_log_line(build, ledger, page, caplog):
    def refuse(call):
        if call == "seconds_between":
            raise MissingCall("cuEventElapsedTime", 500, "CUDA_ERROR_NOT_FOUND")

    ledger.before = refuse
    with build(aimdo.LockBudget(PLENTY)) as model:
        step = work(model, 0, steps=4)
    assert (step.seconds, step.stall_seconds, step.ram_bytes) == (0, 0, BLOCKS * page)
    assert ["cannot time steps" in message for message in caplog.messages] == [True]
