"""Whatever the order, the watermark or the rivals do, an acquired block holds its source's bytes."""

import ctypes
import mmap
import os
import random
import sys
import threading

import numpy as np
import pytest
import torch

from paged_quant import aimdo
from paged_quant.aimdo.backends import address_space, file_calls
from paged_quant.quant import MappedFile
from paged_quant.tests.aimdo.support import finish, hold_up, small_page, snapshot

PLENTY = 1 << 30


class Model:
    """Blocks of random bytes, most in a file where they lie back to back, and some in RAM."""

    def __init__(self, backend, folder, sizes, lock_limit=PLENTY, tables=(), budget=None, in_files=False):
        self.backend, self.page = backend, small_page(backend)
        folder.mkdir(exist_ok=True)
        self.data = torch.from_numpy(
            np.frombuffer(np.random.default_rng(0).bytes(sum(map(sum, sizes))), np.uint8).copy()
        )
        self.data.numpy().tofile(folder / "weights")
        file, self.expected = MappedFile(folder / "weights"), self.data.to(backend.device)
        blocks, offset = [], 0
        for index, parts in enumerate(sizes):
            extents = []
            for size in parts:
                in_ram = aimdo.Extent(self.data.data_ptr() + offset, size, self.data, None, offset)
                in_file = aimdo.Extent(file.address + offset, size, file, file, offset)
                extents.append(in_ram if index % 5 == 4 and not in_files else in_file)
                offset += size
            blocks.append(aimdo.Block(f"block{index}", extents, streamable=index not in tables))
        self.lock_budget, self.shares_budget = budget or aimdo.LockBudget(lock_limit), bool(budget)
        self.pager = aimdo.Pager(blocks, backend.device, self.page, self.lock_budget)
        self.reads = []

    def use(self, index):
        """Reads the block as a kernel would, and leaves the looking for later."""
        block, address = self.pager.blocks[index], self.pager.acquire(index)
        assert address % aimdo.ALIGNMENT == 0 and (address or not block.streamable)
        for offset, extent in block.parts if address else ():
            self.reads.append((block.name, extent, snapshot(self.backend, address + offset, extent.size)))
        self.pager.release()

    def step(self, resident_bytes, order, slow=None, learn=True):
        try:
            self.pager.begin(resident_bytes)
            for index in order:
                if slow is not None:
                    hold_up(self.backend, slow)
                self.use(index)
        finally:
            self.pager.end(learn)

    def reopen(self):
        """Goes on with a new pager of the same bytes."""
        old = self.pager
        blocks = [aimdo.Block(block.name, [extent for _, extent in block.parts]) for block in old.blocks]
        self.pager = aimdo.Pager(blocks, self.backend.device, self.page, self.lock_budget, old)
        old.close()
        self.pager.lock_sources()

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        finish(self.backend)
        self.pager.close()
        if failure is None:
            self.pager.ram.wait()
            assert self.reads and not self.pager.ram.locked_bytes
            assert self.shares_budget or self.lock_budget.used == self.lock_budget.copied == 0
            for name, extent, seen in self.reads:
                assert torch.equal(seen, self.expected[extent.file_offset :][: extent.size]), name


def disturbed(order, chance):
    """The order with one of the things that ControlNets, caches and experts do to it."""
    a, b = sorted(chance.sample(range(len(order)), 2))
    return chance.choice(
        [
            order[:a] + order[b:],
            order[:b] + order[a:],
            order[:a] + order[a:b][::-1] + order[b:],
            chance.choices(order, k=len(order)),
            order[:a],
        ]
    )


@pytest.mark.parametrize("seed", range(12))
def test_acquired_blocks_hold_their_bytes(backend, ledger, tmp_path, monkeypatch, seed):
    chance, page, count = random.Random(seed), small_page(backend), 36
    sizes = [
        [chance.choice([chance.randrange(1, 5000), chance.randrange(page // 4, page)]) for _ in range(parts)]
        for parts in chance.choices([1, 2], [3, 1], k=count)
    ]
    total = sum(map(sum, sizes))
    rival = aimdo.ModelVBAR(total, backend.device, page)
    budget = aimdo.LockBudget([PLENTY, total // 3, 0][seed % 3], ram=[None, total // 2][seed % 2])
    if seed >= 6:  # as on Windows
        monkeypatch.setattr(backend, "locks_files", False)
        monkeypatch.setattr(backend, "batches", True)
        monkeypatch.setattr(file_calls, "shows_cache", lambda _: False)
    with Model(backend, tmp_path, sizes, tables=(3,), budget=budget) as model:
        pager = model.pager
        aimdo.set_device_budget(backend.device, pager.page_bytes)
        for block in pager.blocks:
            block.work = chance.choice([1, 100])

        def watermark():
            return chance.choice([0, pager.page_bytes, chance.randrange(total), chance.randrange(total)])

        def let_the_rival_in():
            size = chance.randrange(1, total)
            rival.prioritize()
            if rival.fault(rival.base_addr, size) is not None:
                backend.fill(rival.base_addr, 0xEE, size, backend.current_stream())
                rival.unpin(rival.base_addr, size)

        between_steps = [let_the_rival_in, pager.drop_staging, pager.ram.unlock, pager.ram.wait]
        between_steps += [pager.vbar.prioritize, pager.lock_sources, lambda: pager.vbar.free_memory(page)]
        order, resident = chance.sample(range(count), count), watermark()
        for _ in range(30):
            if chance.random() < 0.5:
                chance.choice(between_steps)()
            if chance.random() < 0.2:
                resident = watermark()
            if chance.random() < 0.07:
                order = chance.sample(range(count), chance.randrange(count // 2, count))
            slow = chance.choice([backend.current_stream(), backend.copy_stream])
            pager.begin(resident, prefetch=chance.random() < 0.9, timed=chance.random() < 0.8)
            assert pager.vbar.loaded_size() <= resident
            for index in disturbed(order, chance) if chance.random() < 0.4 else order:
                if chance.random() < 0.3:
                    hold_up(backend, slow)
                model.use(index)
                if chance.random() < 0.01:
                    pager.resize(watermark(), "test")
                elif chance.random() < 0.01:
                    chance.choice([pager.repeat_step, let_the_rival_in])()
            pager.end(learn=chance.random() < 0.9)
            assert 3 not in pager.vbar.get_residency()
            assert pager.ram.locked_bytes <= model.lock_budget.limit()
            aimdo.vbars_analyze(backend.device)
    rival.close()
    assert budget.used == budget.copied == 0


def test_a_steady_step_copies_each_streamed_byte_once_and_no_resident_one(backend, ledger, tmp_path):
    page, order = small_page(backend), random.Random(0).sample(range(24), 24)
    with Model(backend, tmp_path, [[page]] * 24, PLENTY) as model:
        pager, meter = model.pager, model.pager.meter
        for _ in range(4):
            model.step(10 * page, order)
            pager.ram.wait()
        loaded, streamed = meter.bytes_loaded, meter.bytes_streamed
        for _ in range(3):
            model.step(10 * page, order)
        assert (meter.bytes_loaded - loaded, meter.bytes_streamed - streamed) == (0, 3 * 14 * page)
        meter.collect(wait=True)
        assert [step.index for step in meter.history] == list(range(7))
        assert (meter.history[-1].ram_bytes, meter.history[-1].disk_bytes) == (14 * page, 0)
        assert ledger.count("lock") == 24, "neighbours in a file are all locked where they lie"


def test_a_model_with_no_locked_ram_streams_from_the_file(backend, ledger, tmp_path):
    page = small_page(backend)
    with Model(backend, tmp_path, [[page]] * 8, lock_limit=0) as model:
        for _ in range(3):
            model.step(0, range(8))
        model.pager.meter.collect(wait=True)
        last = model.pager.meter.history[-1]
        assert (last.ram_bytes, last.disk_bytes) == (0, 8 * page)
        assert ledger.count("lock") == ledger.count("allocate_host") == 0


def test_a_block_larger_than_all_the_read_slots_arrives_whole(backend, ledger, tmp_path):
    with Model(backend, tmp_path, [[(70 << 20) + 1]], lock_limit=1) as model:
        for _ in range(50):
            hold_up(backend, backend.copy_stream)
        model.step(PLENTY, [0])


def test_blocks_move_to_better_pages_only_after_the_kernels_that_read_the_old_ones(backend, ledger, tmp_path):
    page = small_page(backend)
    with Model(backend, tmp_path, [[page]] * 24, PLENTY) as model:
        pager = model.pager
        pager.lock_sources()
        pager.ram.wait()
        by_address = sorted(range(24), key=pager.offsets.__getitem__)
        # Half of the first pages are never used. The step ends on reads that no copy has reason to wait for.
        order = by_address[16:] + 2 * by_address[4:12]
        for _ in range(3):
            model.step(16 * page, order, slow=backend.current_stream())
        assert pager.layout_version == backend.asynchronous


def test_a_new_pager_goes_by_what_the_former_one_learned(backend, ledger, tmp_path):
    page = small_page(backend)
    with Model(backend, tmp_path, [[page]] * 24) as model:
        # The blocks in the first pages are never used, and the others in another order than was declared.
        order = sorted(range(24), key=model.pager.offsets.__getitem__)[:7:-1]
        for _ in range(3):
            model.step(12 * page, order)
        model.reopen()
        for _ in range(3):
            model.step(12 * page, order)
        assert (model.pager.layout_version, model.pager.meter.bytes_loaded) == (0, 12 * page)
        assert sum(map(model.pager.is_resident, order)) == 12
        assert set(filter(model.pager.is_called, range(24))) == set(order)


@pytest.mark.parametrize(("ram", "unused", "moves"), [(100, 0, True), (4, 0, False), (4, 8, True)])
def test_blocks_that_the_disk_would_have_to_bring_again_move_only_to_stream_less(
    backend, ledger, tmp_path, ram, unused, moves
):
    page = small_page(backend)
    budget = aimdo.LockBudget(0, ram=ram * page)
    with Model(backend, tmp_path, [[page]] * 32, budget=budget, in_files=True) as model:
        # All the streamed blocks come at the end of the step.
        order = sorted(range(32), key=model.pager.offsets.__getitem__)[unused:]
        for _ in range(3):
            model.step(16 * page, order)
        assert model.pager.layout_version == (moves and backend.asynchronous)


@pytest.mark.parametrize("seed", range(3))
def test_bytes_stay_right_when_calls_keep_failing_under_queued_work(backend, ledger, tmp_path, seed):
    """The fault matrix fails one call in a run. Here failures follow each other, in recovery too."""
    chance, page, failed = random.Random(seed), small_page(backend), 0

    def sometimes_fail(call):
        if call != "copy_on_device" and chance.random() < 0.006:  # that one is the test's own
            raise chance.choice([aimdo.DriverError, aimdo.OutOfDeviceMemory])(call, 999, "INJECTED")

    with Model(backend, tmp_path, [[page // 2, 700]] * 16, [PLENTY, 4 * page, 0][seed]) as model:
        order = chance.sample(range(16), 16)
        ledger.before = sometimes_fail
        for _ in range(60):
            try:
                slow = chance.choice([backend.current_stream(), backend.copy_stream])
                model.step(chance.choice([0, 4, 4, 4, 9]) * page, order, slow)
                if chance.random() < 0.2:
                    chance.choice([model.pager.drop_staging, model.pager.ram.unlock])()
            except aimdo.DriverError:
                failed += 1
            assert 3 not in model.pager.vbar.get_residency()
        ledger.before = lambda call: None
    assert 5 < failed < 58


def test_a_pager_that_is_dropped_gives_everything_back(backend, ledger, tmp_path):
    """A lock that outlived its mapping would make the driver copy stale bytes for the next one there."""
    page = small_page(backend)
    model = Model(backend, tmp_path, [[page]] * 8, lock_limit=4 * page)
    model.step(2 * page, range(8))
    model.pager.ram.wait()
    assert all(ledger.count(call) for call in ("map", "allocate", "allocate_host", "create_event"))
    finish(backend)
    del model.pager
    ledger.assert_empty()
    assert model.lock_budget.used == 0


def test_a_pager_may_be_collected_on_the_ram_thread(backend, ledger, tmp_path):
    model, dropped = Model(backend, tmp_path, [[small_page(backend)]] * 8, PLENTY), threading.Event()
    last_reference = [model.pager]

    def collect_here(call):
        if call == "lock" and dropped.wait():
            last_reference.clear()

    ledger.before = collect_here
    model.pager.lock_sources()
    del model.pager
    dropped.set()
    aimdo.ram.wait(model.lock_budget)
    ledger.assert_empty()
    assert not last_reference and model.lock_budget.used == 0


@pytest.mark.skipif(sys.platform != "linux", reason="asks Linux what it has cached")
@pytest.mark.parametrize("kernel_populates", [True, False])
def test_a_cold_file_is_read_before_the_driver_locks_it(
    backend, ledger, tmp_path, monkeypatch, kernel_populates
):
    """While the driver locks, every other CUDA call waits. It must not wait for a disk."""
    size, cached_when_locked = 4 << 20, []
    if not kernel_populates:
        monkeypatch.setattr(address_space, "populate", lambda *_: False)
    with Model(backend, tmp_path, [[size]], PLENTY) as model:
        extent = model.pager.blocks[0].parts[0][1]

        def cached():
            flags = ctypes.create_string_buffer(size // mmap.PAGESIZE)
            assert (
                ctypes.CDLL(None).mincore(ctypes.c_void_p(extent.address), ctypes.c_size_t(size), flags) == 0
            )
            return all(flag & 1 for flag in flags.raw)

        os.fsync(extent.file.fileno())
        os.posix_fadvise(extent.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if cached():
            pytest.skip("this file system keeps everything in RAM")
        ledger.before = lambda call: call == "lock" and cached_when_locked.append(cached())
        model.pager.lock_sources()
        model.pager.ram.wait()
        model.step(0, [0])
    assert cached_when_locked == [True]
