"""A block that was made on the device has its bytes wherever it is read, however late they reach RAM."""

import errno
import threading

import numpy as np
import pytest
import torch

from paged_quant import aimdo
from paged_quant.aimdo import write_back
from paged_quant.aimdo.backends import address_space
from paged_quant.aimdo.workers import CLOSING
from paged_quant.tests.aimdo.support import finish, hold_up, snapshot
from paged_quant.tests.aimdo.turns import BLOCKS, extents, until, work

PLENTY = 1 << 30


@pytest.fixture(params=["threads", "nobody"])
def writers(request, monkeypatch, page):
    """With nobody at work, a missing wait always shows."""
    monkeypatch.setattr(write_back, "_SLOT", page // 2)
    if request.param == "nobody":
        monkeypatch.setattr(write_back._threads, "submit", lambda _: None)
    return request.param


def invert(model, resident_pages, between=lambda index: None, count=BLOCKS):
    """Sweeps the model, and gives each block the inverse of its bytes. Returns their RAM."""
    pager, backend, made = model.pager, model.backend, []
    inverse, ram = ~model.expected, np.zeros(len(model.data), np.uint8)
    try:
        pager.begin(resident_pages * model.page, prefetch=False)
        pager.course.detour(range(count))
        for index in range(count):
            model.use(index)
            between(index)
            start = index * model.page
            hold_up(backend, backend.current_stream())
            made.append(snapshot(backend, inverse.data_ptr() + start, model.page))
            # The model's check goes by this offset, and finds the inverses behind the file's bytes.
            extent = aimdo.Extent(ram.ctypes.data + start, model.page, ram, None, len(ram) + start)
            pager.adopt(index, aimdo.Block(f"inverse{index}", [extent]), [made[-1].data_ptr()], made[-1])
    finally:
        pager.end(learn=False)
    pager.swaps.finish_write_back()
    finish(backend)
    model.expected = torch.cat([model.expected, inverse])
    return torch.from_numpy(ram)


@pytest.mark.parametrize("before", [0, 5, BLOCKS])
@pytest.mark.parametrize("after", [0, 7, BLOCKS])
@pytest.mark.parametrize("limit", [0, PLENTY], ids=["no pins", "pins"])
def test_at_any_watermark(build, writers, before, after, limit):
    budget = aimdo.LockBudget(limit)
    with build(budget) as model:
        ram = invert(model, before)
        work(model, after)
        model.pager.vbar.set_watermark(0)
        assert torch.equal(ram, ~model.data) and budget.promised == 0
        work(model, before)


@pytest.mark.parametrize("pages", [0, 3, BLOCKS - 1, BLOCKS])
@pytest.mark.parametrize("count", range(1, BLOCKS + 1))
def test_when_the_pages_change_in_mid_sweep(build, writers, pages, count):
    with build(aimdo.LockBudget(PLENTY)) as model:

        def between(index):
            if index >= count // 2:
                model.pager.resize(pages * model.page, "out of memory")
                model.use(index)

        invert(model, 6, between, count)
        work(model, pages)


def test_resident_blocks_are_not_copied_again_and_no_ram_is_locked_or_unlocked(build, writers):
    with build(aimdo.LockBudget(PLENTY)) as model:
        work(model, BLOCKS)
        pager, own = model.pager, list(model.pager.blocks)
        before = pager.meter.bytes_loaded, pager.ram.locked_bytes, pager.ram.unlocks
        invert(model, BLOCKS)
        work(model, BLOCKS)
        assert (pager.meter.bytes_loaded, pager.ram.locked_bytes, pager.ram.unlocks) == before

        parts = [block.parts[0][1] for block in own]
        anew = [aimdo.Extent(e.address, e.size, e.owner, e.file, e.file_offset) for e in parts]
        pager.replace({index: aimdo.Block("own", [extent]) for index, extent in enumerate(anew)})
        work(model, BLOCKS)
        assert pager.blocks == own and pager.ram.unlocks == before[2]


def test_the_threads_finish_by_themselves(build):
    with build(aimdo.LockBudget(PLENTY)) as model:
        ram = invert(model, BLOCKS)
        until(lambda: not any(extent.finish_writing for extent in extents(model)))
        assert torch.equal(ram, ~model.data)


@pytest.mark.parametrize("end", ["close", "edit", "rival"])
def test_ram_is_filled_before_the_pages_are_lost(build, writers, end):
    with build(aimdo.LockBudget(PLENTY)) as model:
        ram, pager, backend = invert(model, BLOCKS), model.pager, model.backend
        if end == "close":
            pager.close()
        elif end == "rival":
            aimdo.set_device_budget(backend.device, 0)
        else:
            pager.begin(pager.page_bytes)
            for index in range(BLOCKS):
                at = pager.acquire(index)
                pager.edit(index, at, 1, lambda at=at: backend.fill(at, 0, 64, backend.current_stream()))
                pager.release()
            pager.end()
            finish(backend)
            pager.vbar.set_watermark(0)
        assert torch.equal(ram, ~model.data)


def test_a_failed_copy_is_raised_to_whoever_evicts_and_loses_nothing(build, ledger):
    def refuse(call):
        if call == "copy_to_host":
            raise aimdo.DriverError(call, 1, "refused")

    with build(aimdo.LockBudget(PLENTY)) as model:
        ledger.before = refuse
        ram = invert(model, BLOCKS)
        with pytest.raises(aimdo.DriverError, match="refused"):
            model.pager.vbar.set_watermark(0)
        assert model.pager.vbar.loaded_size() == model.pager.page_bytes
        ledger.before = lambda call: None
        work(model, 0)
        assert torch.equal(ram, ~model.data)


def test_a_lack_of_ram_for_a_slot_is_named_and_loses_nothing(build, monkeypatch):
    def refuse(size):
        raise aimdo.OutOfDeviceMemory("mmap", errno.ENOMEM, "ENOMEM")

    with build(aimdo.LockBudget(PLENTY)) as model:
        with monkeypatch.context() as patch:
            patch.setattr(address_space, "allocate", refuse)
            ram = invert(model, BLOCKS)
            with pytest.raises(MemoryError, match="no RAM left"):
                model.pager.vbar.set_watermark(0)
        work(model, 0)
        assert torch.equal(ram, ~model.data)


def test_a_pager_may_be_closed_from_inside_one_of_its_own_copies(build, ledger):
    """As the collector may do. Each copy does so here, and nothing may be freed twice."""
    swept, closed = threading.Event(), []

    with build(aimdo.LockBudget(PLENTY)) as model:
        real = model.backend.copy_to_host

        def copy(*arguments):
            swept.wait()
            closed.append(model.pager.close())
            real(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(vars(model.backend), "copy_to_host", copy)
            ram = invert(model, BLOCKS)
            swept.set()
            until(lambda: closed and all(thread.name != CLOSING for thread in threading.enumerate()))
        ledger.assert_empty()
        assert torch.equal(ram, ~model.data)
