"""A prelude is copied ahead in an order of its own, and the steps go on as if it had not been."""

import pytest

from paged_quant.aimdo.policy.ram import Need
from paged_quant.aimdo.prefetch import Prefetcher
from paged_quant.tests.aimdo.support import hold_up
from paged_quant.tests.aimdo.test_pager import Model

# As in LTX, whose two connectors are declared in one order and run in the other.
PRELUDE = [*range(30, 50), *range(10, 30)]
STEP = [*range(10), *range(50, 70)]


@pytest.fixture
def model(backend, ledger, tmp_path, page):
    with Model(backend, tmp_path, [[page]] * 70, in_files=True) as model:
        model.pager.lock_sources(0)
        model.pager.ram.wait()
        yield model


@pytest.fixture
def unforeseen(monkeypatch):
    """The blocks whose copy was queued only when they were asked for."""
    blocks, demand = [], Prefetcher._demand
    monkeypatch.setattr(Prefetcher, "_demand", lambda own, block: blocks.append(block) or demand(own, block))
    return blocks


def prelude(model, resident_bytes, order=PRELUDE, slow=None, resize_at=None):
    pager = model.pager
    try:
        pager.begin(resident_bytes, prefetch=False, timed=False)
        pager.course.expect_prelude()
        for index in order:
            if index == resize_at:
                pager.resize(0, "out of memory")
            if slow is not None:
                hold_up(model.backend, slow)
            model.use(index)
    finally:
        pager.end()


def test_the_first_prelude_is_followed_through_its_jumps(model, unforeseen):
    prelude(model, 0)
    assert unforeseen == [30, 10]


@pytest.mark.parametrize("slow", ["copy_stream", "current_stream"])
def test_later_preludes_copy_each_block_once_and_ahead(model, backend, page, unforeseen, slow):
    slow = backend.copy_stream if slow == "copy_stream" else backend.current_stream()
    prelude(model, 0, slow=slow)
    unforeseen.clear()
    for _ in range(2):
        model.step(0, STEP, slow)
        unforeseen.clear()
        before = model.pager.meter.bytes_streamed
        prelude(model, 0, slow=slow)
        assert model.pager.meter.bytes_streamed - before == len(PRELUDE) * page
        assert unforeseen == []
    model.step(0, STEP, slow)
    assert unforeseen == []


def test_a_prelude_moves_nothing_that_a_graph_reads(model, page):
    pager = model.pager
    prelude(model, 20 * page)
    for _ in range(3):
        model.step(20 * page, STEP)
    pager.ram.wait()

    def state():
        ring = pager._prefetcher.ring, list(pager._prefetcher._ring_offsets)
        return pager.address_version, pager.layout_version, pager.graphs.can_capture(), ring

    before = state()
    prelude(model, 20 * page)
    assert state() == before and pager.graphs.can_capture()


def test_the_steps_come_first_for_ram(model):
    prelude(model, 0)
    model.step(0, STEP)
    needs = {holding.extent: holding.need for holding in model.pager._uses()}
    for order, need in ((STEP, Need.STREAMED), (PRELUDE, Need.TO_FILL)):
        assert {needs[model.pager.blocks[index].parts[0][1]] for index in order} == {need}


def test_a_prelude_that_loses_its_pages_goes_on_copying_ahead(model, page, unforeseen):
    prelude(model, 35 * page)
    unforeseen.clear()
    prelude(model, 35 * page, resize_at=PRELUDE[20])
    assert unforeseen == [PRELUDE[20]]


def test_a_detour_goes_on_from_where_it_was_when_the_pages_change(model, page):
    pager = model.pager
    pager.begin(35 * page, prefetch=False)
    pager.course.detour(PRELUDE)
    for index in PRELUDE[:5]:
        model.use(index)
    pager.resize(0, "out of memory")
    before = pager.meter.bytes_streamed
    for index in PRELUDE[5:]:
        model.use(index)
    pager.end(learn=False)
    assert pager.meter.bytes_streamed - before == (len(PRELUDE) - 5) * page


def test_a_prelude_may_come_after_steps_and_differ_from_the_last(model, page, unforeseen):
    model.step(70 * page, STEP)
    for resident_bytes, order in [
        (70 * page, PRELUDE[:9]),
        (0, PRELUDE),
        (9 * page, STEP[::-1]),
        (0, PRELUDE),
    ]:
        prelude(model, resident_bytes, order)
    unforeseen.clear()
    model.step(0, STEP)
    assert unforeseen == []
