"""Each bad file is refused when it is opened, by name, with the layer if any and the likely fix."""

import cProfile
import json
import os
import pickle
import pstats
import random
import struct
import sys
import tracemalloc
import zipfile

import psutil
import pytest
import torch

from paged_quant import quant
from paged_quant.quant.files import bounded_json, mapped, safetensors

NAN, INF = float("nan"), float("inf")


def container(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, stop, dtype="U8", shape=None):
    return {
        "dtype": dtype,
        "shape": [stop - start] if shape is None else shape,
        "data_offsets": [start, stop],
    }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    ("content", "cause", "layer"),
    [
        (b"", "empty", None),
        (b"\x10\0\0", "cut off", None),
        (b"\n<!DOCTYPE html><html><body>Log in</body></html>", "web page", None),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 11900000000\n",
            "LFS pointer",
            None,
        ),
        (b'{"error": "Unauthorized"}', "JSON text", None),
        (b"Entry not found", "starts with .*Entry not found", None),
        (bytes(4096), "neither safetensors nor GGUF", None),
        (container({"a": entry(0, 4)}, bytes(4))[:30], "cut off", None),
        (container({"a": entry(0, 4)}, bytes(3)), "cut off", None),
        (container({}), "no tensors", None),
        (container(b'{"a": oops}'), "header cannot be read", None),
        (container(b'{"a": 1, "a": 2}'), "appears twice", None),
        (container({"a": entry(0, 4, "F32", [2])}, bytes(4)), "cannot hold", "a"),
        (container({"a": entry(0, 4, "Q9")}, bytes(4)), "dtype Q9 is unknown", "a"),
        (container({"a": entry(0, 0, shape=[0, 2**62, 2**62])}), "damaged", "a"),
        (container({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)), "overlap", "a"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_whole_model(path, refusal, content, cause, layer):
    path.write_bytes(content)
    assert isinstance(refusal(path, cause, layer), quant.UnsupportedFile) == ("unknown" in cause)


def test_a_folder_and_a_missing_file(path, refusal):
    refusal(path, "cannot be opened")
    path.mkdir()
    refusal(path, "not a file")


def test_pickles_are_never_opened(path, refusal):
    witness = path.with_name("ran")

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(witness),)

    path.write_bytes(pickle.dumps(Payload()))
    refusal(path, "pickle")
    torch.save({"a": Payload()}, path)
    assert zipfile.is_zipfile(path)
    assert isinstance(refusal(path, "pickle"), quant.UnsupportedFile)
    assert not witness.exists()


@pytest.mark.parametrize(
    ("format", "suffix", "change", "cause"),
    [
        ("float8_e4m3fn", "weight", None, "weight is missing"),
        ("nvfp4", "weight_scale_2", None, "weight_scale_2 is missing"),
        ("asym_w4a8_int8", "weight_s_channel", None, "weight_s_channel is missing"),
        ("float8_e4m3fn", "weight_scale", lambda scale: scale * NAN, "not finite"),
        (
            "int8_convrot",
            "weight_scale",
            lambda scale: scale.index_fill(0, torch.tensor(7), INF),
            "not finite",
        ),
        (
            "nvfp4",
            "weight_scale",
            lambda scale: scale.view(torch.uint8).index_fill(0, torch.tensor(9), 127),
            "finite",
        ),
        ("mxfp8", "weight_scale", lambda scale: scale.index_fill(0, torch.tensor(9), 255), "not finite"),
        ("w6a8_int8", "weight_correction", lambda offsets: offsets * INF, "not finite"),
        ("float8_e4m3fn", "pre_quant_scale", lambda _: torch.ones(7), r"should be of shape \[256\]"),
        ("float8_e4m3fn", "weight_scale", lambda _: torch.ones(2, 2), r"is float32 \[2, 2\], but should be"),
        ("int8_convrot", "weight_scale", lambda scale: scale.T, "one for each of the 256 rows"),
        ("nvfp4", "weight_scale", lambda scale: scale[:128], r"should be of shape \[256, 16\]"),
        ("nvfp4", "weight", lambda codes: codes.float(), "should be uint8"),
    ],
)
def test_a_damaged_layer(packed, write, refusal, format, suffix, change, cause):
    tensors = packed(format, (256, 256)).state_dict("a.")
    original = tensors.pop("a." + suffix, None)
    if change:
        tensors["a." + suffix] = change(original)
    refusal(write(tensors), cause, "a")


@pytest.mark.parametrize("place", [0, 999, 1000, -1])
def test_block_scales_are_checked_to_the_edges_of_their_pieces(packed, write, refusal, monkeypatch, place):
    monkeypatch.setattr(mapped, "_PIECE", 1000)
    tensors = packed("nvfp4", (256, 256)).state_dict("a.")
    quant.open_checkpoint(write(tensors))
    tensors["a.weight_scale"] = tensors["a.weight_scale"].view(torch.uint8).clone()
    tensors["a.weight_scale"].view(-1)[place] = 127
    refusal(write(tensors), "not finite", "a")


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2", "int8_convrot", "nvfp4", "mxfp8"])
def test_codes_that_lost_both_marker_and_scale(packed, write, refusal, format):
    refusal(write({"a.weight": packed(format).tensors["weight"]}), "scale is missing", "a")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"format": "int2_lattice"}, "'int2_lattice' is unknown"),
        ({"format": "x\nFAKE LOG LINE"}, "is unknown"),
        ({"format": 8}, "not a name"),
        ([1], "names no format"),
        (b'{"format": "int8', "not valid JSON"),
        ({"format": "int8_convrot", "convrot_groupsize": 128}, "not a power of 4"),
        ({"format": "int8", "convrot": "maybe"}, "should be true or false"),
        (b"[" * 5000, "nested deeper"),
        (b" " * 70_000, "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_marker(packed, write, marker, refusal, content, cause):
    refusal(write({**packed("int8_convrot").state_dict("a."), "a.comfy_quant": marker(content)}), cause, "a")


@pytest.mark.parametrize(("key", "maker"), [("a.weight.absmax", "bitsandbytes"), ("a.qweight", "Nunchaku")])
def test_other_libraries_formats_are_named(write, refusal, key, maker):
    assert isinstance(refusal(write({key: torch.zeros(4)}), maker, key), quant.UnsupportedFile)


@pytest.mark.parametrize(
    ("key", "kind"),
    [
        ("lora_unet_double_blocks_0_img_attn_qkv.lora_down.weight", "LoRA"),
        ("diffusion_model.blocks.0.self_attn.q.lora_A.weight", "LoRA"),
        ("diffusion_model.blocks.0.ffn.0.lokr_w1", "LoRA"),
        ("decoder.conv_in.weight", "VAE"),
        ("decoder.middle.0.residual.0.gamma", "VAE"),
        ("encoder.block.0.layer.0.SelfAttention.q.weight", "text encoder"),
        ("controlnet_blocks.0.weight", "ControlNet"),
        ("first_stage_model.decoder.conv_in.weight", "all-in-one checkpoint"),
        ("double_blocks.0.img_attn.qkv.weight", None),
        ("blocks.0.adaln_lora.1.weight", None),
    ],
)
def test_kinds_of_file(key, kind):
    assert quant.guess_kind([key]) == kind


@pytest.mark.parametrize(
    "make",
    [
        lambda: (safetensors.MAX_HEADER_BYTES + 1).to_bytes(8, "little") + b"{",
        lambda: container(b'{"a":' + b"[" * 1_000_000 + b"}"),
        lambda: container(b'{"a":[' + b"{}," * bounded_json.MAX_VALUES + b"0]}"),
        lambda: container(dict.fromkeys(range(safetensors.MAX_TENSORS + 1), 0)),
        lambda: b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
        lambda: b"GGUF" + struct.pack("<IQQ", 3, 1, 2**60),
    ],
    ids=["header size", "nesting", "values", "tensors", "GGUF tensors", "GGUF fields"],
)
def test_limits_are_enforced_in_bounded_memory(path, refusal, make):
    pytest.importorskip("gguf")
    path.write_bytes(make())
    tracemalloc.start()
    try:
        refusal(path, "limit of")
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_brackets_inside_strings_do_not_count_as_nesting(write):
    metadata = {"workflow": '\\"' + "[{" * 100 + "\\"}
    assert quant.open_checkpoint(write({"a": torch.ones(1)}, metadata)).metadata == metadata


def test_a_refused_file_is_closed_though_its_error_is_kept(write):
    path = write({"a.weight": torch.ones(4, 64, dtype=torch.int8), "a.comfy_quant": torch.ones(3).byte()})
    with pytest.raises(quant.CheckpointError) as kept:
        quant.open_checkpoint(path)
    assert path.name in str(kept.value)
    assert sys.platform == "win32" or str(path) not in [file.path for file in psutil.Process().open_files()]
    path.write_bytes(b"a new download")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file be replaced or cut")
def test_a_file_that_changes_while_it_is_open(write):
    path = write({"a": torch.ones(4096)})
    checkpoint = quant.open_checkpoint(path)
    write({"a": torch.zeros(4096)}).replace(path)
    checkpoint.file.check_unchanged()
    assert checkpoint.entries["a"].all()

    checkpoint = quant.open_checkpoint(path)
    os.truncate(path, 100)
    with pytest.raises(quant.CheckpointError, match="changed on disk"):
        checkpoint.file.check_unchanged()


# Raise this for a longer search.
FUZZ_ROUNDS = int(os.environ.get("PAGED_QUANT_FUZZ_ROUNDS", 600))
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    1,
    4,
    2**70,
    1.5,
    NAN,
    "",
    "nvfp4",
    "gguf_q4_0",
    "plain",
    "\ud800",
    "²",
    [],
    [0],
    {},
]
OPTIONS = ["format", "convrot", "convrot_groupsize", "group_size", "orig_shape", "num_experts", "params"]


def opens_or_is_refused(path):
    """Any other exception fails the test. Whatever opens must also decode."""
    try:
        checkpoint = quant.open_checkpoint(path)
    except quant.CheckpointError as error:
        assert str(error).isprintable()
        return False
    for value in checkpoint.entries.values():
        if isinstance(value, quant.PackedWeight):
            assert value.dequantize(torch.float32).shape == value.shape
    return True


def test_fuzzed_layers(packed, write, marker):
    rng = random.Random(0)
    formats = [*quant.WRITABLE_FORMATS, "convrot_w4a4", "asym_w4a8_int8", "w6a8_int8", "gguf_q4_0"]
    layers = [
        packed(format, shape).state_dict("a.") for format in formats for shape in [(4, 256), (2, 4, 256)]
    ]
    keys = sorted(
        {key for layer in layers for key in layer} | {"a.input_scale", "a.pre_quant_scale", "scaled_fp8"}
    )
    dtypes = [
        torch.uint8,
        torch.int8,
        torch.int32,
        torch.bool,
        torch.float16,
        torch.float32,
        torch.float8_e5m2,
    ]
    outcomes = []
    for _ in range(FUZZ_ROUNDS):
        tensors = dict(rng.choice(layers))
        options = json.loads(tensors["a.comfy_quant"].numpy().tobytes())
        if rng.random() < 0.5:
            options[rng.choice(OPTIONS)] = rng.choice(
                [*ODD_VALUES, *formats, [4, 256], [2, 512], [4, 16, 16]]
            )
        tensors["a.comfy_quant"] = marker(options)
        for _ in range(rng.randrange(3)):
            key = rng.choice([*tensors, *keys])
            old = tensors.pop(key, torch.ones(()))
            shape = [rng.choice([0, 1, 2, 4, 16, 256]) for _ in range(rng.randrange(4))]
            for new in rng.sample(
                [old.flatten(), old[None], old.to(rng.choice(dtypes)), torch.ones(shape)], 1
            ):
                tensors |= {key: new} if rng.random() < 0.8 else {}
        header = json.dumps({"layers": {"a": rng.choice([options, *ODD_VALUES])}})
        metadata = rng.choice(
            [{}, {}, {"_quantization_metadata": header}, {"quantization_config": "modelopt"}]
        )
        outcomes.append(opens_or_is_refused(write(tensors, metadata or None, name="fuzz.safetensors")))
    assert 0.1 < sum(outcomes) / len(outcomes) < 0.9


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_fuzzed_headers(packed, write, write_gguf, path, kind):
    def describe(writer):
        writer.add_head_count(2)
        writer.add_array("comfy.gguf.orig_shape.blk.0.attn_q.weight", [4, 32])
        writer.add_tokenizer_pre("tekken")
        writer.add_token_list(["<s>", "a", "b"])
        writer.add_token_types([3, 1, 1])

    if kind == "gguf":
        blocks = packed("gguf_q4_0", (4, 32)).tensors["weight"]
        tensors = {"blk.0.attn_q.weight": (blocks, "Q4_0"), "output_norm.weight": torch.ones(4)}
        clean = write_gguf(tensors, "llama", describe).read_bytes()
    else:
        clean = write(packed("int8_convrot", (2, 16)).state_dict("a."), {"name": "x"}).read_bytes()
    rng = random.Random(0)
    outcomes = []
    for _ in range(FUZZ_ROUNDS):
        raw = bytearray(clean)
        for _ in range(rng.randint(1, 3)):
            raw[rng.randrange(len(raw))] = rng.choice([rng.randrange(256), *b'\0\1\xff019"[{,-'])
        path.write_bytes(raw[: rng.randrange(len(raw))] if rng.random() < 0.1 else raw)
        outcomes.append(opens_or_is_refused(path))
    assert any(outcomes) and not all(outcomes)


def test_tensors_that_share_unaligned_bytes_cannot_ask_for_any_memory(tmp_path, refusal):
    entry = {"dtype": "F32", "shape": [1 << 18], "data_offsets": [1, 1 + (1 << 20)]}
    header = json.dumps(dict.fromkeys(range(2000), entry)).encode()
    path = tmp_path / "tied.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes(1 + (1 << 20)))
    refusal(path, "limit of 4 times the file")


def test_ten_times_the_layers_take_ten_times_the_calls(write):
    def calls(count):
        layer = {
            "a.weight": torch.ones(2, 2).to(torch.float8_e4m3fn),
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
