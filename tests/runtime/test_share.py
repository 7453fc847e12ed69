"""The automatic watermark on a card whose size the test sets. The pages are real, and never touched."""

import pytest
import torch

from paged_quant import aimdo, quant, runtime
from paged_quant.runtime import budget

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


@pytest.mark.parametrize(("foreign", "steps_on_the_estimate"), [(False, 1), (True, 4)])
def test_a_generous_estimate_holds_the_pages_back_only_until_it_is_measured(
    step, monkeypatch, foreign, steps_on_the_estimate
):
    """The host's own allocator is not measured, so there the room has to last as ever."""
    monkeypatch.setattr(budget, "_keeps_cache", lambda _: True)
    monkeypatch.setattr(budget, "torch_memory", lambda _: (0, 0))
    monkeypatch.setattr(runtime.Surroundings, "allocates_activations", lambda _: foreign)
    resident = [step(2048 * MIB, activations=1024 * MIB) for _ in range(6)]
    assert resident[-1] == resident[0] + 1024 * MIB
    assert resident.count(resident[0]) == steps_on_the_estimate


@pytest.mark.parametrize(
    ("card", "waver"), [(TOTAL + HEADROOM + 10 * MIB, 20 * MIB), (2048 * MIB, 400 * MIB)]
)
def test_wavering_free_memory_does_not_move_the_pages(step, card, waver):
    resident = [step(card - waver * (index % 2)) for index in range(12)]
    assert len(set(resident[1:])) == 1
