"""A download of full size that still has zeros is refused. A model's own zeros never are."""

import json
import os
import random

import pytest
import torch

from paged_quant import quant
from paged_quant.quant.packed import as_floats
from paged_quant.tests.quant.support import same, values

FORMATS = ["bfloat16", "float32", *quant.WRITABLE_FORMATS, "gguf_q8_0", "gguf_q4_k"]
LAYERS = [f"blocks.{block}.{name}." for block in range(3) for name in ("qkv", "out", "up", "down")]
WIDTH = 512


@pytest.fixture
def model(trained, packed, write, write_gguf):
    """Writes a file. `change` alters each layer's floats, which GGUF's random blocks have none of."""

    def save(format, change=lambda layer, weight: weight):
        tensors = {}
        for seed, layer in enumerate(LAYERS):
            if format.startswith("gguf_"):
                blocks = packed(format, (128, WIDTH), seed).tensors["weight"]
                tensors[layer + "weight"] = blocks, format.removeprefix("gguf_").upper()
            elif format in quant.WRITABLE_FORMATS:
                tensors |= quant.quantize(change(layer, trained(128, WIDTH, seed=seed)), format).state_dict(
                    layer
                )
            else:
                weight = change(layer, trained(128, WIDTH, seed=seed))
                tensors[layer + "weight"] = weight.bfloat16().to(getattr(torch, format))
            tensors[layer + "bias"] = torch.zeros(128)
        return (write_gguf if format.startswith("gguf_") else write)(tensors)

    return save


def zeroed(path, start, stop):
    data = bytearray(path.read_bytes())
    data[start:stop] = bytes(len(data[start:stop]))
    copy = path.with_stem(f"{start}-{stop}")
    copy.write_bytes(data)
    return copy


def places(path):
    """Where each tensor of a safetensors file starts and stops, in the file's order."""
    data = path.read_bytes()
    first = 8 + int.from_bytes(data[:8], "little")
    found = {
        key: [first + at for at in entry["data_offsets"]] for key, entry in json.loads(data[8:first]).items()
    }
    return dict(sorted(found.items(), key=lambda item: item[1]))


def assert_unfinished(path):
    with pytest.raises(quant.CheckpointError, match="zeros where weights should be") as caught:
        quant.open_checkpoint(path)
    assert "Download it again" in caught.value.fix and caught.value.layer + "." in LAYERS
    assert not isinstance(caught.value, quant.UnsupportedFile)  # The switch would hand that to stock.


@pytest.mark.parametrize("format", FORMATS)
def test_a_tail_of_zeros(model, format):
    path, rng = model(format), random.Random(format)
    size = path.stat().st_size
    for start in (
        size // 50,
        size * 7 // 10,
        *(rng.randrange(size // 50, size * 8 // 10) for _ in range(20)),
    ):
        assert_unfinished(zeroed(path, start, size))
        assert_unfinished(zeroed(path, start + -start % 4096, size))


@pytest.mark.parametrize("format", FORMATS)
def test_a_segment_that_never_arrived(model, format):
    path, rng = model(format), random.Random(format)
    size = path.stat().st_size
    for _ in range(20):
        start = rng.randrange(size // 50, size * 7 // 10)
        assert_unfinished(zeroed(path, start, start + rng.randrange(size // 5, size // 4)))


@pytest.mark.parametrize("format", ["bfloat16", "float8_e4m3fn", "int8_convrot", "nvfp4"])
def test_zeros_within_one_weight_or_from_a_boundary_on(model, format):
    path = model(format)
    start, stop = places(path)["blocks.1.up.weight"]
    assert_unfinished(zeroed(path, start + 5000, stop - 5000))
    for first in (start, start + 4096):
        assert_unfinished(zeroed(path, first, path.stat().st_size))


def test_a_shard_is_named(trained, write):
    first, second = (
        write({f"blocks.{part}.up.weight": trained(64, WIDTH)}, name=f"m-0000{part}-of-00002.safetensors")
        for part in (1, 2)
    )
    zeroed(second, 10_000, 1 << 20).replace(second)
    with pytest.raises(quant.CheckpointError, match=f"^{second.name}.*zeros"):
        quant.open_checkpoint(first)


def test_a_hole_between_the_probes_is_found_by_the_file_system(trained, write):
    path = write({"blocks.0.up.weight": trained(64, WIDTH).repeat(512, 1)})
    data, sparse, start, stop = path.read_bytes(), path.with_stem("sparse"), 16 << 10, 112 << 10
    with sparse.open("wb") as file:
        file.write(data[:start])
        file.seek(stop)
        file.write(data[stop:])
    with sparse.open("rb") as file:
        if not hasattr(os, "SEEK_HOLE") or os.lseek(file.fileno(), 0, os.SEEK_HOLE) > stop:
            pytest.skip("this file system shows no holes")
    assert_unfinished(sparse)


def masked(rows=slice(0), columns=slice(0)):
    def change(layer, weight):
        weight[rows], weight[:, columns] = 0, 0
        return weight

    return change


def zero_layers(*endings):
    return lambda layer, weight: torch.zeros_like(weight) if layer.endswith(endings) else weight


OWN_ZEROS = {
    "untrained projections": zero_layers("out.", "down.", "up."),
    "a block that was switched off": zero_layers(*LAYERS[4:8]),
    "padding rows": masked(rows=slice(70, None)),
    "pruned first and last heads": masked(rows=[*range(48), *range(80, 128)]),
    "added rows and columns": masked(rows=slice(64, None), columns=slice(300, None)),
    "added first rows and columns": masked(rows=slice(64), columns=slice(300)),
    "an identity": lambda layer, weight: torch.eye(*weight.shape).index_fill(0, torch.arange(9, 99), 0),
    "a triangle": lambda layer, weight: weight.triu(450),
    "tiles": lambda layer, weight: (
        weight * torch.kron(torch.eye(4)[[0, 3, 2, 1]].tril(), torch.ones(32, 128))
    ),
}


@pytest.mark.parametrize("format", FORMATS[:-2])
@pytest.mark.parametrize("kind", OWN_ZEROS)
def test_a_models_own_zeros(model, trained, format, kind):
    found = as_floats(quant.open_checkpoint(model(format, OWN_ZEROS[kind])).entries[LAYERS[0] + "weight"])
    expected = OWN_ZEROS[kind](LAYERS[0], trained(128, WIDTH))
    assert (found - expected).norm() < 0.15 * expected.norm()


def with_zeroed_markers(path, first=0):
    data = bytearray(path.read_bytes())
    for start, stop in [place for key, place in places(path).items() if key.endswith("comfy_quant")][first:]:
        data[start:stop] = bytes(stop - start)
    copy = path.with_stem(f"markers-{first}")
    copy.write_bytes(data)
    return copy


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2", "nvfp4", "mxfp8"])
@pytest.mark.parametrize("first", [0, 5])
def test_markers_of_zeros_alone_lose_nothing(model, format, first):
    path = model(format)
    assert same(values(with_zeroed_markers(path, first)), values(path))


def test_many_markers_of_zeros_after_a_layer_of_zeros(trained, write):
    tensors = {}
    for index in range(100, 400):
        weight = quant.quantize(trained(16, 64) * (index < 399), "float8_e4m3fn")
        tensors |= weight.state_dict(f"blocks.{index}.")
    path = write(tensors)
    assert same(values(with_zeroed_markers(path)), values(path))


def test_rotated_integers_cannot_do_without_their_markers(model, refusal):
    path = model("int8_convrot")
    assert "download it again" in refusal(with_zeroed_markers(path, -1), "all zeros", "blocks.2.up").fix
    size = path.stat().st_size
    assert "download it again" in refusal(zeroed(path, size - 30, size), "is zeros", "blocks.2.up").fix
