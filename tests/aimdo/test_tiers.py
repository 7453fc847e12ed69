"""Locked RAM, the cache and the disk give the same bytes, and other threads do the reading."""

import errno
import gc
import threading

import pytest

from paged_quant import aimdo
from paged_quant.aimdo import Tier, reader
from paged_quant.aimdo.backends import file_calls
from paged_quant.aimdo.errors import MissingCall
from paged_quant.aimdo.workers import CLOSING, READING
from paged_quant.tests.aimdo.support import finish
from paged_quant.tests.aimdo.test_pager import PLENTY, Model
from paged_quant.tests.aimdo.turns import (
    BLOCKS,
    cached,
    empty_the_cache,
    extents,
    on_linux,
    tiers,
    until,
    work,
)

pytestmark = pytest.mark.usefixtures("collecting")


def test_a_step_takes_a_fixed_share_from_each_tier(build, page, locking, unseen_cache, reads):
    with build(aimdo.LockBudget(3 * page, ram=5 * page)) as model:
        step = work(model, 3, steps=4)
        assert (step.ram_bytes, step.disk_bytes, step.uncached_bytes) == (3 * page, 6 * page, 4 * page)
        assert tiers(model) == (3, 2, 4 + 3), "the resident blocks get no RAM"
        assert model.pager.meter.disk.bytes_per_second > 0
        # The processor reads what is locked in the file, where a card would copy it.
        locked = {extent.file_offset for extent in extents(model) if extent.is_locked_in_file}
    own = {position for thread, position in reads if thread == threading.current_thread().name}
    assert reads and own == (set() if model.pager.backend.asynchronous else locked)


@pytest.mark.parametrize("lead", [0, 1, 4095])
def test_direct_reads_fit_any_position_up_to_the_end_of_the_file(
    backend, ledger, tmp_path, unseen_cache, lead
):
    sizes = [[lead + 4096], [(4 << 20) + 4097], [1], [4096], [333]]
    with Model(backend, tmp_path, sizes, budget=aimdo.LockBudget(1, ram=0), in_files=True) as model:
        file_reads = extents(model)[0]._reads
        direct = file_reads._direct
        model.step(0, range(len(sizes)))
        assert file_reads._direct is direct, "the slots are fit for direct reads"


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
        assert file_reads._direct is None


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
                disk_reader.request(extent, position, wide=False)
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


def test_a_driver_that_batches_is_flushed_after_each_copy(build, backend, ledger, monkeypatch):
    calls, flush = [], backend.flush
    monkeypatch.setattr(backend, "batches", True)
    monkeypatch.setattr(backend, "locks_files", False)  # as on Windows, whose driver batches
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
