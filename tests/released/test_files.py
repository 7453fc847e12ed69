"""Files that a release saved open whole, with the values that it read from them."""

import pytest
import safetensors.torch
import torch

from paged_quant import quant, runtime
from paged_quant.tests.released.releases import RELEASES, label
from paged_quant.tests.released.surface import fingerprint

LAYER = "blocks.0.mlp.weight"
pytestmark = pytest.mark.parametrize(
    "path", [path for release in RELEASES for path in sorted(release.glob("files/*"))], ids=label
)


def fingerprints(path):
    stored = safetensors.torch.load_file(path.parent.with_name("fingerprints.safetensors"))
    return {key.partition("/")[2]: sums for key, sums in stored.items() if key.startswith(f"{path.stem}/")}


def assert_same_values(values, expected):
    # Undoing a rotation is a matmul, whose last bits differ between processors. One code is 100 times more.
    torch.testing.assert_close(fingerprint(values.cpu()), expected, rtol=0, atol=1e-4)


def test_it_opens_with_the_same_values(path):
    file, expected = quant.open_checkpoint(path), fingerprints(path)
    assert file.metadata["title"] == "A layer"
    assert file.entries.keys() == expected.keys()
    for key, entry in file.entries.items():
        assert_same_values(entry.dequantize(torch.float32) if key == LAYER else entry, expected[key])


def test_a_paged_layer_multiplies_by_those_values(path, device):
    entries, layer = quant.open_checkpoint(path).entries, torch.nn.Linear(256, 64, bias=False, device="meta")
    net = torch.nn.Sequential(layer)
    model = runtime.page_module(net, device, weights={"0.weight": entries[LAYER]}, matmul="exact")
    with torch.no_grad():
        assert_same_values(net(torch.eye(256, device=device)).T, fingerprints(path)[LAYER])
    model.close()
