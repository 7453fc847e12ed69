"""Scales, weights merged once, convolutions, and side branches in fp16."""

import gc
from dataclasses import replace

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional

from paged_quant import quant, runtime
from paged_quant.runtime import (
    KroneckerBranch,
    LayerPatch,
    Limits,
    LowRankBranch,
    PagedLayer,
    merged,
    merged_store,
)
from paged_quant.runtime.scratch import ScratchFile
from paged_quant.tests.fusing.support import products

FORMATS = ["none", "int8_convrot", "float8_e4m3fn", "nvfp4"]


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


class Adding:
    nbytes = 0

    def __init__(self, change):
        self.change = change

    def __call__(self, tensor):
        return tensor.add_(self.change.to(tensor))

    def to(self, device):
        return self


def merge_once(layer, merge):
    with merged_store.Store(layer.model.surroundings.lock_budget, merged.merged_bytes(layer)) as store:
        return merged.merge_once(layer, merge, store)


def both_ways(layer, x):
    """As a module calls it, and as a fused block does."""
    return torch.stack([layer.linear(x), *products([layer], x)])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("sides", ["rows", "columns", "rows and columns"])
def test_scales_and_a_branch_err_no_more_than_the_layer_alone(paged, device, error, format, sides):
    module, model = paged(blocks=2, quantize=format)
    layer, x = module.blocks[1][1].layer, noise(2, 20, 512).to(device, torch.bfloat16)
    rows = (1 + noise(1024) / 2).index_fill(0, torch.tensor(3), 0) if "rows" in sides else None
    columns = 1 + noise(512) / 4 if "columns" in sides else None
    up, down = noise(1024, 8) / 10, noise(8, 512) / 20
    weight, bias = layer.weight.dequantize(torch.float32), layer.bias.float()
    plain = both_ways(layer, x)
    floor = error(plain, functional.linear(x.float().cpu(), weight, bias).expand_as(plain))
    loaded = model.stats()["bytes_loaded"]

    patch = LayerPatch((LowRankBranch(up, down, 0.7),), row_scales=rows, column_scales=columns)
    layer.set_patch(merged.fold_scales(layer.weight, patch))
    weight = (
        weight * (1 if rows is None else rows[:, None]) * (1 if columns is None else columns)
        + 0.7 * up @ down
    )
    patched = both_ways(layer, x)
    assert (
        error(patched, functional.linear(x.float().cpu(), weight, bias).expand_as(plain)) < 1.2 * floor + 3e-3
    )
    assert error(layer.decoded(device, torch.float32), weight) < 1e-5
    assert model.stats()["bytes_loaded"] == loaded
    if sides == "rows" and format in ("int8_convrot", "float8_e4m3fn"):
        assert layer.patch.is_low_rank, "the scales cost a pass of their own"

    model.set_limits(Limits(0))
    assert torch.equal(both_ways(layer, x), patched)
    layer.set_patch(None)
    assert torch.equal(both_ways(layer, x), plain)


@pytest.mark.parametrize("format", FORMATS)
def test_a_merged_weight_is_paged_like_a_file(paged, tokens, format):
    module, model = paged(blocks=2, quantize=format)
    layer, plain = module.blocks[1][1].layer, module(tokens)
    weight = merge_once(layer, Adding(noise(1024, 512) / 50))
    assert abs(weight.nbytes / merged.merged_bytes(layer) - 1) < 0.01
    before = model.stats()

    layer.set_patch(LayerPatch(weight=weight))
    patched = module(tokens)
    after = model.stats()
    assert not layer.merges_patch and not torch.equal(patched, plain)
    assert after["layout"] > before["layout"] and after["bytes_loaded"] > before["bytes_loaded"]
    assert after["bytes_streamed"] == 0
    assert torch.equal(
        layer.views(model.device, torch.float32, None)["weight"].cpu(), layer.weight.dequantize(torch.float32)
    )

    model.set_limits(Limits(0))
    assert torch.equal(module(tokens), patched)
    layer.set_patch(None)
    assert torch.equal(module(tokens), plain)


@pytest.mark.parametrize("format", FORMATS)
def test_a_merged_weight_gives_the_same_bits_from_a_scratch_file(paged, tokens, format, monkeypatch):
    module, model = paged(blocks=2, quantize=format)
    layer, merge = module.blocks[1][1].layer, Adding(noise(1024, 512) / 50)
    budget = model.surroundings.lock_budget
    gc.collect()
    before = budget.merged
    layer.set_patch(LayerPatch(weight=merge_once(layer, merge)))
    from_ram = module(tokens)
    assert budget.merged - before == layer.weight_in_use.nbytes

    monkeypatch.setattr(merged_store, "_SHARE_OF_RAM", 0)
    layer.set_patch(LayerPatch(weight=merge_once(layer, merge)))
    assert isinstance(layer.weight_in_use.source, ScratchFile)
    assert torch.equal(module(tokens), from_ram)
    assert budget.merged == before
    model.set_limits(Limits(0))
    for _ in range(2):  # The second step copies from locked RAM.
        assert torch.equal(module(tokens), from_ram)
        model.pager.ram.wait()


@pytest.mark.parametrize("origin", ["merged", "quantized at load"])
def test_the_system_gets_back_the_ram_of_dropped_weights(paged, origin):
    bytearray(30 << 20)  # From now on, glibc serves smaller blocks than this from its heaps.
    module, model = paged(blocks=16, quantize="int8_convrot")
    layers = [block[place].layer for block in module.blocks for place in (1, 3)]
    if origin == "merged":
        weights = [merge_once(layer, Adding(noise(*layer.weight.shape) / 50)) for layer in layers]
    else:
        weights = [layer.weight for layer in layers]
    size = sum(weight.nbytes for weight in weights)
    model.close()
    del module, layers
    model.pager.ram.wait()
    gc.collect()
    held = psutil.Process().memory_info().rss
    weights.clear()
    assert held - psutil.Process().memory_info().rss > 0.9 * size


def test_a_weight_that_changes_in_mid_step_is_not_read_from_the_old_pages(paged, tokens):
    module, model = paged(blocks=1)
    layer, plain = module.blocks[0][1].layer, module(tokens)
    patch = LayerPatch(weight=merge_once(layer, Adding(noise(1024, 512) / 50)))
    patched = model.run(lambda: layer.set_patch(patch) or module(tokens))
    assert torch.equal(module(tokens), patched)
    assert torch.equal(model.run(lambda: layer.set_patch(None) or module(tokens)), plain)


@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("size", [0.002, 0.02, 0.5])
def test_a_merge_keeps_a_change_of_any_size_and_errs_no_more_than_rounding_at_random(paged, format, size):
    module, _ = paged(blocks=1, quantize=format)
    layer = module.blocks[0][1].layer
    before = layer.weight.dequantize(torch.float32)
    change = noise(1024, 512) * size * before.std()
    after = merge_once(layer, Adding(change)).dequantize(torch.float32)
    stocks = quant.requantize(layer.weight, before + change, seed=7).dequantize(torch.float32)
    assert 0.9 < ((after - before) * change).sum() / change.square().sum() < 1.1
    assert (after - before - change).norm() < (0.8 if size == 0.5 else 1.1) * (
        stocks - before - change
    ).norm()


@pytest.fixture
def lone(device):
    models = []

    def build(weight, role, dtype, bias=None):
        layer = PagedLayer("layer", quant.PackedWeight.plain(weight.to(dtype)), bias, role)
        models.append(runtime.PagedModel("lone", [layer], device, dtype))
        return layer

    yield build
    for model in models:
        model.close()


CONVOLUTIONS = {
    "large picture": (nn.Conv2d(16, 24, 3, padding=1), (2, 16, 20, 20)),
    "small picture": (nn.Conv2d(16, 24, 3, stride=2, padding=1, padding_mode="circular"), (2, 16, 6, 6)),
    "groups": (nn.Conv2d(16, 24, 3, groups=2), (1, 16, 4, 4)),
    "no batch": (nn.Conv1d(16, 24, 3, dilation=2), (16, 16)),
    "clip": (nn.Conv3d(16, 24, (1, 2, 2), stride=(1, 2, 2)), (1, 16, 2, 4, 4)),
}


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_a_convolution_takes_a_lora_and_is_used_where_it_lies(lone, device, error, kind):
    module, shape = CONVOLUTIONS[kind]
    weight, bias, x = module.weight.detach(), module.bias.detach(), noise(*shape)
    layer, addresses = lone(weight, "other", torch.float32, bias), []

    def operation(x, weight, bias):
        addresses.append(weight.data_ptr())
        return module._conv_forward(x, weight, bias)

    assert error(layer.convolve(operation, x.to(device)), operation(x, weight, bias)) < 2e-3
    assert addresses[0] == layer.model.pager.vbar.base_addr

    up, down = noise(24, 4, *[1] * (weight.ndim - 2)), noise(4, *weight.shape[1:]) / 10
    layer.set_patch(LayerPatch((LowRankBranch(up, down, 0.5),)))
    weight = weight + 0.5 * (up.flatten(1) @ down.flatten(1)).view_as(weight)
    patched = layer.convolve(operation, x.to(device))
    assert error(patched, operation(x, weight, bias)) < 2e-3
    assert error(layer.decoded(device, torch.float32), weight) < 1e-5
    layer.model.set_limits(Limits(0))
    assert torch.equal(layer.convolve(operation, x.to(device)), patched)


@pytest.mark.parametrize("format", ["none", "int8_convrot"])
@pytest.mark.parametrize("kind", [LowRankBranch, KroneckerBranch])
@pytest.mark.parametrize("loaded_for", [torch.float16, torch.bfloat16])
def test_in_fp16_a_large_down_projection_does_not_overflow(device, error, format, kind, loaded_for):
    linear = nn.Linear(512, 256, dtype=loaded_for).requires_grad_(False)
    module = nn.Sequential(linear)
    model = runtime.page_module(module, device, quantize=format, name="blocks")
    layer, x = module[0].layer, (noise(1, 20, 512) * 1000).to(device, torch.float16)
    sizes = ((256, 8), (8, 512)) if kind is LowRankBranch else ((4, 4), (64, 128))
    patch = LayerPatch((kind(noise(*sizes[0]) / 2000, noise(*sizes[1]) * 20, 1.0),))
    for strength in (1.0, 3.0):  # the second is written in place
        layer.set_patch(replace(patch, branches=(replace(patch.branches[0], scale=strength),)))
        expected = functional.linear(
            x.float(), layer.decoded(device, torch.float32), linear.bias.to(device).float()
        )
        assert expected.half().isfinite().all()
        assert error(both_ways(layer, x), expected.expand(2, -1, -1, -1)) < 0.02
    model.close()


def test_in_fp16_a_lora_may_cancel_what_would_overflow(lone, device, error):
    up, down, rest = torch.ones(64, 1), torch.ones(1, 128), noise(64, 128) / 10
    layer = lone(up @ down + rest, "linear", torch.float16)
    layer.set_patch(LayerPatch((LowRankBranch(up, down, -1.0),)))
    x = torch.full((1, 5, 128), 1000.0)
    assert error(both_ways(layer, x.to(device, torch.float16)), (x @ rest.t()).expand(2, -1, -1, -1)) < 0.01


@pytest.mark.parametrize("format", ["none", "int8_convrot", "nvfp4", "mxfp8"])
def test_a_layer_in_pieces_gives_the_wholes_result_through_a_small_ring(device, error, format):
    values = noise(3000, 256)
    weight = (
        quant.PackedWeight.plain(values.bfloat16()) if format == "none" else quant.quantize(values, format)
    )
    whole, x = PagedLayer("head", weight, None, "linear"), noise(1, 2, 256).to(device, torch.bfloat16)
    assert whole.cut_into_pieces(weight.nbytes // 8)
    model = whole.model = runtime.PagedModel("head", whole.pieces, device, torch.bfloat16, matmul="exact")
    model.set_limits(Limits(0))
    assert (
        error(model.run(lambda: whole.linear(x)), x.float().cpu() @ weight.dequantize(torch.float32).t())
        < 0.01
    )
    assert 0 < model.pager.ring_bytes < weight.nbytes
    model.close()
