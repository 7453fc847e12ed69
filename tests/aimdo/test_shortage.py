"""What the RAM thread does when a plan cannot be carried out."""

import threading

import pytest

from paged_quant import aimdo
from paged_quant.aimdo import ram
from paged_quant.aimdo.backends import file_calls, machine
from paged_quant.aimdo.ram import fetcher
from paged_quant.quant import MappedFile
from paged_quant.tests.aimdo.support import small_page
from paged_quant.tests.aimdo.test_pager import PLENTY, Model
from paged_quant.tests.aimdo.turns import BLOCKS, extents, in_ram, tiers, until, work

pytestmark = pytest.mark.usefixtures("collecting")


def build(backend, folder, budget):
    return Model(backend, folder, [[small_page(backend)]] * BLOCKS, budget=budget, in_files=True)


def test_pins_that_the_driver_refuses_are_left_to_the_application(backend, ledger, tmp_path):
    def refuse(call):
        if call == "lock":
            raise aimdo.DriverError(call, 999, "INJECTED")

    budget, ledger.before = aimdo.LockBudget(PLENTY), refuse
    with build(backend, tmp_path, budget) as model:
        work(model, 0)
        assert budget.used == 0


def test_copies_stop_when_the_ram_that_they_were_given_has_gone(
    backend, ledger, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(backend, "locks_files", False)
    budget = aimdo.LockBudget(PLENTY)
    room = budget.measure()
    monkeypatch.setattr(budget, "measure", lambda: room)
    monkeypatch.setattr(machine, "system_ram", lambda: (budget.kept_free() // 4, PLENTY))
    with build(backend, tmp_path, budget) as model:
        assert work(model, 0).ram_bytes == budget.copied == budget.used == 0
    assert "the machine has run short" in caplog.text


def test_a_watch_that_failed_says_so_once_and_starts_again(backend, ledger, tmp_path, monkeypatch, caplog):
    budget = aimdo.LockBudget(PLENTY)
    with build(backend, tmp_path, budget) as model:
        work(model, 0)
        monkeypatch.setattr(budget, "pins", lambda: 1 // 0)
        until(lambda: "could not give back" in caplog.text)
        monkeypatch.setattr(budget, "pins", lambda: PLENTY)
        work(model, 0)
        monkeypatch.setattr(budget, "pins", lambda: model.page)
        until(lambda: budget.used == model.page)
    assert caplog.text.count("could not give back") == 1


def test_only_the_files_own_pages_count_as_locked_in_files(backend, ledger, tmp_path):
    page = small_page(backend)
    # Every fifth block has no file, and an extent of a few bytes is always copied.
    with Model(backend, tmp_path, [[page, 64]] * 5) as model:
        model.step(0, range(5))
        model.pager.ram.wait()
        assert model.pager.ram.locked_in_files == 4 * page * backend.locks_files
        model.pager.ram.unlock()
        assert model.pager.ram.locked_in_files == 0


def test_a_file_is_read_ahead_only_into_the_ram_that_the_working_model_leaves(
    backend, ledger, tmp_path, monkeypatch
):
    page, reads, real = small_page(backend), [], file_calls.read
    monkeypatch.setattr(ram.file_ahead, "_PART", page)
    monkeypatch.setattr(file_calls, "shows_cache", lambda _: False)
    budget = aimdo.LockBudget(PLENTY, ram=(BLOCKS + 3) * page)
    (tmp_path / "next").write_bytes(bytes(8 * page))
    file = MappedFile(tmp_path / "next")
    with build(backend, tmp_path, budget) as model:
        ahead = aimdo.FileAhead(file, file.address, file.size, budget)

        def read(handle, target, position, size):
            if handle == aimdo.files.reads_of(file)._cached:
                reads.append((position, threading.current_thread() is threading.main_thread()))
            return real(handle, target, position, size)

        monkeypatch.setattr(file_calls, "read", read)
        assert work(model, 0).ram_bytes == BLOCKS * page
        ram.wait(budget)
        ahead.close()
        assert reads == [(index * page, False) for index in range(3)] and budget.used == BLOCKS * page


def test_a_short_machine_keeps_several_reads_ahead_in_flight(
    backend, ledger, tmp_path, unseen_cache, monkeypatch
):
    together, real = threading.Barrier(fetcher._MOST_THREADS, timeout=30), aimdo.Extent.read
    with build(backend, tmp_path, aimdo.LockBudget(0, ram=8 * small_page(backend))) as model:
        with monkeypatch.context() as patch:
            patch.setattr(aimdo.Extent, "read", lambda *call: (together.wait(), real(*call)))
            model.pager.lock_sources(0)
            model.pager.ram.wait()
        assert together.parties > 1 and in_ram(model) == 8
        work(model, 0)


def test_the_disk_goes_on_while_what_it_has_brought_is_locked(backend, ledger, tmp_path, unseen_cache):
    if not backend.locks_files:
        pytest.skip("this driver locks no file in place")
    go_on = threading.Event()
    ledger.before = lambda call: call == "lock" and go_on.wait(60)
    with build(backend, tmp_path, aimdo.LockBudget(PLENTY, ram=8 * small_page(backend))) as model:
        model.pager.lock_sources(0)
        try:
            until(lambda: sum(extent.was_cached for extent in extents(model)) == 8)
            assert model.pager.ram.locked_bytes == 0
        finally:
            go_on.set()
        work(model, 0)


@pytest.mark.parametrize(("streamed", "given_ram"), [(2, 4), (6, 6), (BLOCKS, 8)])
def test_only_what_every_step_reads_takes_the_last_of_the_ram(
    backend, ledger, tmp_path, unseen_cache, monkeypatch, streamed, given_ram
):
    page = small_page(backend)
    monkeypatch.setattr(ram.budget, "MARGIN", 6 * page)
    monkeypatch.setattr(machine, "system_ram", lambda: (10 * page, PLENTY))
    with build(backend, tmp_path, aimdo.LockBudget(0)) as model:
        work(model, BLOCKS - streamed)
        assert BLOCKS - tiers(model)[2] == given_ram
