"""The vocabulary of the fused blocks, on paged layers and with no ComfyUI."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from paged_quant import runtime
from paged_quant.quant.fusion import Norm, Prologue
from paged_quant.quant.ops import Unsupported
from paged_quant.runtime import KroneckerBranch, LayerPatch, LowRankBranch, fused

WIDTH = 256


@pytest.fixture
def layers(device):
    """The three layers of a gated feed-forward, all streamed."""
    torch.manual_seed(0)
    module = nn.ModuleList(nn.Linear(*sizes) for sizes in [(WIDTH, 512), (WIDTH, 512), (512, WIDTH)])
    module.to(torch.bfloat16).requires_grad_(False)
    model = runtime.page_module(module, device, quantize="int8_convrot", watermark_bytes=0, page_size=2 << 20)
    yield [each.layer for each in module]
    model.close()


def normal(device, *shape):
    return torch.randn(shape).to(device, torch.bfloat16)


@pytest.mark.parametrize(("items", "tokens"), [(1, 700), (2, 300), (5, 100)])
@pytest.mark.parametrize("adapter", [None, "lora", "lokr"])
def test_a_feed_forward_whole_and_in_pieces(layers, device, error, monkeypatch, items, tokens, adapter):
    gate, up, down = layers
    if adapter == "lora":
        up.set_patch(LayerPatch((LowRankBranch(torch.randn(512, 8), torch.randn(8, WIDTH), 0.01),)))
    if adapter == "lokr":
        down.set_patch(LayerPatch((KroneckerBranch(torch.randn(4, 8), torch.randn(64, 64), 0.03),)))
    x, (scale, shift, gates) = normal(device, items, tokens, WIDTH), normal(device, 3, items, 3, WIDTH)
    entries = (torch.arange(tokens, device=device) // 7 % 3).int()

    def plain(layer, values):
        return layer.apply(functional.linear, values)

    values = (
        functional.rms_norm(x.float(), (WIDTH,), eps=1e-6) * (1 + scale[:, entries].float())
        + shift[:, entries]
    )
    expected = gates[:, entries] * plain(down, functional.silu(plain(gate, values)) * plain(up, values))
    for piece_bytes in (fused.PIECE_BYTES, 1):
        monkeypatch.setattr(fused, "PIECE_BYTES", piece_bytes)
        result = x.clone()
        source = Prologue(result, Norm(1e-6), scale, shift, entries)
        with gate.model.step():
            fused.feed_forward([gate, up], "silu", down, source, gates)
        assert error(result.float() - x, expected) < 0.025


def test_a_patch_that_must_be_merged_is_refused_and_not_dropped(layers, device):
    layers[0].set_patch(LayerPatch(bias_varies=True))
    with pytest.raises(Unsupported, match="merged into 0"):
        fused.linear(layers[0], Prologue(normal(device, 1, 4, WIDTH)))
