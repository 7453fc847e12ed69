"""A file's tensors behave as torch's own do, and a file that changes under them gives an error."""

import copy
import os
import pickle

import pytest
import torch
from safetensors.torch import save_file

from paged_quant import quant
from paged_quant.quant.files.mapped import bytes_in_pieces

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows lets nobody change a mapped file")

VALUES = torch.randn(48, 64, generator=torch.Generator().manual_seed(0))
USES = {
    "sum": lambda tensor: tensor + 1,
    "clone": lambda tensor: tensor.clone(),
    "cast": lambda tensor: tensor.to(torch.float64),
    "transposed": lambda tensor: tensor.t().contiguous(),
    "reshaped": lambda tensor: tensor.t().reshape(-1),
    "strided": lambda tensor: tensor[3::5, 1::7] * 1,
    "chunks": lambda tensor: torch.cat(tensor.chunk(2, dim=1)),
    "bytes": lambda tensor: tensor[5].view(torch.uint8).clone(),
    "expanded": lambda tensor: tensor[2:3].expand(4, 64).clone(),
    "rows": lambda tensor: tensor.index_select(0, torch.tensor([47, 0, 47, 3])),
    "rows of a slice": lambda tensor: tensor[8:].index_select(0, torch.tensor([1, 0])),
    "columns": lambda tensor: tensor.index_select(1, torch.tensor([1, 0])),
    "copied into": lambda tensor: torch.empty(48, 64).copy_(tensor),
    "parameter": lambda tensor: torch.nn.Parameter(tensor) @ VALUES.t(),
    "item": lambda tensor: torch.tensor(tensor[1, 2].item()),
    "list": lambda tensor: torch.tensor(tensor.tolist()),
    "numpy": lambda tensor: torch.tensor(tensor.numpy()),
    "pieces": lambda tensor: torch.cat(
        [torch.tensor(each).flatten() for each in bytes_in_pieces(tensor[1:])]
    ),
    "dlpack": torch.from_dlpack,
    "deepcopy": copy.deepcopy,
    "pickle": lambda tensor: pickle.loads(pickle.dumps(tensor)),
}


@pytest.fixture
def checkpoint(tmp_path):
    save_file({"matrix": VALUES, "vector": VALUES[0].clone()}, tmp_path / "floats.safetensors")
    os.utime(tmp_path / "floats.safetensors", (1, 1))  # the test is quicker than some file systems' clocks
    return quant.open_checkpoint(tmp_path / "floats.safetensors")


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("kept", [0, 1], ids=["emptied", "rewritten"])
def test_each_use_gives_the_values_and_after_a_change_an_error(checkpoint, use, kept, inference):
    with torch.inference_mode(inference):
        result = USES[use](checkpoint.entries["matrix"])
        checkpoint.path.write_bytes(bytes(checkpoint.file.size * kept))
        assert torch.equal(result, USES[use](VALUES))
        assert torch.equal(checkpoint.entries["vector"], VALUES[0])
        with pytest.raises(quant.CheckpointError, match=r"floats\.safetensors.*changed on disk"):
            USES[use](checkpoint.entries["matrix"])


@pytest.mark.parametrize("inference", [False, True])
def test_views_read_nothing(checkpoint, inference):
    os.truncate(checkpoint.path, 0)
    with torch.inference_mode(inference):
        view = checkpoint.entries["matrix"].detach().cpu().float().contiguous().reshape(4, -1)[1:].flatten()
    assert checkpoint.file.offset_of(view) == checkpoint.file.offset_of(checkpoint.entries["matrix"]) + 3072


@pytest.mark.parametrize("inference", [False, True])
def test_a_module_that_adopts_a_tensor_can_be_moved(checkpoint, device, inference):
    with torch.inference_mode(inference):
        module = torch.nn.Linear(64, 48, bias=False, device="meta")
        module.load_state_dict({"weight": checkpoint.entries["matrix"]}, assign=True)
        module.to(device, torch.float64)
        os.truncate(checkpoint.path, 0)
        assert torch.equal(module(torch.eye(64).to(device, torch.float64)).cpu(), VALUES.t().double())


def test_a_write_and_a_row_past_the_end_are_errors(checkpoint):
    matrix = checkpoint.entries["matrix"]
    with pytest.raises(RuntimeError, match=r"floats\.safetensors"):
        matrix[:2].zero_()
    for row in (-1, 48):
        with pytest.raises(IndexError):
            matrix.index_select(0, torch.tensor([row]))


@pytest.mark.parametrize(
    "make",
    [
        lambda tensor: torch.zeros_like(tensor.t()),
        lambda tensor: torch.full_like(tensor, 3, dtype=torch.float16),
        lambda tensor: torch.empty_like(tensor, device="meta"),
        lambda tensor: tensor.new_ones(5),
    ],
)
def test_a_tensor_of_the_same_form_is_made_without_reading_the_file(checkpoint, make):
    matrix = checkpoint.entries["matrix"]
    os.truncate(checkpoint.path, 0)
    made, expected = make(matrix), make(VALUES)
    assert type(made) is torch.Tensor and made.stride() == expected.stride()
    torch.testing.assert_close(made, expected)
