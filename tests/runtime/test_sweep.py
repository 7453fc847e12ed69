"""Patches that are merged as the pager brings each layer, and reach RAM only later."""

import contextlib
import gc
import weakref

import pytest
import torch

from paged_quant import aimdo, quant
from paged_quant.aimdo import write_back
from paged_quant.runtime import LayerPatch, Limits, Surroundings, merged, merged_store
from paged_quant.runtime import sweep as runtime_sweep
from paged_quant.tests.aimdo.turns import until
from paged_quant.tests.faults.rig import Interrupt
from paged_quant.tests.runtime.test_merged import FORMATS, Adding, merge_once, noise


@pytest.fixture(autouse=True)
def late(monkeypatch):
    """RAM holds zeros until somebody waits for it."""
    in_ram = merged_store._in_ram
    monkeypatch.setattr(merged_store, "_in_ram", lambda *arguments: in_ram(*arguments).zero_())
    monkeypatch.setattr(write_back._threads, "submit", lambda _: None)


def linears(model):
    return [layer for layer in model.paged_layers if layer.role == "linear"]


def change(layer, size=0.02):
    return Adding(noise(*layer.shape, seed=layer.index) * size)


def sweep(model, merge_for=change, done=None):
    """As the nodes do. `done` keeps the weights of a sweep that breaks off."""
    done = {} if done is None else done
    layers = [layer for layer in linears(model) if layer not in done]
    for layer in layers:
        layer.set_patch(None)
    with merged_store.Store(model.surroundings.lock_budget, sum(map(merged.merged_bytes, layers))) as store:

        def visit(layer):
            done[layer] = merged.merge_once(layer, merge_for(layer), store)

        runtime_sweep.sweep(model, layers, visit, 0)
    for layer, weight in done.items():
        layer.set_patch(LayerPatch(weight=weight))


def one_by_one(paged, tokens, format, merge_for=change):
    module, model = paged(blocks=3, quantize=format)
    for layer in linears(model):
        layer.set_patch(LayerPatch(weight=merge_once(layer, merge_for(layer))))
    return module(tokens)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("cap", [None, 2 << 20, 0])
@pytest.mark.parametrize("place", ["RAM", "a scratch file"])
def test_the_bits_do_not_depend_on_the_pages_or_the_ram(paged, tokens, format, cap, place, monkeypatch):
    expected = one_by_one(paged, tokens, format)
    module, model = paged(blocks=3, quantize=format, watermark_bytes=cap, verify=cap == 2 << 20)
    plain, pager = module(tokens), model.pager
    if place != "RAM":
        monkeypatch.setattr(merged_store, "_SHARE_OF_RAM", 0)
    sweep(model)
    for limits in (Limits(cap), Limits(0), Limits()):
        model.set_limits(limits)
        assert torch.equal(module(tokens), expected)
    for layer in linears(model):
        layer.set_patch(None)
    assert torch.equal(module(tokens), plain)
    assert model.pager is pager


@pytest.mark.parametrize("format", FORMATS)
def test_each_layer_crosses_the_link_once_before_the_first_result(paged, tokens, format):
    module, model = paged(blocks=3, quantize=format)
    sweep(model)
    module(tokens)
    stats = model.stats()
    assert stats["bytes_streamed"] == 0 and stats["bytes_loaded"] <= stats["total_bytes"]
    assert {row["format"] for row in model.layers()} == {
        each.weight_in_use.label for each in model.paged_layers
    }


def test_a_weight_is_read_right_on_its_way_to_ram(paged, device):
    _, model = paged(blocks=1, quantize="int8_convrot")
    layer = linears(model)[0]
    expected = merge_once(layer, change(layer)).dequantize(torch.float32)
    sweep(model)
    view = layer.views(model.device, torch.float32, layer.patch)["weight"]
    layer.set_patch(None)
    assert torch.equal(view.to("cpu"), expected)


def test_another_merge_frees_the_first_ones_ram(paged, tokens):
    module, model = paged(blocks=3, quantize="int8_convrot", watermark_bytes=2 << 20)
    budget = model.surroundings.lock_budget
    gc.collect()
    before, promised = budget.merged, budget.promised
    sweep(model)
    module(tokens)
    model.pager.ram.wait()

    def weaker(layer):
        if layer is linears(model)[0]:
            until(lambda: budget.merged == before)
        return change(layer, 0.01)

    sweep(model, weaker)
    model.release()
    assert budget.promised == promised


@pytest.mark.parametrize("place", ["RAM that cannot be locked", "a scratch file"])
def test_a_merge_that_is_undone_leaves_nothing(paged, tokens, place, monkeypatch):
    surroundings = Surroundings()
    surroundings.lock_budget = aimdo.LockBudget(1 << 30 if place == "a scratch file" else 0)
    if place == "a scratch file":
        monkeypatch.setattr(merged_store, "_SHARE_OF_RAM", 0)
    module, model = paged(blocks=3, quantize="int8_convrot", watermark_bytes=0, surroundings=surroundings)
    sweep(model)
    for _ in range(2):
        module(tokens)
        model.pager.ram.wait()
        model.pager.ram.retire()
        model.pager.lock_sources()  # as for a model that is expected next
        model.pager.ram.wait()
    last = linears(model)[-1].weight_in_use
    kept = weakref.ref(last.source or last.tensors["weight"])
    del last
    for layer in linears(model):
        layer.set_patch(None)
    model.follow_sources()
    # A read that was given up may still be leaving its thread.
    until(lambda: kept() is None and surroundings.lock_budget.merged == 0)


def test_a_merge_that_outgrows_its_place_gets_a_new_pager(paged, tokens):
    def sparse(layer):
        """Columns with one value each, which no balance lets int8 hold as well as fp8."""
        if layer.index != 2:
            return change(layer)
        return Adding(torch.eye(*layer.shape) - layer.weight.dequantize(torch.float32))

    expected = one_by_one(paged, tokens, "float8_e4m3fn", sparse)
    module, model = paged(blocks=3, quantize="float8_e4m3fn")
    pager = model.pager
    sweep(model, sparse)
    assert torch.equal(module(tokens), expected)
    assert model.paged_layers[2].weight_in_use.is_float and model.pager is not pager


@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError, Interrupt])
@pytest.mark.parametrize("cap", [None, 2 << 20])
def test_a_sweep_that_breaks_off_loses_nothing(paged, tokens, error, cap):
    expected = one_by_one(paged, tokens, "int8_convrot")
    module, model = paged(blocks=3, quantize="int8_convrot", watermark_bytes=cap)
    plain, visits, done = module(tokens), [], {}

    def failing(layer):
        visits.append(layer)
        if len(visits) == 4:
            raise error("out of memory")
        return change(layer)

    with contextlib.suppress(Interrupt):
        sweep(model, failing, done)
    if error is Interrupt:
        assert torch.equal(module(tokens), plain)
        sweep(model, failing, done)
    assert torch.equal(module(tokens), expected)
    assert len(visits) == len(linears(model)) + 1


def test_plans_that_fail_after_a_sweep_are_made_at_the_next_step(paged, tokens, monkeypatch):
    def lack_memory(*_, **__):
        raise torch.cuda.OutOfMemoryError("out of memory")

    expected = one_by_one(paged, tokens, "float8_e4m3fn")
    module, model = paged(blocks=3, quantize="float8_e4m3fn")
    sweep(model)
    with monkeypatch.context() as short, pytest.raises(torch.cuda.OutOfMemoryError):
        short.setattr(quant, "plan_linear", lack_memory)
        module(tokens)
    assert torch.equal(module(tokens), expected)


def test_a_merge_reads_another_models_weights_and_its_own(paged, tokens):
    def mean_with(other):
        def merge_for(layer):
            theirs = other.paged_layers[layer.index].views(layer.model.device, torch.float32, None)["weight"]
            return lambda values: values.add_(theirs.to(torch.float32)).div_(2)

        return merge_for

    _, other = paged(blocks=3, seed=1)
    expected = one_by_one(paged, tokens, "int8_convrot", mean_with(other))
    module, model = paged(blocks=3, quantize="int8_convrot", watermark_bytes=2 << 20)
    sweep(model, mean_with(other))
    assert torch.equal(module(tokens), expected) and other.held_bytes == 0

    module, model = paged(blocks=3, watermark_bytes=2 << 20)
    plain = module(tokens)
    sweep(model, mean_with(model))
    assert torch.equal(module(tokens), plain)


def test_nvfp4_is_packed_by_the_kernel_as_by_the_twin(paged):
    _, model = paged(blocks=1, quantize="nvfp4")
    layer = linears(model)[0]
    ours = merge_once(layer, change(layer))
    twins = quant.requantize(layer.weight, change(layer)(layer.file_values()))
    assert (ours.options, ours.tensors.keys()) == (twins.options, twins.tensors.keys())
    assert torch.equal(ours.dequantize(torch.float32), twins.dequantize(torch.float32).cpu())
