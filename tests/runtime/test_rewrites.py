"""Layers that are rewritten as int8: balanced, checked in each run, and sent on if they err too much."""

import functools
import logging

import pytest
import torch
from torch import nn

from paged_quant import quant, runtime
from paged_quant.harness.makers import quantizers
from paged_quant.quant.ops import passes
from paged_quant.runtime import LayerPatch, Limits, LowRankBranch
from paged_quant.tests.fusing.support import products
from paged_quant.tests.kernels.support import BF16, F32, assert_same_bits, normal
from paged_quant.tests.runtime.test_merged import Adding, merge_once

N, K, PAGE = 512, 1024, 2 << 20
CHANNELS = [7, 600]


@pytest.fixture
def build(device, monkeypatch):
    """Pages these weights on an RTX 30, and gives the model and its layers."""
    models = []

    def build(*floats, format="float8_e4m3fn", capability=(8, 6), **options):
        monkeypatch.setattr(quant, "plan_linear", functools.partial(quant.plan_linear, capability=capability))
        module = nn.ModuleList(nn.Linear(K, N, bias=False, dtype=BF16) for _ in floats)
        weights = {f"{index}.weight": quantizers()[format](each) for index, each in enumerate(floats)}
        model = runtime.page_module(module, device, weights=weights, page_size=PAGE, **options)
        models.append((module, model))
        return model, model.paged_layers

    yield build
    for _, model in models:
        model.close()


def with_columns(gain, seed=0):
    floats = normal(N, K, dtype=F32, size=0.03, seed=seed)
    floats[:, CHANNELS] *= gain
    return floats


def with_channels(gain, device, seed=1):
    x = normal(1, 100, K, seed=seed)
    x[..., CHANNELS] *= gain
    return x.to(device)


def sparse_columns():
    """Their few weights are far beyond their mean, so that no balance serves."""
    floats = normal(N, K, dtype=F32, size=0.03)
    floats[:, :64] *= 1e-3
    floats[300:364, :64] += torch.eye(64)
    return floats


def both_ways(layer, x):
    return [layer.linear(x), *products([layer], x)]


def over_stock(y, layer, floats, x, error):
    x = x.float().cpu()
    return error(y, x @ floats.T) / error(x @ layer.weight.dequantize(F32).T, x @ floats.T)


@pytest.mark.parametrize("gain", [1000, 1 / 1000])
@pytest.mark.parametrize("format", ["float8_e4m3fn", "mxfp8", "nvfp4", "gguf_q5_0"])
def test_channels_that_turn_massive_after_the_check_stay_within_the_promise(
    build, device, error, format, gain
):
    floats = with_columns(1 / gain)
    model, (layer,) = build(floats, format=format)
    layer.linear(with_channels(min(gain, 1), device))
    x = with_channels(gain, device, seed=2)
    for y in both_ways(layer, x):
        assert over_stock(y, layer, floats, x, error) < 1.25
    report = model.stats()["rewrites"]
    assert (report["kept"], report["failed"]) == (1, []) and 1 < report["ratio"] < 1.25


@pytest.mark.parametrize(("capability", "kernel"), [((8, 6), "float matmul"), ((8, 9), "fp8")])
def test_a_layer_that_errs_too_much_takes_its_next_route_and_is_named(
    build, device, error, caplog, capability, kernel
):
    floats, x = sparse_columns(), with_channels(1, device)
    model, (_, layer) = build(with_columns(1), floats, capability=capability)
    with caplog.at_level(logging.INFO, "paged_quant"):
        for _ in range(2):
            model.begin_run()
            results = model.run(lambda: [y for each in model.paged_layers for y in both_ways(each, x)])
    # On an RTX 40, stock rounds the input to fp8 too.
    limit = 1.02 if kernel == "float matmul" else 1.5
    assert all(over_stock(y, layer, floats, x, error) < limit for y in results[2:])
    (failed,) = model.stats()["rewrites"]["failed"]
    assert failed["name"] == "1" and kernel in failed["kernel"] and failed["ratio"] > 1.25
    assert ["int8" in row["kernel"] for row in model.layers()] == [True, False]
    assert [message for message in caplog.messages if "erred" in message] == [
        "PagedQuant: in ModuleList, 1 of 2 layers erred too much in int8, and take a slower route: 1."
    ]


def test_fast_is_balanced_and_not_checked(build, device, error):
    floats, x = with_columns(1 / 1000), with_channels(1000, device)
    model, layers = build(floats, sparse_columns(), matmul="fast")
    assert over_stock(layers[0].linear(x), layers[0], floats, x, error) < 1.25
    layers[1].linear(x)
    assert model.stats()["rewrites"] is None and all("int8" in row["kernel"] for row in model.layers())


def test_a_verdict_depends_on_its_own_run_alone(build, device, error):
    """A block's largest value is exact in Q5_0. If the input is massive there, stock hardly errs."""
    floats = with_columns(1)
    floats[:, CHANNELS] = floats[:, CHANNELS].sign()
    calm, wild = with_channels(1 / 30, device), with_channels(1000, device)

    def run(model, x):
        model.begin_run()
        return model.paged_layers[0].linear(x), len(model.stats()["rewrites"]["failed"])

    first, second = (build(floats, format="gguf_q5_0")[0] for _ in range(2))
    forwards, backwards = [run(first, x) for x in (calm, wild)], [run(second, x) for x in (wild, calm)]
    assert [failed for _, failed in forwards] == [0, 1]
    for (y, failed), (other, also_failed) in zip(forwards, reversed(backwards), strict=True):
        assert failed == also_failed
        assert_same_bits(y, other)


def test_a_verdict_outlasts_an_unloading_in_mid_run(build, device):
    model, (layer,) = build(with_columns(1 / 1000))
    before = layer.linear(with_channels(1000, device))
    verdicts = dict(model.rewrites.verdicts)
    model.release()
    assert model.held_bytes == 0
    assert_same_bits(layer.linear(with_channels(1000, device)), before)
    assert all(model.rewrites.verdicts[guard] is verdict for guard, verdict in verdicts.items())


def test_siblings_share_a_pass_only_where_their_columns_are_alike(build, device, error, monkeypatch):
    floats = [with_columns(1 / 100), with_columns(1), with_columns(1 / 100, seed=4), with_columns(1, seed=5)]
    model, layers = build(*floats)
    x, forms, prepare_for = with_channels(100, device), [], passes.prepare_for
    step = functools.partial(model.run, lambda: products(layers, x))
    first = step()
    monkeypatch.setattr(passes, "prepare_for", lambda *given: forms.append(given[1]) or prepare_for(*given))
    for y, again, layer, own in zip(first, step(), layers, floats, strict=True):
        assert_same_bits(again, y)
        assert over_stock(y, layer, own, x, error) < 1.25
    assert len(forms) == 2


def test_siblings_share_a_joint_balance_where_none_could_take_the_others(build, device, error, monkeypatch):
    floats = [with_columns(1, seed) for seed in range(3)]
    for column, each in enumerate(floats):
        each[:, column] /= 4
    model, layers = build(*floats)
    x, forms, prepare_for = normal(1, 64, K).to(device), [], passes.prepare_for
    x[..., :3] *= 100
    step = functools.partial(model.run, lambda: products(layers, x))
    step()
    monkeypatch.setattr(passes, "prepare_for", lambda *given: forms.append(given[1]) or prepare_for(*given))
    assert all(over_stock(*each, x, error) < 1.25 for each in zip(step(), layers, floats, strict=True))
    assert len(forms) == 1 and model.stats()["rewrites"]["kept"] == 3


@pytest.mark.parametrize("gain", [0, 1 / 1000, 1 / 2])
def test_a_lora_on_columns_that_the_weight_hardly_uses(build, device, error, gain):
    _, (layer,) = build(with_columns(gain))
    up, down, x = (
        normal(N, 16, dtype=F32, size=0.03),
        normal(16, K, dtype=F32, size=0.2),
        with_channels(1, device),
    )
    layer.set_patch(LayerPatch((LowRankBranch(up, down, 1.0),)))
    expected = x.float().cpu() @ (layer.weight.dequantize(F32) + up @ down).T
    assert all(error(y, expected) < 0.014 for y in both_ways(layer, x))


def test_the_same_bits_at_every_watermark_and_no_layer_is_streamed_twice_for_its_check(build, device):
    floats = [with_columns(1 / 1000), sparse_columns(), *(with_columns(1, seed) for seed in range(10))]
    model, layers = build(*floats)
    x, results = with_channels(1000, device), []
    for cap in (None, PAGE, 0):
        model.set_limits(Limits(cap))
        model.begin_run()
        for _ in range(2):
            results.append(model.run(lambda: torch.cat(products(layers, x))))
            assert model.pager.course.trace == list(range(len(layers)))
    for result in results[1:]:
        assert_same_bits(result, results[0])


@pytest.mark.parametrize("floats", [with_columns(1 / 1000), sparse_columns()], ids=["kept", "failed"])
def test_an_input_in_pieces_is_checked_on_its_first(build, device, error, floats):
    model, (layer,) = build(floats, watermark_bytes=0)
    x = with_channels(1000, device)

    def step():
        return torch.cat([products([layer], piece)[0] for piece in x.split(60, dim=1)], dim=1)

    first = model.run(step)
    assert_same_bits(model.run(step), first)
    assert over_stock(first, layer, floats, x, error) < 1.25


@pytest.mark.parametrize("device", [pytest.param(torch.device("cuda", 0), marks=pytest.mark.gpu)])
def test_a_replayed_run_is_checked_all_the_same(build, device):
    model, layers = build(with_columns(1 / 1000), sparse_columns())
    model.pager.ram.wait()

    def body(x):
        return torch.cat(products(layers, x))

    x = with_channels(1000, device)
    expected = model.run(lambda: body(x))
    model.set_replay(True)
    for _ in range(4):
        model.begin_run()
        for _ in range(3):
            assert_same_bits(model.run(lambda: model.call_or_replay(body, x)), expected)
            assert len(model.rewrites.verdicts) == 2
    assert model.stats()["replay"] == {"replays": 6, "captures": 1, "disabled": None}


@pytest.mark.parametrize(
    ("floats", "gain", "label"),
    [
        (with_columns(1 / 1000), 1000, "int8_convrot"),
        (with_columns(1000), 1e-3, "int8_convrot"),
        (sparse_columns(), 1, "bfloat16"),
    ],
    ids=["small columns", "large columns", "sparse columns"],
)
def test_a_merge_into_fp8_keeps_the_promise(build, device, error, floats, gain, label):
    _, (layer,) = build(floats)
    change, x = floats * normal(N, K, dtype=F32, size=1e-3, seed=9), with_channels(gain, device)
    weight = merge_once(layer, Adding(change))
    layer.set_patch(LayerPatch(weight=weight))
    assert weight.label == label
    assert all(over_stock(y, layer, floats + change, x, error) < 1.25 for y in both_ways(layer, x))
