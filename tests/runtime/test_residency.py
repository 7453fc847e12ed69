"""Residency changes the counters and never the bits."""

import gc
import json

import pytest
import torch

from paged_quant import aimdo, quant, runtime
from paged_quant.aimdo.backends import file_calls
from paged_quant.runtime import Limits

PAGE = 2 << 20


@pytest.mark.parametrize("format", ["none", *quant.WRITABLE_FORMATS])
def test_bits_are_the_same_at_every_watermark(paged, network, tokens, error, format):
    module, model = paged(quantize=format)
    resident = module(tokens)
    assert error(resident, network()(tokens.cpu())) < (0.01 if format == "none" else 0.15)
    assert model.stats()["bytes_streamed"] == 0
    for cap in (PAGE, 0, 2 * PAGE + 1, None):
        model.set_limits(Limits(cap))
        for _ in range(3):
            assert torch.equal(module(tokens), resident)
        stats = model.stats()
        assert stats["resident_bytes"] == (len(stats["pages"]) * PAGE if cap is None else cap // PAGE * PAGE)
    assert model.stats()["bytes_streamed"] > 0


@pytest.mark.parametrize("format", ["float8_e4m3fn", "int8_convrot"])
def test_bits_are_the_same_from_every_tier(network, tokens, device, tmp_path, monkeypatch, format):
    path = tmp_path / "net.safetensors"
    quant.save_quantized(network().state_dict(), path, format)
    monkeypatch.setattr(file_calls, "shows_cache", lambda _: False)

    def run(watermark, budget):
        module, surroundings = network(seed=1), runtime.Surroundings()
        surroundings.lock_budget = budget
        model = runtime.page_module(
            module,
            device,
            weights=quant.open_checkpoint(path).entries,
            watermark_bytes=watermark,
            page_size=PAGE,
            surroundings=surroundings,
        )
        outputs = []
        for _ in range(3):
            outputs.append(module(tokens))
            model.pager.ram.wait()
        model.pager.meter.collect(wait=True)
        stats = model.stats()
        model.close()
        return outputs, stats

    (resident, *_), _ = run(None, aimdo.LockBudget())
    for in_place in (aimdo.get_backend(device).locks_files, False):
        monkeypatch.setattr(aimdo.get_backend(device), "locks_files", in_place)
        outputs, stats = run(PAGE, aimdo.LockBudget(PAGE, ram=2 * PAGE))
        assert all(torch.equal(output, resident) for output in outputs)
        step = stats["steps"][-1]
        assert step["ram_bytes"] > 0 and step["disk_bytes"] > step["uncached_bytes"] > 0
        assert len(stats["page_tiers"]) == len(stats["pages"])
        assert set(stats["page_tiers"][1:]) == set(aimdo.Tier)


def test_a_steady_step_copies_each_absent_layer_once(paged, tokens):
    module, model = paged(watermark_bytes=4 * PAGE)
    for _ in range(3):
        module(tokens)
    before = model.stats()
    module(tokens)
    absent = [
        row for row in model.layers() if row["offset"] + row["bytes"] > 4 * PAGE and row["name"] != "embed"
    ]
    streamed, rows_of_the_table = sum(row["bytes"] for row in absent), tokens.numel() * 512 * 2
    assert model.stats()["bytes_streamed"] - before["bytes_streamed"] - rows_of_the_table == streamed > 0
    assert model.stats()["bytes_loaded"] == before["bytes_loaded"]


def test_a_changing_order_costs_no_exactness(paged, tokens):
    module, model = paged()
    orders = [None, [7, 6, 5, 4, 3, 2, 1, 0], [0, 7], [3, 3, 3, 1], None, [0], None]
    expected = [module(tokens, order) for order in orders]
    model.set_limits(Limits(PAGE))
    for order, output in zip(orders, expected, strict=True):
        assert torch.equal(module(tokens, order), output)


def test_a_layer_works_outside_a_step(paged, tokens):
    module, model = paged(watermark_bytes=PAGE)
    x = module.embed(tokens)
    assert torch.equal(x + module.blocks[5](x), module(tokens, [5]))
    assert set(model.stats()["pages"]) == {0, 1}  # nothing stays pinned


def test_floor_and_priority_decide_who_gives_way(paged, tokens, device):
    first, kept = paged(seed=1)
    second, newer = paged(seed=2)
    kept.set_limits(Limits(floor_bytes=2 * PAGE))
    expected = first(tokens)
    aimdo.set_device_budget(device, 9 * PAGE)
    try:
        newer.prioritize()
        second(tokens)
        assert kept.stats()["resident_bytes"] >= 2 * PAGE
        assert newer.stats()["resident_bytes"] >= 6 * PAGE

        kept.set_limits(Limits(priority="high"))
        assert torch.equal(first(tokens), expected)
        newer.prioritize()
        second(tokens)
        assert (kept.stats()["resident_bytes"], newer.stats()["resident_bytes"]) == (9 * PAGE, 0)
    finally:
        aimdo.set_device_budget(device, None)
    second(tokens)
    assert newer.stats()["resident_bytes"] == 9 * PAGE  # back once the pressure is over


def test_release_frees_the_device_and_the_model_comes_back(paged, tokens, device):
    module, model = paged(watermark_bytes=3 * PAGE)
    expected = module(tokens)
    model.release("test")
    assert model.held_bytes == 0
    assert model.stats()["recent_evictions"][-1]["cause"] == "test"
    assert torch.equal(module(tokens), expected)


def test_a_dropped_module_frees_its_pages_at_once(network, tokens, device):
    gc.collect()
    before = aimdo.vbars_analyze(device)
    module = network()
    model_id = runtime.page_module(module, device, page_size=PAGE).id
    module(tokens)
    assert aimdo.vbars_analyze(device) > before
    del module
    assert aimdo.vbars_analyze(device) == before
    assert model_id not in [model.id for model in runtime.live_models()]


def test_statistics_are_json(paged, tokens):
    module, model = paged(quantize="int8_convrot", watermark_bytes=PAGE, name="net")
    module(tokens)
    model.pager.meter.collect(wait=True)
    stats, layers = json.loads(json.dumps([model.stats(), model.layers()]))
    assert (stats["name"], stats["watermark_pages"], len(stats["steps"])) == ("net", 1, 1)
    assert 0 <= stats["steps"][0]["stall_seconds"] <= stats["steps"][0]["seconds"]
    assert {row["format"] for row in layers} == {"int8_convrot", "bfloat16"}
    assert sum(row["bytes"] for row in layers) == stats["total_bytes"]


@pytest.mark.parametrize("option", ["matmul", "kernels", "quantize"])
def test_an_unknown_option_names_the_choices(paged, option):
    with pytest.raises(ValueError, match=f"{option} is 'best'. Choose one of"):
        paged(**{option: "best"})


def test_limits_from_the_widgets():
    assert Limits.from_gib(-1, 0.5, "low") == Limits(None, 1 << 29, "low")
    assert Limits.from_gib(1, 4, "normal") == Limits(1 << 30, 1 << 30)
    with pytest.raises(ValueError, match="finite"):
        Limits.from_gib(float("nan"), 0, "normal")
