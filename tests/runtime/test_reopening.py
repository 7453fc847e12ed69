"""A model whose pager could not be opened again works at the next call."""

import pytest
import torch

from paged_quant import aimdo, quant
from paged_quant.runtime import LayerPatch, Limits


def lack_memory(*_, **__):
    raise torch.cuda.OutOfMemoryError("out of memory")


@pytest.mark.parametrize("failing", [(quant, "plan_linear"), (aimdo, "Pager")], ids=["kernels", "pager"])
@pytest.mark.parametrize("undone", [False, True], ids=["patch kept", "patch removed"])
def test_after_a_patch(paged, tokens, monkeypatch, failing, undone):
    module, model = paged(blocks=2, watermark_bytes=2 << 20)
    layer, plain = module.blocks[1][1].layer, module(tokens)
    # In f32 it does not fit the layer's place.
    patch = LayerPatch(weight=quant.PackedWeight.plain(layer.weight.tensors["weight"].float() * 2))
    layer.set_patch(patch)
    patched, loaded = module(tokens), model.stats()["bytes_loaded"]
    layer.set_patch(None)
    module(tokens)

    layer.set_patch(patch)
    with monkeypatch.context() as short:
        short.setattr(*failing, lack_memory)
        for _ in range(2):
            with pytest.raises(torch.cuda.OutOfMemoryError):
                module(tokens)
    model.set_limits(Limits(4 << 20))
    model.release()
    assert model.stats()["bytes_loaded"] > loaded
    if undone:
        layer.set_patch(None)
    assert torch.equal(layer.file_weight_on_device().tensors["weight"].cpu(), layer.weight.tensors["weight"])
    assert torch.equal(module(tokens), plain if undone else patched)
    assert model.stats()["resident_bytes"] == 4 << 20


def test_after_a_move(paged, tokens, device, monkeypatch):
    if torch.device(device).type == "cpu":
        pytest.skip("it takes two devices")
    module, model = paged(blocks=2)
    expected = module(tokens)
    model.move_to("cpu")
    with monkeypatch.context() as short, pytest.raises(torch.cuda.OutOfMemoryError):
        short.setattr(quant, "plan_linear", lack_memory)
        model.move_to(device)
    model.move_to(device)
    assert torch.equal(module(tokens), expected)
