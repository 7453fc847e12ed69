"""Weights that are decoded outside their pages."""

import os

import pytest
import torch
from safetensors.torch import save_file

from paged_quant import aimdo, quant, runtime
from paged_quant.runtime.lazy import decode_from_ram


@pytest.fixture
def stored(tmp_path):
    save_file({"weight": torch.ones(256, 256)}, tmp_path / "floats.safetensors")
    checkpoint = quant.open_checkpoint(tmp_path / "floats.safetensors")
    return quant.PackedWeight.plain(checkpoint.entries["weight"], checkpoint.file)


def test_the_result_is_the_callers_own(stored, device):
    decode_from_ram(stored, device, torch.float32).zero_()
    assert decode_from_ram(stored, device, torch.float32).eq(1).all()


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nobody change a mapped file")
def test_a_file_that_is_shortened_just_after_its_check_is_an_error(stored, device, monkeypatch):
    monkeypatch.setattr(stored.source, "check_unchanged", lambda: os.truncate(stored.source.path, 0))
    with pytest.raises(quant.CheckpointError, match=r"floats\.safetensors.*changed on disk"):
        decode_from_ram(stored, device, torch.float32)


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nobody change a mapped file")
def test_a_file_that_is_shortened_during_a_merge_is_an_error(tmp_path, device):
    path = tmp_path / "packed.safetensors"
    save_file(quant.quantize(torch.ones(256, 256), "float8_e4m3fn").state_dict("layer."), path)
    layer = runtime.PagedLayer("layer", quant.open_checkpoint(path).entries["layer.weight"], None, "linear")
    surroundings = runtime.Surroundings()
    surroundings.lock_budget = aimdo.LockBudget(0)
    model = runtime.PagedModel("model", [layer], device, torch.float32, surroundings=surroundings)
    assert torch.allclose(layer.file_values(), torch.ones((), device=device))
    os.truncate(path, 0)
    with pytest.raises(quant.CheckpointError, match="changed on disk"):
        layer.file_values()
    model.close()
