"""A LoRA that is paged gives the bits of one that waits on the device, and takes no room beside the pages."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from paged_quant import aimdo, runtime
from paged_quant.runtime import LayerPatch, Limits, LowRankBranch
from paged_quant.runtime.few_rows import FewRows

PAGE = 2 << 20
BF16, FP16, F32 = torch.bfloat16, torch.float16, torch.float32


def lora(n, rank, k, scale, dtype=BF16, **place):
    up, down = (torch.randn(size).mul(0.05).to(dtype) for size in ((n, rank), (rank, k)))
    return LowRankBranch(up, down, scale, **place)


def patches_for(layers, dtype=BF16):
    """A whole LoRA, a stack with slices and padding, and a large one beside a DoRA, in turn."""
    torch.manual_seed(3)
    kinds = (
        lambda n, k: (lora(n, 64, k, 0.7, dtype),),
        lambda n, k: (
            lora(n, 40, k, 0.3, dtype),
            lora(256, 4, k, -1.3, dtype, rows=slice(128, 384)),
            lora(n, 4, 128, 1.1, dtype, columns=slice(128, 256)),
        ),
        lambda n, k: (lora(n, 8, k, 0.9, row_gains=1 + torch.rand(n)), lora(n, 64, k, 0.5, dtype)),
    )
    return [LayerPatch(kinds[index % 3](*layer.weight.shape)) for index, layer in enumerate(layers)]


def apply(layers, patches, is_paged, strength=1.0):
    """Those of rank 4 always wait on the device, as a hook's would."""
    for layer, patch in zip(layers, patches, strict=True):
        branches = (
            replace(each, scale=each.scale * strength, is_paged=is_paged and len(each.right) != 4)
            for each in patch.branches
        )
        layer.set_patch(LayerPatch(tuple(branches)))


def linears(model):
    return [layer for layer in model.paged_layers if layer.role == "linear"]


@pytest.mark.parametrize("format", ["none", "float8_e4m3fn", "int8_convrot"])
@pytest.mark.parametrize(
    ("dtype", "stored"),
    [(BF16, BF16), (BF16, FP16), (BF16, F32), (BF16, torch.float8_e4m3fn), (FP16, BF16)],
    ids=str,
)
def test_the_same_bits_at_any_watermark(network, device, tokens, format, dtype, stored):
    module = network(blocks=3).to(dtype)
    model = runtime.page_module(module, device, page_size=PAGE, quantize=format)
    layers, plain = linears(model), module(tokens)
    patches = patches_for(layers, stored)
    apply(layers, patches, is_paged=False)
    model.prioritize()
    expected = module(tokens)
    assert not torch.equal(expected, plain)

    apply(layers, patches, is_paged=True)
    for watermark, in_inference in ((None, True), (PAGE, False), (0, True)):
        model.set_limits(Limits(watermark))
        model.prioritize()
        with torch.inference_mode(in_inference):
            assert torch.equal(module(tokens), expected)
        assert torch.equal(module(tokens), expected)
    for layer in layers:
        layer.set_patch(None)
    assert torch.equal(module(tokens), plain)
    model.close()


def test_the_device_holds_the_term_of_one_layer(paged, tokens):
    module, model = paged(blocks=4, watermark_bytes=0)
    layers, own = linears(model), model.stats()["total_bytes"]
    apply(layers, [LayerPatch((lora(len(each.bias), 64, each.shape[1], 1.0),)) for each in layers], True)
    module(tokens)
    stats, one = model.stats(), 64 * (1024 + 512) * 2
    assert (stats["adapter_bytes"], stats["resident_bytes"], stats["total_bytes"]) == (one, 0, own + 8 * one)
    model.release()
    assert model.held_bytes == 0


def test_a_new_strength_or_an_unloading_fills_no_page(paged, tokens):
    module, model = paged(blocks=2, quantize="int8_convrot")
    layers = linears(model)
    patches = patches_for(layers)
    apply(layers, patches, False, strength=0.5)
    weak = module(tokens)
    apply(layers, patches, True)
    strong, loaded = module(tokens), model.stats()["bytes_loaded"]

    for layer in layers:
        layer.set_patch(None)
    apply(layers, patches, True, strength=0.5)
    assert torch.equal(module(tokens), weak)
    assert not torch.equal(weak, strong)
    assert model.stats()["bytes_loaded"] == loaded


def test_the_weights_stay_locked_while_loras_come_and_go(paged, tokens):
    def extents():
        model.pager.ram.wait()
        return [[extent for _, extent in model.pager.blocks[layer.index].parts] for layer in layers]

    module, model = paged(blocks=2, watermark_bytes=0)
    layers, plain = linears(model), module(tokens)
    before, locked, unlocks = extents(), model.locked_bytes, model.pager.ram.unlocks
    weights = [own for (own,) in before]
    assert all(own.locked_address for own in weights)

    for attempt in range(2):  # The second set fits the places of the first.
        apply(layers, patches_for(layers), True)
        module(tokens)
        assert [own for own, *_ in extents()] == weights
        factors = [each for _, *rest in extents() for each in rest]
        assert all(each.locked_address not in (0, each.address) for each in factors)
        assert model.locked_bytes == locked + sum(each.size for each in factors)
        assert attempt or model.pager.ram.unlocks == unlocks

    for layer in layers:
        layer.set_patch(None)
    assert torch.equal(module(tokens), plain)
    assert (extents(), model.locked_bytes) == (before, locked)
    model.close()
    aimdo.ram.wait(model.surroundings.lock_budget)
    assert not any(each.locked_address for each in (*weights, *factors))


@pytest.mark.parametrize("rank", [8, 128], ids=["in the same places", "with a new pager"])
def test_one_that_is_taken_away_is_freed(paged, tokens, rank):
    module, model = paged(blocks=2, watermark_bytes=PAGE)
    layers = linears(model)
    apply(layers, [LayerPatch((lora(len(each.bias), rank, each.shape[1], 1.0),)) for each in layers], True)
    module(tokens)
    factors = [weakref.ref(half) for layer in layers for half in layer.paged_factors]
    for layer in layers:
        layer.set_patch(None)
    module(tokens)
    model.pager.ram.wait()
    gc.collect()
    assert factors and all(each() is None for each in factors)


def test_one_that_is_set_in_mid_step_acts_at_once(paged, tokens, error):
    module, model = paged(blocks=2)
    layers = linears(model)
    patches = patches_for(layers)
    early = model.run(lambda: (apply(layers, patches, True), module(tokens))[1])
    assert error(early, module(tokens)) < 0.02


def test_layers_that_share_a_tokens_launch_each_get_their_own(paged, device):
    module, model = paged(blocks=2, quantize="int8_convrot")
    layers, x = [block[1].layer for block in module.blocks], torch.randn(1, 512, device=device, dtype=BF16)
    patches, results = [LayerPatch((lora(1024, 64, 512, 1.0),)) for _ in layers], []
    for is_paged in (False, True):
        apply(layers, patches, is_paged)
        model.few_rows, siblings = FewRows(lambda index: model.pager.is_resident(index)), {}
        for serving in (model.few_rows.observing, model.few_rows.sharing):
            with serving(siblings):
                results.append(model.run(lambda: torch.stack([layer.linear(x) for layer in layers])))
    assert all(torch.equal(result, results[0]) for result in results[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda", 0)])
@pytest.mark.parametrize("watermark", [None, PAGE])
def test_it_is_replayed(paged, device, watermark):
    module, model = paged(quantize="int8_convrot", watermark_bytes=watermark)
    body, layers = torch.nn.Sequential(*module.blocks), linears(model)
    apply(layers, patches_for(layers), True)
    xs = [torch.randn(40, 512, device=device, dtype=BF16) for _ in range(6)]
    expected = [model.run(lambda x=x: body(x)) for x in xs]
    model.set_replay(True)
    model.pager.ram.wait()
    for x, output in zip(xs, expected, strict=True):
        assert torch.equal(model.run(lambda x=x: model.call_or_replay(body, x)), output)
    assert model.stats()["replay"]["replays"] > 0
