"""The pager's side of replay: a step's copies and reads can be repeated until `address_version` changes.

A list of those calls stands for the graph. Capturing a real one needs CUDA, and is in tests/runtime.
"""

import contextlib
import functools

import pytest

from paged_quant.tests.aimdo.support import small_page, snapshot
from paged_quant.tests.aimdo.test_pager import Model

ORDER = list(range(20))
pytestmark = pytest.mark.parametrize("backend", ["queued"], indirect=True)


def model_with_a_known_order(backend, folder, resident_bytes, **options):
    model = Model(backend, folder, [[small_page(backend) * (1 + index % 3)] for index in ORDER], **options)
    assert not model.pager.graphs.can_capture()
    for _ in range(3):
        model.step(resident_bytes, ORDER)
        model.pager.ram.wait()
    return model


def capture(model, resident_bytes, monkeypatch):
    pager = model.pager
    pager.begin(resident_bytes)
    assert pager.graphs.can_capture()
    with pager.graphs.replayed():
        calls = record(model, ORDER, pager.graphs.captured(), monkeypatch)
    pager.end()
    return calls, pager.address_version


def record(model, blocks, capturing, monkeypatch):
    pager, backend, calls = model.pager, model.backend, []
    copy = backend.copy_to_device

    def note_copy(target, source, size, _stream):
        calls.append(functools.partial(copy, target, source, size, backend.current_stream()))

    def read(block, address):
        ((_, extent),) = block.parts
        model.reads.append((block.name, extent, snapshot(backend, address, extent.size)))

    with monkeypatch.context() as patch:
        patch.setattr(backend, "copy_to_device", note_copy)
        with capturing:
            for index in blocks:
                calls.append(functools.partial(read, pager.blocks[index], pager.acquire(index)))
                pager.release()
    return calls


def replay_if_valid(model, resident_bytes, calls, version):
    model.pager.begin(resident_bytes, prefetch=False)
    is_valid = model.pager.address_version == version
    if is_valid:
        with model.pager.graphs.replayed():
            for call in calls:
                call()
    model.pager.end()
    return is_valid


@pytest.mark.parametrize("pages", [0, 15, 100])
def test_replayed_steps_read_the_right_bytes_between_eager_ones(backend, tmp_path, monkeypatch, pages):
    resident_bytes = pages * small_page(backend)
    with model_with_a_known_order(backend, tmp_path, resident_bytes) as model:
        graph, meter = capture(model, resident_bytes, monkeypatch), model.pager.meter
        copied = sum(call.args[2] for call in graph[0] if len(call.args) == 4)
        assert copied >= model.pager.total_bytes - resident_bytes
        for _ in range(2):
            before = meter.bytes_streamed
            assert replay_if_valid(model, resident_bytes, *graph)
            assert meter.bytes_streamed - before == copied
            model.step(resident_bytes, ORDER)


@pytest.mark.parametrize("pages", [0, 15])
def test_a_replayed_part_shares_the_ring_with_the_blocks_that_follow_it(
    backend, tmp_path, monkeypatch, pages
):
    """As a token's layers do with its vocabulary. Each round copies each streamed block once."""
    resident_bytes, part, following = pages * small_page(backend), ORDER[:14], ORDER[14:]
    with model_with_a_known_order(backend, tmp_path, resident_bytes) as model:
        pager = model.pager
        pager.begin(resident_bytes)
        for index in ORDER:
            model.use(index)
        assert pager.graphs.can_capture(part)
        calls = record(model, part, pager.graphs.captured_part(part, contextlib.nullcontext()), monkeypatch)
        before, version = pager.meter.bytes_streamed, pager.address_version
        for _ in range(3):
            pager.graphs.replay_part(part, lambda: [call() for call in calls], following)
            for index in following:
                model.use(index)
            assert pager.course.trace == following
        streamed = sum(pager.blocks[index].size for index in ORDER if not pager.is_resident(index))
        assert pager.meter.bytes_streamed - before == 3 * streamed > 0
        pager.end()
        assert pager.address_version == version
        model.step(resident_bytes, ORDER)


MOVES = {
    "a lower watermark": lambda model: model.step(model.page, ORDER),
    "pages taken by another": lambda model: model.pager.vbar.set_watermark(0),
    "the ring freed": lambda model: model.pager.drop_staging(),
    "the RAM unlocked": lambda model: model.pager.ram.unlock(),
}


@pytest.mark.parametrize("move", MOVES)
def test_whatever_moves_an_address_ends_the_replay(backend, tmp_path, monkeypatch, move):
    resident_bytes = 15 * small_page(backend)
    with model_with_a_known_order(backend, tmp_path, resident_bytes) as model:
        graph = capture(model, resident_bytes, monkeypatch)
        MOVES[move](model)
        assert not replay_if_valid(model, resident_bytes, *graph)


def test_a_step_that_reads_from_the_disk_cannot_be_captured(backend, tmp_path):
    with model_with_a_known_order(backend, tmp_path, 0, lock_limit=0, in_files=True) as model:
        assert not model.pager.graphs.can_capture()
