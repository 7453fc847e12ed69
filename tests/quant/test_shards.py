"""A model that is saved as several files."""

import json

import pytest
import torch

from paged_quant import quant
from paged_quant.quant.packed import as_floats
from paged_quant.tests.quant.support import same, values


@pytest.fixture
def shards(packed, write):
    """Writes two layers so that one's scale lies apart from its weight, and each shard declares one."""
    weights = {"a": packed("nvfp4"), "blocks.0.b": packed("float8_e4m3fn", (64, 256))}
    tensors = {f"{name}.{key}": part for name in weights for key, part in weights[name].tensors.items()}

    def save(*names):
        weight_map = {key: names[key != "a.weight"] for key in tensors}
        paths = []
        for name, layer in zip(names, weights, strict=True):
            header = {"_quantization_metadata": json.dumps({"layers": {layer: weights[layer].format}})}
            paths.append(write({k: v for k, v in tensors.items() if weight_map[k] == name}, header, name))
        return paths, weight_map, {name + ".weight": as_floats(weight) for name, weight in weights.items()}

    return save


@pytest.mark.parametrize(
    "pattern", ["m-0000{}-of-00002.safetensors", "m.fp16_0000{}-of-000002.fp16.safetensors"]
)
def test_any_numbered_shard_opens_the_set(shards, refusal, tmp_path, pattern):
    paths, _, expected = shards(pattern.format(1), pattern.format(2))
    for path in paths:
        assert same(values(path), expected)
    for key, source in (("a.weight", paths[0]), ("blocks.0.b.weight", paths[1])):
        weight = quant.open_checkpoint(paths[1]).entries[key]
        assert weight.source.path == source and weight.source.offset_of(weight.tensors["weight"]) is not None
    assert quant.inspect_checkpoint(paths[0])["bytes"] == sum(path.stat().st_size for path in paths)
    quant.convert_file(paths[0], tmp_path / "whole.safetensors", "int8_convrot")
    assert values(tmp_path / "whole.safetensors").keys() == expected.keys()
    paths[0].unlink()
    refusal(paths[1], f"{paths[0].name} is missing")


def test_an_index_joins_shards_of_any_names(shards, write, refusal, tmp_path):
    paths, weight_map, expected = shards("first.safetensors", "model.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": weight_map}))
    for path in (*paths, index):
        assert same(values(path), expected)
    paths[0].unlink()
    refusal(paths[1], "first.safetensors is missing")
    paths[1].unlink()
    assert list(values(write({"other": torch.ones(1)}, name="model.safetensors"))) == ["other"]


def test_what_is_no_set_of_shards(write):
    assert list(values(write({"a": torch.ones(1)}, name="epoch-3-of-10.safetensors"))) == ["a"]
    first = write({"a": torch.ones(1)}, name="m-00001-of-00002.safetensors")
    write({"a": torch.zeros(1)}, name="m-00002-of-00002.safetensors")
    with pytest.raises(quant.CheckpointError, match="also in another shard"):
        quant.open_checkpoint(first)


def test_a_split_gguf(write_gguf):
    parts = [
        write_gguf({key: torch.ones(2)}, describe=lambda w: w.add_uint16("split.count", 2)) for key in "ab"
    ]
    parts = [part.rename(part.with_name(f"m-0000{n}-of-00002.gguf")) for n, part in enumerate(parts, 1)]
    assert list(values(parts[1])) == ["a", "b"]
