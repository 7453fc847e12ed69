"""The ring is as large as the blocks that steps really use need it to be."""

import pytest

from paged_quant.aimdo.policy import order
from paged_quant.tests.aimdo.test_pager import Model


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
