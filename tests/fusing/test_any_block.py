"""Whatever a block does, recording it changes nothing that it or anyone else can see."""

import contextlib

import pytest
import torch

from paged_quant.runtime.fusing import products
from paged_quant.runtime.fusing.attention import Attention
from paged_quant.runtime.fusing.steps import Pass
from paged_quant.tests.fusing.random_blocks import SIZES, Block, GaveUp, inputs
from paged_quant.tests.fusing.support import recorder_for

try:
    from comfy_kitchen import apply_rope1
except ImportError:
    apply_rope1 = None


def outcome(block, call, device):
    """Of two calls, the second of which finds its plans made."""
    tensors = []
    for step in range(2):
        given = inputs(step, device)
        with contextlib.suppress(GaveUp):
            results = call(block, given)
            tensors += results
            # This shows in every tensor that shares its memory.
            results[0].add_(1)
        tensors += [each for each in given.values() if torch.is_tensor(each)]
    return [*tensors, *block.kept], torch.tensor(block.seen)


def compare(seed, layers, model, recorder):
    right, read = outcome(Block(seed, layers, apply_rope1), lambda block, given: block(given), model.device)
    found, seen = outcome(Block(seed, layers, apply_rope1), recorder.run, model.device)
    assert list(map(type, found)) == list(map(type, right))
    for value, reference in zip([*found, seen], [*right, read], strict=True):
        size = float(reference.abs().max()) if reference.numel() else 0
        torch.testing.assert_close(
            value, reference, rtol=0, atol=1e-4 * (1 + size), msg=lambda text: f"{seed}: {text}"
        )


@pytest.mark.parametrize("part", range(4))
def test_random_blocks_give_what_they_give_unrecorded(paged, part, monkeypatch):
    layers, model = paged(*SIZES)
    recorder = recorder_for(model)
    if part % 2:
        monkeypatch.setattr(products, "PIECE_BYTES", 1)
        monkeypatch.setattr(products, "_PIECE_ROWS", 8)
    # On a GPU, nearly every block has new kernels to compile.
    for seed in range(part, 600 if model.device.type == "cpu" else 60, 4):
        with model.step():
            compare(seed, layers, model, recorder)
    assert {products.Product, Pass, Attention} <= set(map(type, recorder.steps))
    assert [cause for cause in recorder.breaks if isinstance(cause, str)] == []
