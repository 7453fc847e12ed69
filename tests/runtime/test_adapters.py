"""Side branches and merges give the patched weight's result, and move no page."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from paged_quant.runtime import KroneckerBranch, LayerPatch, Limits, LowRankBranch


class Doubling:
    nbytes = 0

    def __call__(self, tensor):
        return tensor.mul_(2)

    def to(self, device):
        return self


def noise(*shape):
    return torch.randn(*shape) * 0.1


def patches():
    torch.manual_seed(5)
    whole = LowRankBranch(noise(1024, 8), noise(8, 512), 0.7)
    rows = LowRankBranch(noise(256, 4), noise(4, 512), -1.3, rows=slice(512, 768))
    columns = LowRankBranch(noise(1024, 4), noise(4, 128), 1.1, columns=slice(128, 256))
    lokr = KroneckerBranch(noise(4, 8), noise(256, 64), 2.0)
    sliced_lokr = KroneckerBranch(noise(2, 8), noise(128, 64), 2.0, rows=slice(0, 256))
    return {
        "lora": LayerPatch((whole,)),
        "stacked slices": LayerPatch((whole, rows, columns)),
        "lokr and lora": LayerPatch((lokr, sliced_lokr, whole)),
        "lora and bias": LayerPatch((whole,), bias=Doubling()),
        "merge": LayerPatch(merge=Doubling(), bias=Doubling()),
        "scales and lora": LayerPatch((whole,), row_scales=1 + noise(1024), column_scales=1 + noise(512)),
    }


def by_definition(patch, weight):
    """The patched weight in f64, from the patch's fields alone."""
    weight = weight.double().cpu() * (2 if patch.merge else 1)
    if patch.row_scales is not None:
        weight = patch.row_scales.double().diag() @ weight @ patch.column_scales.double().diag()
    for branch in patch.branches:
        formula = "ab,cd->acbd" if isinstance(branch, KroneckerBranch) else "ar,rb->ab"
        part = weight[branch.rows, branch.columns]
        part += branch.scale * torch.einsum(formula, branch.left.double(), branch.right.double()).reshape_as(
            part
        )
    return weight.float()


@pytest.mark.parametrize("format", ["none", "int8_convrot", "nvfp4"])
@pytest.mark.parametrize("kind", patches())
def test_a_patch_equals_the_patched_weight_at_any_watermark(paged, device, error, kind, format):
    module, model = paged(blocks=2, quantize=format, matmul="exact")
    linear, patch = module.blocks[1][1], patches()[kind]
    x = torch.randn(3, 20, 512, device=device, dtype=torch.bfloat16)
    plain = linear(x)
    loaded = model.stats()["bytes_loaded"]

    linear.layer.set_patch(patch)
    weight = by_definition(patch, linear.layer.weight.dequantize(torch.float32))
    bias = linear.bias.float() * (2 if patch.bias else 1)
    expected = functional.linear(x.float().cpu(), weight, bias)
    patched = linear(x)
    assert error(patched, expected) < 0.01 < 0.1 < error(plain, expected)
    assert error(linear.weight.to(torch.float32), weight) < 1e-5
    assert model.stats()["bytes_loaded"] == loaded

    model.set_limits(Limits(0))
    assert torch.equal(linear(x), patched)
    linear.layer.set_patch(None)
    assert torch.equal(linear(x), plain)
    assert model.stats()["adapter_bytes"] == 0


def test_adapters_are_counted(paged, tokens):
    module, model = paged(blocks=2)
    module.blocks[0][1].layer.set_patch(patches()["stacked slices"])
    module(tokens)
    assert model.stats()["adapter_bytes"] == 16 * (1024 + 512) * 2


def rescaled(patch, *factors):
    pairs = zip(patch.branches, factors, strict=False)
    return replace(patch, branches=tuple(replace(branch, scale=branch.scale * by) for branch, by in pairs))


@pytest.mark.parametrize("format", ["none", "float8_e4m3fn", "int8_convrot"])
@pytest.mark.parametrize("watermark", [None, 0])
def test_a_new_strength_is_written_in_place_and_gives_the_bits_of_a_fresh_start(
    paged, tokens, format, watermark
):
    module, model = paged(blocks=2, quantize=format, watermark_bytes=watermark)
    linear, strong = module.blocks[0][1], patches()["stacked slices"]
    weak = rescaled(strong, 0.3, 1, -2)
    linear.layer.set_patch(strong)
    with torch.inference_mode():
        before, staged = module(tokens), linear.layer.staged
    linear.layer.set_patch(weak)
    changed, weight = module(tokens), linear.weight.to(torch.float32)
    assert linear.layer.staged is staged
    assert not torch.equal(changed, before)

    linear.layer.set_patch(strong)
    assert torch.equal(module(tokens), before)
    model.release()
    linear.layer.set_patch(weak)
    assert torch.equal(module(tokens), changed)
    assert torch.equal(linear.weight.to(torch.float32), weight)


def altered(patch, **changes):
    return replace(patch, branches=(replace(patch.branches[0], **changes), *patch.branches[1:]))


CHANGES = {
    "strength": lambda patch: rescaled(patch, 0.5, 0.5, 0.5),
    "up": lambda patch: altered(patch, left=-patch.branches[0].left),
    "down": lambda patch: altered(patch, right=-patch.branches[0].right),
    "one fewer": lambda patch: rescaled(patch, 1),
    "bias": lambda patch: replace(patch, bias=None if patch.bias else Doubling()),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["stacked slices", "lokr and lora"])
@pytest.mark.parametrize("change", CHANGES)
def test_no_change_of_a_patch_leaves_the_old_one_behind(paged, device, change, kind, dtype):
    module, model = paged(blocks=1, quantize="float8_e4m3fn")
    linear, first = module.blocks[0][1], patches()[kind]
    x = torch.randn(20, 512, device=device, dtype=dtype)
    linear.layer.set_patch(first)
    before = linear(x)
    linear.layer.set_patch(CHANGES[change](first))
    changed = linear(x)
    assert not torch.equal(changed, before)
    model.release()
    assert torch.equal(linear(x), changed)
