"""The automatic watermark on a card whose size the test sets. The pages are real, and never touched."""

import pytest
import torch

from paged_quant import aimdo, quant, runtime

MIB = 1 << 20
TOTAL, RING, HEADROOM = 2048 * MIB, 192 * MIB, 512 * MIB


@pytest.fixture
def step(monkeypatch):
    """Runs an empty step on a card of the given size, and returns the resident bytes."""
    weight = quant.PackedWeight.plain(torch.empty(4096, 4096, dtype=torch.bfloat16))
    layers = [runtime.PagedLayer(str(index), weight, None, "linear") for index in range(64)]
    surroundings = runtime.Surroundings()
    surroundings.lock_budget = aimdo.LockBudget(0)
    model = runtime.PagedModel("model", layers, "cpu", torch.bfloat16, surroundings=surroundings)

    def run(card, activations=0):
        monkeypatch.setattr(aimdo, "device_memory", lambda _: (card - model.held_bytes, card))
        with model.step(estimate=activations):
            return model.stats()["resident_bytes"]

    yield run
    model.close()


def test_pages_take_what_activations_headroom_and_ring_leave(step):
    left = 2048 * MIB - 300 * MIB - HEADROOM - RING
    assert left - 96 * MIB < step(2048 * MIB, activations=300 * MIB) <= left


def test_pages_give_way_at_once_and_come_back_when_the_room_lasts(step):
    assert step(4096 * MIB) == TOTAL
    assert step(1024 * MIB) == 1024 * MIB - HEADROOM - RING
    assert [step(4096 * MIB) == TOTAL for _ in range(4)] == [False, False, False, True]


@pytest.mark.parametrize(
    ("card", "waver"), [(TOTAL + HEADROOM + 10 * MIB, 20 * MIB), (2048 * MIB, 400 * MIB)]
)
def test_wavering_free_memory_does_not_move_the_pages(step, card, waver):
    resident = [step(card - waver * (index % 2)) for index in range(12)]
    assert len(set(resident[1:])) == 1
