"""One thread locks and unlocks, and never under a step that has not asked it to."""

import gc
import random
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from paged_quant import aimdo
from paged_quant.aimdo import ram
from paged_quant.aimdo.backends import file_calls
from paged_quant.aimdo.backends.host import HostBackend
from paged_quant.aimdo.ram.fetcher import Fetcher
from paged_quant.aimdo.workers import RAM
from paged_quant.tests.aimdo.support import finish
from paged_quant.tests.aimdo.test_pager import PLENTY
from paged_quant.tests.aimdo.turns import BLOCKS, tiers, until, work

pytestmark = pytest.mark.usefixtures("collecting")


def test_pagers_may_be_collected_inside_any_call_of_the_ram_thread(build, backend, ledger, page, locking):
    budget, doomed, threads = aimdo.LockBudget(2 * BLOCKS * page), [], set()

    def drop_one(call):
        if call in ("lock", "unlock", "fence"):
            threads.add((call, threading.current_thread().name))
            if doomed and threading.current_thread().name == RAM:
                doomed.pop()
                gc.collect()

    with build(budget) as model:
        for round in range(4):
            others = [build(budget, f"{round}-{index}") for index in range(3)]
            for other in others:
                work(other, 0, steps=1)
                other.pager.cycle = other.pager
            finish(backend)
            doomed += [vars(other).pop("pager") for other in others]
            ledger.before = drop_one
            work(model, 0, steps=1)
            model.pager.ram.unlock()
            ledger.before = lambda call: None
            assert not doomed
    assert {name for call, name in threads if call != "fence"} == {RAM}


def test_a_pager_that_closes_during_anothers_step_is_unlocked_after_it(build, ledger, page):
    """That step may be recording a graph, which a wait for a stream would ruin."""
    budget, calls = aimdo.LockBudget(PLENTY), []
    with build(budget, "first") as first, build(budget, "second") as second:
        work(second, 0)
        work(first, 0)
        first.pager.begin(0)
        ledger.before = calls.append
        second.pager.ram.close()
        ram.wait(budget)
        assert not calls and budget.used == 2 * BLOCKS * page
        first.pager.end()
        until(lambda: budget.used == BLOCKS * page)


@pytest.mark.parametrize("backend", ["queued"], indirect=True)
@pytest.mark.parametrize("asker", ["an unloading", "another device's step"])
def test_nobody_waits_for_a_stream_while_a_graph_is_recorded(build, ledger, page, monkeypatch, asker):
    budget, calls = aimdo.LockBudget(PLENTY), []
    with build(budget, "recorded") as recorded, build(budget, "idle") as idle:
        work(idle, 0)
        work(recorded, 0)
        elsewhere = ram.RamClient(HostBackend(), budget, [])
        ask = {"an unloading": idle.pager.ram.unlock, "another device's step": lambda: elsewhere.share([])}
        recorded.pager.begin(0, prefetch=False)
        monkeypatch.setattr(budget, "pins", lambda: BLOCKS * page)
        with recorded.pager.graphs.captured():
            ledger.before, held = calls.append, idle.pager.ram.locked_bytes
            ask[asker]()
            assert "fence" not in calls and idle.pager.ram.locked_bytes == held
        ask[asker]()
        assert held and "fence" in calls and not idle.pager.ram.locked_bytes
        recorded.pager.end(learn=False)
        elsewhere.close()


def test_neither_a_step_nor_an_unlocking_waits_for_a_read_ahead(build, unseen_cache, locking, monkeypatch):
    budget, began, go_on, real = (
        aimdo.LockBudget(PLENTY),
        threading.Event(),
        threading.Event(),
        file_calls.read,
    )

    def read(*call):
        if threading.current_thread().name == aimdo.workers.FETCHING:
            began.set()
            go_on.wait()
        return real(*call)

    monkeypatch.setattr(file_calls, "read", read)
    monkeypatch.setattr(aimdo.backends.address_space, "populate", lambda *_: False)
    with build(budget) as model:
        try:
            model.pager.lock_sources(0)
            began.wait()
            model.step(0, range(BLOCKS))
            model.pager.ram.unlock()
            assert budget.used == 0
        finally:
            go_on.set()
        ram.wait(budget)
        assert budget.used == budget.copied == model.pager.ram.locked_bytes == 0


def test_one_refusal_to_lock_a_file_in_place_turns_the_rest_into_copies(build, backend, ledger, page):
    if not backend.locks_files:
        pytest.skip("this driver locks no file in place")
    budget, locks = aimdo.LockBudget(PLENTY), []

    def refuse_the_first(call):
        if call == "lock":
            locks.append(call)
            if len(locks) == 1:
                raise aimdo.DriverError(call, 801, "INJECTED")

    ledger.before = refuse_the_first
    with build(budget) as model:
        model.pager.lock_sources(4 * page)
        ram.wait(budget)
        assert (len(locks), budget.used, budget.copied) == (1 + 8, 8 * page, 8 * page)
        work(model, 4)


def test_a_plan_right_after_a_refusal_keeps_the_copies_that_it_called_for(
    build, backend, ledger, page, monkeypatch
):
    if not backend.locks_files:
        pytest.skip("this driver locks no file in place")
    budget, refusals = aimdo.LockBudget(PLENTY), []

    def bring_all_at_once(fetcher):
        while fetcher._do_one(fetcher.orders):
            pass

    def plan_again():
        monkeypatch.setattr(Fetcher, "start", bring_all_at_once)
        model.pager.lock_sources()

    def refuse_the_first(call):
        if call == "lock" and not refusals:
            refusals.append(call)
            # No helper has begun a copy when the next plan is made.
            monkeypatch.setattr(Fetcher, "start", lambda fetcher: None)
            ram.thread.post(plan_again)
            raise aimdo.DriverError(call, 801, "INJECTED")

    monkeypatch.setattr(Fetcher, "start", bring_all_at_once)
    ledger.before = refuse_the_first
    with build(budget) as model:
        model.pager.lock_sources(4 * page)
        ram.wait(budget)
        assert model.pager.ram.locked_bytes == budget.used == 8 * page
        work(model, 4)


@pytest.mark.parametrize("seed", range(3))
def test_bytes_stay_right_while_another_thread_keeps_taking_the_ram(build, page, locking, monkeypatch, seed):
    budget, chance, done = aimdo.LockBudget(PLENTY), random.Random(seed), threading.Event()
    monkeypatch.setattr(budget, "pins", lambda: chance.randrange(2 * BLOCKS) * page)

    def disturb():
        while not done.wait(0.001):
            chance.choice([ram.relieve, ram.unlock_all])(budget)

    with build(budget, "first") as first, build(budget, "second") as second:
        rival = threading.Thread(target=disturb)
        rival.start()
        try:
            for _ in range(20):
                for model in (first, second):
                    model.step(2 * page, range(BLOCKS))
        finally:
            done.set()
            rival.join()
        monkeypatch.setattr(budget, "pins", lambda: PLENTY)
        work(first, 0)
        assert tiers(first) == (BLOCKS, 0, 0)


_LEAVER = """
import runpy, sys, time, numpy
runpy.run_path(sys.argv[1])
from paged_quant import aimdo
data = numpy.zeros(1 << 20, numpy.uint8)
pager = aimdo.Pager([aimdo.Block("block", [aimdo.Extent(data.ctypes.data, data.size, data)])], "cpu")
pager.lock_sources(0)
pager.ram.wait()
pager.backend.unlock = lambda address: time.sleep(2) or print("unlocked", flush=True)
pager.close()
"""


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_a_program_does_not_end_in_the_middle_of_an_unlocking(backend):
    command = [sys.executable, "-c", _LEAVER, Path(__file__).parents[1] / "conftest.py"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == ["unlocked"]
