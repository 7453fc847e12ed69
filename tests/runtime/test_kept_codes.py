"""An 8-bit weight is rewritten as int8 once for each copy. No reader sees the wrong form of it."""

import random

import pytest
import torch

from paged_quant import quant
from paged_quant.harness.packed_weights import random_weight
from paged_quant.quant.kernels import recoders
from paged_quant.quant.ops import arithmetic, twins
from paged_quant.runtime import LayerPatch, Limits, LowRankBranch, kept_codes
from paged_quant.tests.fusing.support import products
from paged_quant.tests.kernels.support import BF16, F32, assert_same_bits, normal
from paged_quant.tests.runtime import test_rewrites
from paged_quant.tests.runtime.test_merged import Adding, merge_once
from paged_quant.tests.runtime.test_rewrites import (
    PAGE,
    K,
    N,
    sparse_columns,
    with_channels,
    with_columns,
)

build = test_rewrites.build


@pytest.fixture
def rewrites(monkeypatch):
    """Gives how many whole weights have been rewritten, in scratch or in place, since it was last asked."""
    rows, twin, kernel = [], twins.quantize_rows, recoders.RowQuantizer.__call__
    monkeypatch.setattr(twins, "quantize_rows", lambda x, *a, **k: rows.append(len(x)) or twin(x, *a, **k))
    monkeypatch.setattr(recoders.RowQuantizer, "__call__", lambda *a: rows.append(a[2]) or kernel(*a))

    def since():
        count, rows[:] = rows.count(N), []
        return count

    return since


def step(model, x):
    return model.run(lambda: torch.cat([layer.linear(x) for layer in model.paged_layers]))


def copied(model):
    return sum(model.stats()[key] for key in ("bytes_loaded", "bytes_streamed"))


def holds_codes(layer):
    return layer.model.pager.edits[layer.index] is not None


@pytest.mark.parametrize(
    ("format", "capability"),
    [("float8_e4m3fn", (8, 6)), ("float8_e4m3fn", (7, 5)), ("float8_e5m2", (9, 0)), ("mxfp8", (8, 9))],
)
def test_a_resident_weight_is_rewritten_no_more_and_has_a_streamed_ones_bits(
    build, device, rewrites, format, capability
):
    if device.type == "cuda" and capability > torch.cuda.get_device_capability():
        pytest.skip("the card cannot run this kernel")
    floats = [with_columns(1 / 100, seed) for seed in range(6)]
    (model, layers), x = build(*floats, format=format, capability=capability), with_channels(100, device)
    first, fused = step(model, x), model.run(lambda: torch.cat([products([each], x)[0] for each in layers]))
    assert rewrites() == 2 * len(layers) and all(map(holds_codes, layers))
    report, before = model.stats()["rewrites"], copied(model)
    for event in (lambda: None, model.begin_run, model.unstage):
        event()
        assert_same_bits(step(model, x), first)
        assert (rewrites(), copied(model), model.stats()["rewrites"]) == (0, before, report)
    for cap in (PAGE, 0, None):
        model.set_limits(Limits(cap))
        model.begin_run()
        assert_same_bits(step(model, x), first)
        assert_same_bits(model.run(lambda: torch.cat([products([each], x)[0] for each in layers])), fused)


@pytest.mark.parametrize("extras", [(), ("row_scales", "pre_quant_scale")], ids=str)
@pytest.mark.parametrize("shape", [(264, 1040), (136, 4096)], ids=str)
def test_codes_in_place_are_those_in_scratch(device, shape, extras):
    weight, x = random_weight("float8_e4m3fn", *shape, extras=extras), normal(70, shape[1]).to(device)
    plan = quant.plan_linear(weight, BF16, device, capability=(8, 6))
    tensors = quant.balance.with_balance(
        weight, {k: t.to(device, copy=True) for k, t in weight.tensors.items()}
    )
    expected = plan.bind(tensors, None, None)(x)
    tensors[quant.ops.rewrite.SCALES_OF_CODES] = torch.empty(shape[0], device=device)
    plan.rewrite.in_place(tensors)
    assert_same_bits(plan.bind(tensors, None, None)(x), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda", 0)], ids=["cuda"])
def test_the_step_that_writes_the_codes_waits_for_the_card_only_at_its_end(build, device):
    (model, layers), x = build(with_columns(1 / 100)), with_channels(100, device)
    step(model, x)
    with model.step():
        torch.cuda.set_sync_debug_mode("error")
        try:
            layers[0].linear(x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert holds_codes(layers[0])


def test_codes_whose_scales_never_reached_ram_are_made_again(build, device, monkeypatch):
    (model, layers), x = build(with_columns(1 / 100)), with_channels(100, device)
    first = step(model, x)
    with monkeypatch.context() as patch:
        patch.setattr(model.rewrites, "end_step", lambda: None)
        step(model, x)
    assert holds_codes(layers[0])
    layers[0].guard.codes.stage(device).fill_(torch.nan)  # or the next scales might land on the same bytes
    model.unstage()
    assert_same_bits(step(model, x), first)


def test_a_streamed_weight_is_rewritten_once_for_all_its_pieces(build, device, rewrites):
    model, layers = build(with_columns(1), with_columns(1, seed=1), watermark_bytes=0)
    model.likely_loops.append(frozenset((0, 1)))
    pieces = with_channels(1, device).split(20, dim=1)

    def in_pieces():
        model.expect_loops()
        return torch.cat([layer.linear(piece) for piece in pieces for layer in layers])

    first = model.run(in_pieces)
    rewrites()
    assert_same_bits(model.run(in_pieces), first)
    assert rewrites() == len(layers)


def test_a_layer_that_a_later_run_demotes_gets_its_stored_values_back(build, device, monkeypatch):
    (model, (layer,)), (fresh, _), x = (
        build(with_columns(1)),
        build(with_columns(1)),
        with_channels(1, device),
    )
    for _ in range(2):
        in_int8 = step(model, x)
    assert holds_codes(layer)
    with monkeypatch.context() as strict:
        strict.setattr(arithmetic, "ALLOWED_RATIO", 1.05)
        model.begin_run()
        assert_same_bits(step(model, x), step(fresh, x))
    assert model.stats()["rewrites"] == fresh.stats()["rewrites"] and model.stats()["rewrites"]["failed"]
    model.begin_run()
    assert_same_bits(step(model, x), in_int8)


def test_a_weight_that_is_read_in_every_step_stops_being_put_back(build, device):
    (model, (layer,)), x = build(with_columns(1)), with_channels(1, device)
    expected, sizes = layer.weight.dequantize(F32), []
    for _ in range(5):
        model.run(lambda: [layer.linear(x) for _ in range(3)])
        assert_same_bits(layer.decoded(device, F32), expected)
        sizes.append(copied(model))
    assert len(set(sizes)) == 1


def test_a_merge_reads_the_stored_values(build, device):
    change, x, results = normal(N, K, dtype=F32, size=1e-3, seed=9), with_channels(1, device), []
    for steps in (0, 2):
        model, (layer,) = build(with_columns(1))
        for _ in range(steps):
            step(model, x)
        assert holds_codes(layer) == bool(steps)
        layer.set_patch(LayerPatch(weight=merge_once(layer, Adding(change))))
        results.append(step(model, x))
    assert_same_bits(*results)


@pytest.mark.parametrize("seed", range(3))
def test_any_history_gives_the_bits_of_a_model_that_keeps_no_codes(build, device, monkeypatch, seed):
    floats = [*(with_columns(1 / 100, seed) for seed in range(4)), sparse_columns()]
    calm, wild, chance = with_channels(1, device), with_channels(100, device), random.Random(seed)
    lora = LowRankBranch(normal(N, 16, dtype=F32, size=0.03), normal(16, K, dtype=F32, size=0.2), 1.0)
    monkeypatch.setattr(kept_codes, "_BACK_OFF", 1)
    models = [build(*floats, verify=True)[0] for _ in range(2)]
    for layer in models[1].paged_layers:
        layer.guard.codes.give_up()
    events = {
        "run": lambda model, _: model.begin_run(),
        "cap": lambda model, lot: model.set_limits(Limits([None, PAGE, 0][lot % 3])),
        "unstage": lambda model, _: model.unstage(),
        "patch": lambda model, lot: model.paged_layers[lot].set_patch(LayerPatch((lora,))),
        "read": lambda model, lot: model.paged_layers[lot].decoded(device, F32),
        "one row": lambda model, lot: model.paged_layers[lot].linear(calm[:, :1]),
        "step": lambda model, lot: step(model, (calm, wild)[lot % 2]),
        # Siblings take another balance than each has by itself.
        "fused": lambda model, lot: model.run(
            lambda: torch.cat(products(model.paged_layers, (calm, wild)[lot % 2]))
        ),
    }
    kept = 0
    for _ in range(50):
        event, lot = events[chance.choice([*events, "run", "step", "fused"])], chance.randrange(len(floats))
        ours, plain = (event(model, lot) for model in models)
        if isinstance(ours, torch.Tensor):
            assert_same_bits(ours, plain)
        kept += any(map(holds_codes, models[0].paged_layers))
    assert kept > 10 and not any(map(holds_codes, models[1].paged_layers))


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda", 0)])
@pytest.mark.parametrize("cap", [None, PAGE])
def test_a_graph_is_not_replayed_on_pages_that_a_reader_has_put_back(build, device, cap):
    (model, layers), x = build(*(with_columns(1, seed) for seed in range(6))), with_channels(1, device)
    model.set_limits(Limits(cap))

    def body(x):
        return torch.cat([layer.linear(x) for layer in layers])

    expected = model.run(lambda: body(x))
    model.pager.ram.wait()
    model.set_replay(True)
    for _ in range(2):
        replays = model.stats()["replay"]["replays"]
        for _ in range(6):
            assert_same_bits(model.run(lambda: model.call_or_replay(body, x)), expected)
        assert model.stats()["replay"]["replays"] > replays
        for layer in layers:
            assert_same_bits(layer.decoded(device, F32), layer.weight.dequantize(F32))
    assert model.stats()["replay"]["disabled"] is None
