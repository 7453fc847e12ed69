import ctypes
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from paged_quant import aimdo
from paged_quant.tests.aimdo.support import finish, hold_up, small_page, snapshot


@pytest.fixture
def filled(backend, ledger, page):
    """Makes a VBAR whose pages are resident and not pinned."""

    def make(pages):
        vbar = aimdo.ModelVBAR(pages * page, backend.device, page)
        alloc = vbar.alloc(pages * page)
        assert aimdo.vbar_fault(alloc) is not None
        aimdo.vbar_unpin(alloc)
        return vbar

    return make


def test_a_vbar_reserves_addresses_and_no_memory(backend, ledger):
    size = 2 * backend.memory()[1]
    vbar = aimdo.ModelVBAR(size, backend.device)
    assert (vbar.offset, vbar.max_size, vbar.loaded_size()) == (0, size, 0)
    assert vbar.get_nr_pages() == vbar.get_watermark() == -(-size // (32 << 20))
    assert vbar.alloc(1) == (vbar, vbar.base_addr, 1)
    assert vbar.alloc(size - 512) == (vbar, vbar.base_addr + 512, size - 512)
    with pytest.raises(MemoryError):
        vbar.alloc(1)
    assert vbar.fault(vbar.base_addr, size) is None
    assert ledger.count("map") == 0


def test_misuse_is_refused_and_changes_nothing(backend, filled, page):
    vbar = filled(2)
    vbar.fault(vbar.base_addr, 1)
    for misuse, message in [
        (lambda: vbar.unpin(vbar.base_addr, 2 * page), "not pinned"),
        (lambda: vbar.fault(vbar.base_addr - 1, 1), "outside"),
        (lambda: vbar.fault(vbar.base_addr + page, page + 1), "outside"),
        (lambda: vbar.alloc(-1), "cannot allocate"),
        (lambda: aimdo.ModelVBAR(-1, backend.device), "negative"),
        (lambda: aimdo.ModelVBAR(page, backend.device, page + 1), "multiple"),
    ]:
        with pytest.raises(ValueError, match=message):
            misuse()
        assert vbar.get_residency() == [3, 1]
    vbar.close()
    vbar.close()
    with pytest.raises(ValueError, match="closed"):
        vbar.fault(vbar.base_addr, 1)


def test_no_signature_equals_none():
    assert not aimdo.vbar_signature_compare(None, None)
    assert not aimdo.vbar_signature_compare((1,), None)


def test_floors_hold_until_they_are_reset(filled, page):
    vbar = filled(4)
    vbar.set_watermark_limit(page + 1)
    assert vbar.free_memory(1 << 60) == 2 * page
    aimdo.vbars_reset_watermark_limits()
    assert vbar.free_memory(1 << 60, "test") == 2 * page
    assert vbar.evicted_pages == 4
    assert vbar.recent_evictions()[-1][1:] == (2 * page, "test")


def test_a_higher_tier_outranks_a_newer_vbar(backend, filled, page):
    aimdo.set_device_budget(backend.device, 2 * page)
    high = filled(2)
    high.set_tier(1)
    newer = aimdo.ModelVBAR(page, backend.device, page)
    assert newer.fault(newer.base_addr, 1) is None
    high.set_tier(0)
    assert newer.fault(newer.base_addr, 1) is not None
    assert high.get_residency() == [1, 0]


def test_memory_taken_by_another_program_at_the_last_moment_is_made_up_by_eviction(
    backend, ledger, filled, page
):
    old = filled(2)
    new = aimdo.ModelVBAR(3 * page, backend.device, page)

    def only_two_pages_fit(call):
        if call == "map" and ledger.count("map") == 2:
            raise aimdo.OutOfDeviceMemory(call, 2, "full")

    ledger.before = only_two_pages_fit
    assert new.fault(new.base_addr, page) is not None
    assert old.get_residency() == [1, 0]
    assert new.fault(new.base_addr, 3 * page) is None
    assert new.get_residency() == [3, 0, 0]


@pytest.mark.gpu
def test_eviction_waits_for_work_on_a_side_stream():
    backend = aimdo.get_backend(0)
    vbar = aimdo.ModelVBAR(aimdo.PAGE_SIZE, 0)
    alloc = vbar.alloc(aimdo.PAGE_SIZE)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        aimdo.vbar_fault(alloc)
        aimdo.aimdo_to_tensor(alloc, 0).fill_(7)
        for _ in range(100):
            hold_up(backend, backend.current_stream())
        seen = snapshot(backend, *alloc[1:])
        aimdo.vbar_unpin(alloc)
    assert vbar.free_memory(1) == aimdo.PAGE_SIZE
    assert side.query()
    assert bool((seen == 7).all())


def test_threads_may_share_a_device(device):
    backend = aimdo.get_backend(device)
    page, wrong = small_page(backend), []

    def work(byte):
        vbar = aimdo.ModelVBAR(3 * page, device, page)
        alloc, known = vbar.alloc(3 * page), None
        for _ in range(100):
            vbar.prioritize()
            if (signature := aimdo.vbar_fault(alloc)) is not None:
                if not aimdo.vbar_signature_compare(signature, known):
                    backend.fill(alloc[1], byte, alloc[2], backend.current_stream())
                known, seen = signature, snapshot(backend, *alloc[1:])
                aimdo.vbar_unpin(alloc)
                finish(backend)
                wrong.append(bool((seen != byte).any()))
        vbar.close()

    aimdo.set_device_budget(device, 7 * page)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(1, 5)))
    assert len(wrong) >= 100 and not any(wrong)
    assert aimdo.vbars_analyze(device) == 0


def test_5000_vbars_come_and_go_without_a_trace(device):
    backend, process = aimdo.get_backend(device), psutil.Process()
    page = small_page(backend)

    def cycle(count):
        for turn in range(count):
            vbar = aimdo.ModelVBAR(512 * page, device, page)
            alloc = vbar.alloc(page)
            aimdo.vbar_fault(alloc)
            backend.fill(alloc[1], 1, page, backend.current_stream())
            if turn % 2:  # the others are dropped, pinned as they are
                vbar.close()

    cycle(50)
    gc.collect()
    ram, free, objects = process.memory_info(), backend.memory()[0], len(gc.get_objects())
    cycle(5000)
    gc.collect()
    assert aimdo.vbars_analyze(device) == 0
    # Each bound is a tenth, or less, of what a leak in every cycle would come to.
    assert len(gc.get_objects()) - objects < 500
    assert process.memory_info().rss - ram.rss < 500 * page
    assert process.memory_info().vms - ram.vms < 100 * 512 * page
    assert device.type == "cpu" or free - backend.memory()[0] < 500 * page


@pytest.mark.skipif(sys.platform == "win32", reason="probes with a POSIX pipe")
def test_an_absent_host_page_cannot_be_read():
    """So on the CPU, as on a GPU, use after eviction is a crash and never a wrong picture."""
    vbar = aimdo.ModelVBAR(1, "cpu")
    alloc = vbar.alloc(1)
    first_byte = (ctypes.c_char * 1).from_address(alloc[1])
    reading, writing = os.pipe()  # the kernel reports a bad address where the process would crash
    with open(reading, "rb"), open(writing, "wb", buffering=0) as pipe:
        aimdo.vbar_fault(alloc)
        assert pipe.write(first_byte) == 1
        aimdo.vbar_unpin(alloc)
        vbar.free_memory(1)
        with pytest.raises(OSError, match="Bad address"):
            pipe.write(first_byte)
