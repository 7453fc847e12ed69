"""Weights that are decoded outside their pages."""

import os

import pytest
import torch
from safetensors.torch import save_file

from paged_quant import quant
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
