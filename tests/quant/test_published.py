"""Other makers' files, shards, vision towers and shapes, and a search over files with one changed tensor."""

import cProfile
import json
import pstats
import random
import struct

import pytest
import torch

from paged_quant import quant
from paged_quant.quant.files.shapes import regroups
from paged_quant.quant.packed import as_floats

E4M3 = torch.float8_e4m3fn
COMPRESSED = {"quantization_config": {"quant_method": "compressed-tensors"}}


def values(path):
    return {key: as_floats(entry) for key, entry in quant.open_checkpoint(path).entries.items()}


def same(found, expected):
    return found.keys() == expected.keys() and all(torch.equal(found[key], expected[key]) for key in found)


def tiled(trained, dtype, shape, tile):
    """Codes, a scale for each tile, and the values that they stand for."""
    codes = (trained(*shape) * 1000).clamp(-127, 127).to(dtype)
    scales = trained(-(-shape[0] // tile[0]), -(-shape[1] // tile[1]), seed=1).abs()
    spread = torch.kron(scales, torch.ones(tile))[: shape[0], : shape[1]]
    return codes, scales, codes.float() * spread


@pytest.mark.parametrize(
    ("dtype", "tile", "suffix", "content", "view"),
    [
        (E4M3, (128, 128), "weight_scale_inv", None, None),
        (E4M3, (128, 128), "weight_scale", None, None),
        (torch.int8, (128, 128), "weight_scale", None, None),
        (torch.float8_e5m2, (64, 64), "scale_weight", None, None),
        (E4M3, (1, 64), "scale_weight", {"format": "float8_e4m3fn"}, (..., None)),
        (E4M3, (128, 128), "weight_scale", "fp8_pb_wo", (slice(None), None, slice(None), None)),
        (torch.int8, (96, 96), "weight_scale", {"format": "int8_blockwise", "group_size": 96}, None),
        (E4M3, (1, 384), "weight_scale", {"format": "float8_e4m3fn_blockwise", "group_size": 256}, (..., 0)),
    ],
)
def test_scales_for_tiles(trained, write, marker, dtype, tile, suffix, content, view):
    codes, scales, expected = tiled(trained, dtype, (200, 384), tile)
    tensors = {"a.weight": codes, f"a.{suffix}": scales[view or ...]}
    tensors |= {"a.comfy_quant": marker(content)} if content else {}
    assert same(values(write(tensors)), {"a.weight": expected})


def test_an_input_scale_that_repeats_the_weights_is_set_aside(trained, write):
    codes, scales, expected = tiled(trained, E4M3, (256, 256), (64, 64))
    path = write({"a.weight": codes, "a.weight_scale": scales, "a.input_scale": scales})
    assert same(values(path), {"a.weight": expected})
    assert "input_scale" in quant.open_checkpoint(path).notes[0]


def test_compressed_tensors_int8_is_known_by_its_configuration(trained, write, refusal):
    codes, scales, expected = tiled(trained, torch.int8, (8, 256), (1, 256))
    tensors = {"a.weight": codes, "a.weight_scale": scales, "a.weight_zero_point": codes[:, :1] * 0}
    path = write(tensors)
    assert "config.json" in refusal(path, "ConvRot", "a").fix
    path.with_name("config.json").write_text(json.dumps(COMPRESSED))
    assert same(values(path), {"a.weight": expected})
    refusal(write(tensors | {"a.weight_zero_point": codes[:, :1]}), "weight_zero_point", "a")
    rotated = {"quantization_config": COMPRESSED["quantization_config"] | {"transform_config": {"u": {}}}}
    path.with_name("config.json").write_text(json.dumps(rotated))
    refusal(path, "transforms")


@pytest.mark.parametrize("scheme", ["FP8_BLOCK", "FP8_DYNAMIC", "W8A8"])
def test_compressed_tensors_own_files(write, scheme):
    schemes = pytest.importorskip("compressed_tensors.quantization", reason="needs compressed-tensors")
    from compressed_tensors.compressors import ModelCompressor

    model = torch.nn.Sequential(torch.nn.Linear(384, 200, bias=False))
    schemes.apply_quantization_config(model, schemes.QuantizationConfig(config_groups={scheme: ["Linear"]}))
    model[0].weight_scale.data.uniform_(4e-4, 8e-4)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    path = write(model.state_dict())
    path.with_name("config.json").write_text("{}")
    compressor.update_config(path.parent)
    compressor.decompress_model(model)
    assert same(values(path), {"0.weight": model[0].weight.data})


@pytest.mark.parametrize(
    ("dtype", "extra", "cause", "layer"),
    [
        *((dtype, "scale", "SDNQ", "a") for dtype in (torch.float8_e4m3fnuz, torch.float16, torch.int8)),
        (torch.float8_e4m3fnuz, "weight_scale", "float8_e4m3fnuz codes", "a"),
        (torch.float16, "w_scales", "w_scales", "a"),
        (torch.int32, "scales", "MLX", "a"),
        (None, "_weight_qdata", "torchao", "a._weight_qdata"),
        (None, "weight._data", "quanto", "a.weight._data"),
    ],
)
def test_a_good_file_of_another_maker_is_named_and_not_blamed(write, refusal, dtype, extra, cause, layer):
    tensors = {f"a.{extra}": torch.full((8, 1), 0.01)}
    path = write(tensors | ({"a.weight": torch.ones(8, 8).to(dtype)} if dtype else {}))
    error = refusal(path, cause, layer)
    assert isinstance(error, quant.UnsupportedFile) and "download" not in str(error).lower()
    with pytest.raises(quant.UnsupportedFile):
        quant.inspect_checkpoint(path)


def test_w4a8_that_lost_its_codebook(trained, write, refusal):
    tensors = quant.quantize(trained(8, 256), "asym_w4a8_int8").state_dict("a.")
    del tensors["a.weight_codebook"]
    refusal(write(tensors), "weight_codebook is missing", "a")


def test_a_subclass_with_its_own_decoder_does_not_get_its_parents_kernel(packed):
    class Negated(quant.get_layout_class("float8_e4m3fn")):
        @classmethod
        def decode(cls, weight):
            return -super().decode(weight)

    weight = packed("float8_e4m3fn")
    assert weight.layout.reader(weight) is not None and Negated.reader(weight) is None


# Shards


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


# Shapes


@pytest.mark.parametrize(
    ("sign", "key", "shape", "stored"),
    [
        ("head.modulation", "patch_embedding.weight", (8, 4, 1, 2, 2), (8, 16)),
        ("txt_in.input_embedder.weight", "img_in.proj.weight", (8, 4, 1, 2, 2), (32, 1, 2, 2)),
        ("txt_in.input_embedder.weight", "img_in.proj.weight", (8, 4, 1, 2, 2), (8, 4, 2, 2)),
        ("txt_in.input_embedder.weight", "img_in.proj.weight", (8, 4, 1, 1), (8, 4, 1, 1)),
        ("vision_in.proj.0.weight", "img_in.proj.weight", (8, 5, 1, 1, 1), (8, 5)),
        ("x_embedder.proj.weight", "pos_embed", (1, 16, 8), (16, 8)),
        ("cond_seq_linear.weight", "positional_encoding", (1, 16, 8), (1, 1, 16, 8)),
        ("other.weight", "upsample.weight", (16, 8, 2, 2), (16, 8, 2, 2)),
    ],
)
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_shapes_that_detection_reads_are_restored(trained, write_gguf, prefix, sign, key, shape, stored):
    tensor = trained(*shape)
    tensors = {sign: torch.ones(2, 2), key: tensor.view(stored)}
    tensors |= {key.replace("weight", "bias"): torch.ones(8)} if key.endswith("weight") else {}
    assert torch.equal(values(write_gguf({prefix + k: v for k, v in tensors.items()}))[prefix + key], tensor)


def test_a_transposed_matrix_is_not_a_regrouped_one():
    assert regroups((24, 1, 2), (4, 6, 2)) and regroups((6,), (1, 2, 3))
    assert not regroups((4, 6), (6, 4)) and not regroups((2, 12), (4, 6))


# Vision towers


def gemma_tower(width=6):
    """In the order of early converters, whose ffn_up is the MLP's second layer."""
    return {
        "v.blk.0.ln1.weight": torch.ones(4),
        "v.blk.0.ffn_up.weight": torch.ones(4, 16),
        "v.blk.0.ffn_down.weight": torch.ones(16, 4),
        "mm.soft_emb_norm.weight": torch.full((4,), 1.5),
        "mm.input_projection.weight": torch.ones(4, width),
    }


@pytest.fixture
def gemma(write):
    tensors = {"model.layers.0.input_layernorm.weight": torch.ones(6)}
    return write(tensors, {"general.architecture": "gemma3"}, "gemma-3-12b-it-Q4_K_M.safetensors")


def test_gemmas_tower_gets_its_own_form_back(gemma, write_gguf):
    (joined,) = quant.open_encoders([gemma, write_gguf(gemma_tower(), "clip")])
    assert joined.entries["vision_model.encoder.layers.0.mlp.fc1.weight"].shape == (16, 4)
    assert joined.entries["multi_modal_projector.mm_soft_emb_norm.weight"].tolist() == [0.5] * 4
    with pytest.raises(quant.CheckpointError, match="does not fit"):
        quant.open_encoders([gemma, write_gguf(gemma_tower(width=7), "clip")])


@pytest.mark.parametrize(
    ("beside", "taken"),
    [
        ({"mmproj-F16.gguf": 6, "gemma-3-12b-it-mmproj-BF16.gguf": 6}, "gemma-3-12b-it-mmproj-BF16.gguf"),
        ({"mmproj-model-f16.gguf": 6}, "mmproj-model-f16.gguf"),
        ({"mmproj-F16.gguf": 7}, None),
        ({"mmproj-gemma-3-12b-finetune-F16.gguf": 6}, None),
        ({"mmproj-F16.gguf": None}, None),
    ],
    ids=["by name", "unnamed", "another size", "another model", "cut off"],
)
def test_which_tower_beside_an_encoder_is_taken(gemma, write_gguf, beside, taken):
    for name, width in beside.items():
        path = write_gguf(gemma_tower(width or 6), "clip").rename(gemma.with_name(name))
        if width is None:
            path.write_bytes(path.read_bytes()[:-40])
    (encoder,) = quant.open_encoders([gemma])
    assert [file.path.name for file in encoder.files[1:]] == ([taken] if taken else [])


def test_split_q_k_and_v_are_joined_in_their_type(packed, write_gguf):
    parts = {part: packed("gguf_q8_0", (4, 32), seed) for seed, part in enumerate("qkv")}
    tensors = {f"v.blk.0.attn_{part}.weight": (parts[part].tensors["weight"], "Q8_0") for part in parts}
    tensors |= {
        "v.patch_embd.weight": torch.zeros(4, 3, 2, 2),
        "v.patch_embd.weight.1": torch.ones(4, 3, 2, 2),
    }
    entries = quant.open_checkpoint(write_gguf(tensors, "clip")).entries
    joined = entries["visual.blocks.0.attn.qkv.weight"]
    assert joined.format == "gguf_q8_0"
    assert torch.equal(as_floats(joined), torch.cat([as_floats(part) for part in parts.values()]))
    assert entries["visual.patch_embed.proj.weight"][0, 0, :, 0, 0].tolist() == [0, 1]


# Limits and reports


def test_tensors_that_share_unaligned_bytes_cannot_ask_for_any_memory(tmp_path, refusal):
    entry = {"dtype": "F32", "shape": [1 << 18], "data_offsets": [1, 1 + (1 << 20)]}
    header = json.dumps(dict.fromkeys(range(2000), entry)).encode()
    path = tmp_path / "tied.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(1 + (1 << 20)))
    refusal(path, "limit of 4 times the file")


def test_ten_times_the_layers_take_ten_times_the_calls(write):
    def calls(count):
        layer = {
            "a.weight": torch.ones(2, 2).to(E4M3),
            "a.scale_weight": torch.ones(1),
            "scaled_fp8": torch.ones(1),
        }
        path = write(
            {f"part{index}.{key}": tensor for index in range(count) for key, tensor in layer.items()}
        )
        profile = cProfile.Profile()
        assert len(profile.runcall(quant.open_checkpoint, path).entries) == count
        return pstats.Stats(profile).total_calls

    assert calls(400) < 10.5 * calls(40)


def test_names_in_reports_stay_text(trained, write, tmp_path):
    path = write({"blocks.0.\x1b[2J\nfake.weight": trained(64, 64)})
    report = quant.convert_file(path, tmp_path / "out.safetensors", "int8_convrot")
    assert len(report.text().splitlines()) == 2 and all(map(str.isprintable, report.text().splitlines()))


def test_a_result_is_not_named_gguf(trained, write, tmp_path):
    path = write({"blocks.0.a.weight": trained(64, 64)})
    with pytest.raises(quant.CheckpointError, match=r"ends in \.safetensors"):
        quant.convert_file(path, tmp_path / "out.GGUF", "int8_convrot")
    assert list(tmp_path.iterdir()) == [path]


# One changed tensor


def changed(tensors, key, action, rng):
    tensors, tensor = dict(tensors), tensors[key]
    if action == "add":
        suffix = rng.choice(["weight_scale_3", "zero_point", "weight_g_idx", "scale", "scale_weight", "note"])
        return tensors | {f"a.{suffix}": torch.full((3,), 2.0)}, suffix.replace(
            "scale_weight", "weight_scale"
        )
    del tensors[key]
    if action == "rename":
        tensors[rng.choice([key + "s", key.replace("a.", "c.")])] = tensor
    elif action == "reshape":
        shapes = [(-1,), (1, *tensor.shape), (*tensor.shape, 1), tensor.shape[::-1]]
        tensors[key] = tensor.reshape(rng.choice(shapes))
    return tensors, "marker" if key.endswith("comfy_quant") else key.removeprefix("a.")


@pytest.mark.parametrize("container", ["safetensors", "shards", "gguf"])
def test_one_changed_tensor_gives_the_clean_values_or_is_named(
    packed, trained, write, write_gguf, any_format, container
):
    """The shape of a weight is for the model to judge, so here only its values must be the clean ones."""
    shape, rng = (96, 256), random.Random(any_format + container)
    is_blocks = any_format.startswith("gguf_") and container == "gguf"
    if is_blocks and not has_gguf_type(any_format.removeprefix("gguf_").upper()):
        pytest.skip("this gguf package is older than the type")
    weights = {name: packed(any_format, shape, seed) for seed, name in enumerate(("a.", "b."))}
    # A correction is optional and leaves no trace, so its loss is the one change that cannot be seen.
    weights = {
        name: weight.with_tensors({k: v for k, v in weight.tensors.items() if k != "weight_correction"})
        for name, weight in weights.items()
    }
    if is_blocks:
        clean = {name + "weight": weight.tensors["weight"] for name, weight in weights.items()}
    else:
        clean = {
            key: part for name, weight in weights.items() for key, part in weight.state_dict(name).items()
        }

    def save(tensors):
        if container == "safetensors":
            return write(tensors)
        if container == "shards":
            keys, stem = sorted(tensors), rng.randrange(10**9)
            names = [f"{stem}-0000{part}-of-00002.safetensors" for part in (1, 2)]
            return [write({k: tensors[k] for k in keys[n::2]}, name=names[n]) for n in (0, 1)][-1]
        kind = any_format.removeprefix("gguf_").upper()
        return write_gguf(
            {key: as_ggml(key, tensor, kind if is_blocks else None) for key, tensor in tensors.items()}
        )

    assert torch.equal(values(save(clean))["a.weight"], as_floats(weights["a."]))
    own = [key for key in clean if key.startswith("a.")]
    for action in ("add",) * 3 if is_blocks else ("remove", "rename", "reshape", "add"):
        for key in own:
            tensors, cause = changed(clean, key, action, rng)
            try:
                found = values(save(tensors))
            except quant.CheckpointError as error:
                assert error.layer in ("a", "c") and "download" not in str(error).lower(), (
                    action,
                    key,
                    error,
                )
                assert cause in error.problem or (action, key) == ("reshape", "a.weight"), (
                    action,
                    key,
                    error,
                )
            else:
                is_reshaped_weight = (action, key) == ("reshape", "a.weight")
                if is_reshaped_weight and found["a.weight"].squeeze().shape != shape:
                    continue
                assert torch.equal(found["a.weight"].flatten(), as_floats(weights["a."]).flatten()), (
                    action,
                    key,
                )


def has_gguf_type(kind):
    return kind in pytest.importorskip("gguf").GGMLQuantizationType.__members__


def as_ggml(key, tensor, kind):
    """GGUF has no scalars, and of the one-byte types only int8. Its converters widen an fp8 weight."""
    if kind and tensor.dtype == torch.uint8:
        return tensor, kind
    is_widened = tensor.is_floating_point() and key.endswith(".weight")
    is_bytes = tensor.element_size() == 1 and not is_widened
    return (tensor.view(torch.int8) if is_bytes else tensor.float()).reshape(tensor.shape or 1)
