"""A float weight is cast, and takes its LoRAs, once for each copy. No reader sees the wrong form of it."""

import random

import pytest
import torch
from torch.nn import functional

from paged_quant import aimdo, quant, runtime
from paged_quant.runtime import LayerPatch, Limits, LowRankBranch, PagedLayer

PAGE, WIDTH, HALF = 2 << 20, 512, torch.float16
STORED = [torch.bfloat16, torch.float16, torch.float32]


def noise(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


UP, DOWN = noise(WIDTH, 8, seed=100) / 3, noise(8, WIDTH, seed=101) / WIDTH**0.5


class Stack:
    """Eight square layers, of which one page holds a few."""

    def __init__(self, device, stored, **options):
        self.weights = [(noise(WIDTH, WIDTH, seed=i) / WIDTH**0.5).to(stored) for i in range(8)]
        self.bias = noise(WIDTH, seed=50).to(stored)
        self.layers = [
            PagedLayer(f"layer{i}", quant.PackedWeight.plain(weight), self.bias, "linear")
            for i, weight in enumerate(self.weights)
        ]
        self.model = runtime.PagedModel("stack", self.layers, device, HALF, page_size=PAGE, **options)
        self.x, self.strength = noise(20, WIDTH, seed=60).to(device), 0.0

    def patch(self, strength):
        self.strength = strength
        for layer in self.layers:
            layer.set_patch(LayerPatch((LowRankBranch(UP, DOWN, strength),)) if strength else None)

    def weight(self, index):
        return self.weights[index].float() + self.strength * UP @ DOWN

    def forward(self, x, order=range(8)):
        return torch.stack([self.layers[index].linear(x) for index in order])

    def step(self, dtype=HALF, order=range(8)):
        return self.model.run(lambda: self.forward(self.x.to(dtype), order))

    def expected(self, order=range(8)):
        return torch.stack(
            [functional.linear(self.x.cpu(), self.weight(i), self.bias.float()) for i in order]
        )


@pytest.fixture
def stack(device):
    stacks = []
    yield lambda stored, **options: stacks.append(Stack(device, stored, **options)) or stacks[-1]
    for each in stacks:
        each.model.close()


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize("strength", [0.0, 0.7])
def test_a_resident_weight_is_used_where_it_lies_and_has_a_streamed_ones_bits(stack, error, stored, strength):
    own = stack(stored)
    own.patch(strength)
    first, loaded = own.step(), own.model.stats()["bytes_loaded"]
    assert error(first, own.expected()) < 2e-3
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as trace:
        assert torch.equal(own.step(), first)
    on_weights = {event.name for event in trace.events() if [WIDTH, WIDTH] in event.input_shapes[:1]}
    assert not on_weights & {"aten::copy_", "aten::addmm", "aten::addmm_"}
    assert own.model.stats()["bytes_loaded"] == loaded
    for cap in (PAGE, 0, None):
        own.model.set_limits(Limits(cap))
        assert torch.equal(own.step(), first)


@pytest.mark.parametrize("stored", STORED)
def test_a_patch_that_keeps_changing_refills_no_page_and_gives_the_same_bits(stack, stored):
    own, steady = stack(stored), {}
    for strength in (0.3, 0.7):
        own.patch(strength)
        own.model.prioritize()
        steady[strength] = own.step()
    loaded = []
    for strength in (0.3, 0.7, 0.3):
        own.patch(strength)
        assert torch.equal(own.step(), steady[strength])
        loaded.append(own.model.stats()["bytes_loaded"])
    assert len(set(loaded)) == 1


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize("seed", range(3))
def test_any_history_gives_the_patched_weights_result(stack, device, error, stored, seed):
    own, chance = stack(stored, verify=True), random.Random(seed)
    orders = [range(8), [0, 1, 2, 1, 2, 1, 2, 3, 7], [7, 3, 0], [5, 5, 6, 4, 0, 1, 2, 3]]
    for _ in range(60):
        event = chance.choice(["patch", "turn", "cap", "read", "release", "step", "step", "step"])
        if event == "patch":
            own.patch(chance.choice([0.0, 0.5, -1.0]))
        elif event == "turn":
            own.model.prioritize()
        elif event == "cap":
            own.model.set_limits(Limits(chance.choice([None, PAGE, 0])))
        elif event == "release":
            own.model.release()
        elif event == "read":
            index, dtype = chance.randrange(8), chance.choice(STORED)
            limit = 1e-6 if dtype is torch.float32 else 4e-3
            assert error(own.layers[index].decoded(device, dtype), own.weight(index)) < limit
        else:
            dtype, order = chance.choice([HALF, HALF, torch.bfloat16, torch.float32]), chance.choice(orders)
            assert error(own.step(dtype, order), own.expected(order)) < 1e-2


def test_a_fold_errs_no_more_than_adding_a_rounded_change_as_stock_does(stack, device, error):
    own = stack(torch.bfloat16)
    up, down, layer = UP.bfloat16().float() / 4, DOWN.bfloat16().float(), own.layers[0]
    layer.bias = None
    layer.set_patch(LayerPatch((LowRankBranch(up, down, 0.5),)))
    folded = own.model.run(lambda: layer.linear(torch.eye(WIDTH, dtype=HALF, device=device))).t()
    exact = own.weights[0].float() + 0.5 * up @ down
    # On a GPU the two tie, but for the order of their sums.
    assert error(folded, exact) <= 1.0001 * error(own.weights[0].half() + 0.5 * (up @ down).half(), exact)


def test_both_folds_give_the_same_bits_under_another_types_autocast(stack, device):
    own = stack(torch.bfloat16)
    own.patch(0.7)
    with torch.autocast(device.type, torch.bfloat16):
        steady = own.step()
        own.patch(0.7)
        assert own.model.patches_vary and torch.equal(own.step(), steady)


def test_a_capture_may_not_edit_a_page(stack, device):
    own = stack(torch.bfloat16)
    own.patch(0.7)
    clean, pager = own.step(), own.model.pager
    refused = pytest.raises(RuntimeError, match="layer3 is used in two forms")
    with own.model.step(), pager.graphs.replayed(), pager.graphs.captured(), refused:
        own.layers[3].decoded(device, torch.float32)
    assert torch.equal(own.step(), clean)


def test_an_edit_that_fails_midway_is_not_made_twice(stack, monkeypatch):
    own = stack(torch.bfloat16)
    own.patch(0.7)
    clean = own.step()
    own.model.release()
    own.model.prioritize()
    fold, failures = torch.Tensor.addmm_, [torch.OutOfMemoryError("out of memory")]

    def fold_and_fail_once(*args):
        fold(*args)
        if failures:
            raise failures.pop()

    monkeypatch.setattr(torch.Tensor, "addmm_", fold_and_fail_once)
    monkeypatch.setattr(own.model, "relieve", lambda: None)  # the page stays, with what was done to it
    assert torch.equal(own.step(), clean) and not failures


def test_verify_mode_finds_an_altered_byte_in_an_edited_page(stack, device):
    own = stack(torch.bfloat16, verify=True)
    clean = own.step()
    aimdo.get_tensor_from_raw_ptr(own.model.pager.vbar.base_addr, 1, device).add_(1)
    with pytest.raises(aimdo.CorruptPage):
        own.step()
    assert torch.equal(own.step(), clean)


def test_a_step_makes_no_bias_between_its_layers(stack, monkeypatch):
    own = stack(torch.bfloat16)
    with own.model.step():
        monkeypatch.delattr(runtime.layer_state.LayerState, "_decoded_bias")
        assert own.forward(own.x.half()).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda", 0)])
@pytest.mark.parametrize("cap", [None, PAGE])
def test_a_graph_is_not_replayed_on_pages_that_a_reader_has_put_back(stack, device, cap):
    own = stack(torch.bfloat16)
    own.patch(0.7)
    own.model.set_limits(Limits(cap))
    clean, x = own.step(), own.x.half()
    own.model.pager.ram.wait()
    own.model.set_replay(True)
    for _ in range(2):
        replays = own.model.stats()["replay"]["replays"]
        for _ in range(6):
            assert torch.equal(own.model.run(lambda: own.model.call_or_replay(own.forward, x)), clean)
        assert own.model.stats()["replay"]["replays"] > replays
        for layer in own.layers:
            layer.decoded(device, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda", 0)])
def test_graphs_go_with_the_bindings_whose_tensors_they_read(stack, device):
    own = stack(torch.bfloat16)
    own.step()
    own.patch(0.7)
    clean = own.step(torch.float32)
    own.model.set_replay(True)
    for _ in range(4):
        assert torch.equal(own.model.run(lambda: own.model.call_or_replay(own.forward, own.x)), clean)
    assert own.model.replayer.graphs
    own.model.prioritize()
    assert not own.model.replayer.graphs
