"""Files as converters and careless tools leave them: the clean file's value, or a refusal with the cause."""

import json
import pickle

import pytest
import torch

from paged_quant import quant
from paged_quant.quant.nibbles import swap_nibbles
from paged_quant.quant.swizzle import unswizzle

F32 = torch.float32
LAYER = "blocks.0.proj"
WEIGHT, SCALE, MARKER = (f"{LAYER}.{suffix}" for suffix in ("weight", "weight_scale", "comfy_quant"))
MODELOPT = {"quantization_config": json.dumps({"quant_method": "modelopt"})}


def without(tensors, *keys):
    return {key: tensor for key, tensor in tensors.items() if key not in keys}


def declaration(tensors):
    return json.loads(tensors[MARKER].numpy().tobytes())


def header(layers):
    return {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}


def read(path, prefix=""):
    """The one layer of a file, which must leave no marker or scale among the entries."""
    entries = quant.open_checkpoint(path).entries
    assert list(entries) == [prefix + WEIGHT]
    return entries[prefix + WEIGHT]


def assert_same(found, clean):
    assert (found.layout, found.shape, found.options) == (clean.layout, clean.shape, clean.options)
    assert found.tensors.keys() == clean.tensors.keys()
    for suffix, tensor in clean.tensors.items():
        assert found.tensors[suffix].dtype == tensor.dtype and found.tensors[suffix].shape == tensor.shape
    assert torch.equal(found.dequantize(F32), clean.dequantize(F32))


@pytest.fixture
def layer(packed, marker):
    """A clean weight and its entries in a file. It is square, so that a scale fits either axis."""

    def make(format, shape=(256, 256)):
        weight = packed(format, shape)
        tensors = weight.state_dict(LAYER + ".")
        return weight, {
            **tensors,
            MARKER: marker(without(declaration(tensors), *weight.layout.written_options)),
        }

    return make


@pytest.mark.parametrize("shape", [(48, 256), (3, 48, 256)], ids=["matrix", "bank"])
def test_every_format_comes_back_from_a_file_without_a_copy(layer, any_format, shape, write):
    clean, tensors = layer(any_format, shape)
    found = read(write(tensors, name="модель (1) [final].ckpt.txt"))
    assert_same(found, clean)
    assert found.source.offset_of(found.tensors["weight"]) is not None
    for tensor in found.tensors.values():
        assert tensor.ndim or found.source.offset_of(tensor) is None


@pytest.mark.parametrize("format", ["float8_e5m2", "int8_convrot", "nvfp4", "mxfp8", "w6a8_int8"])
@pytest.mark.parametrize(
    ("in_file", "in_header"),
    [
        ("", ""),
        ("model.diffusion_model.", ""),
        ("", "model.diffusion_model."),
        ("net.", "model."),
        ("text_encoders.t5xxl.transformer.", ""),
    ],
)
def test_a_header_declares_layers_under_any_prefix(layer, write, format, in_file, in_header):
    clean, tensors = layer(format)
    stored = {in_file + key: tensor for key, tensor in without(tensors, MARKER).items()}
    assert_same(read(write(stored, header({in_header + LAYER: declaration(tensors)})), in_file), clean)


@pytest.mark.parametrize(
    "spelling",
    [
        b'{"format": "int8_tensorwise", "convrot": true}\0\0\0\0',
        b'\xef\xbb\xbf {"format": "INT8", "convrot": "true", "convrot_groupsize": "256"}\r\n',
        b'{"format": "int8_tensorwise", "params": {"convrot": 1, "convrot_groupsize": 256.0}}',
        b'"{\\"format\\": \\"int8-convrot\\"}"',
        b'{"convrot": true, "made_by": "a converter"}',
        b"int8_convrot",
    ],
)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bfloat16])
def test_spellings_of_a_marker(layer, write, marker, spelling, dtype):
    clean, tensors = layer("int8_convrot")
    assert_same(read(write({**tensors, MARKER: marker(spelling).to(dtype)})), clean)


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize(
    "content", [None, b"", b"\0\0", b"{}", b"null", b'{"format": "fp8"}', b"float8_e4m3fn"]
)
def test_fp8_needs_no_marker_and_its_dtype_outranks_one(layer, write, marker, format, content):
    clean, tensors = layer(format)
    tensors = without(tensors, MARKER) if content is None else {**tensors, MARKER: marker(content)}
    assert_same(read(write(tensors)), clean)


def test_unmarked_layers_that_have_one_meaning(layer, trained, packed, write):
    clean, tensors = layer("mxfp8", (32, 64))
    assert_same(read(write(without(tensors, MARKER))), clean)

    codes = torch.randint(-127, 128, (8, 256), dtype=torch.int8)
    assert torch.equal(read(write({WEIGHT: codes, SCALE: torch.tensor(0.5)})).dequantize(F32), codes * 0.5)

    clean, tensors = layer("nvfp4")
    sibling = packed("nvfp4", seed=1).state_dict("blocks.1.proj.")
    assert_same(quant.open_checkpoint(write({**without(tensors, MARKER), **sibling})).entries[WEIGHT], clean)


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "text_encoders.t5xxl.transformer."])
def test_legacy_scaled_fp8_in_either_dtype(layer, write, format, prefix):
    clean, tensors = layer(format)
    legacy = {
        f"{prefix}scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn),
        f"{prefix}{WEIGHT}": tensors[WEIGHT],
        f"{prefix}{LAYER}.scale_weight": tensors[SCALE].reshape(1),
        f"{prefix}{LAYER}.scale_input": torch.ones(1),
    }
    assert quant.open_checkpoint(write(legacy)).dialect == "legacy scaled fp8"
    assert_same(read(write(legacy), prefix), clean)
    assert_same(read(write(without(legacy, f"{prefix}scaled_fp8")), prefix), clean)

    legacy |= {f"{prefix}scaled_fp8": torch.zeros(2), f"{prefix}{LAYER}.scale_input": torch.tensor([0.25])}
    found = read(write(legacy), prefix)
    assert found.options == {"full_precision_matrix_mult": True} and found.tensors["input_scale"] == 0.25


@pytest.mark.parametrize("format", ["float8_e5m2", "int8_convrot", "nvfp4", "mxfp8", "asym_w4a8_int8"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8])
def test_bytes_stored_under_another_dtype_are_reinterpreted(layer, write, format, dtype):
    clean, tensors = layer(format)
    stored = {
        key: tensor.view(dtype) if tensor.element_size() == 1 else tensor for key, tensor in tensors.items()
    }
    assert_same(read(write(stored)), clean)


def test_widened_fp8_codes_are_read_and_other_floats_with_a_scale_are_not(layer, write, refusal):
    clean, tensors = layer("float8_e4m3fn")
    widened = tensors[WEIGHT].bfloat16()
    assert_same(read(write({**tensors, WEIGHT: widened})), clean)
    refusal(write({**tensors, WEIGHT: clean.dequantize(torch.bfloat16)}), "may be applied already", LAYER)
    refusal(write(without({**tensors, WEIGHT: widened}, SCALE)), "scale is missing", LAYER)


def test_a_declared_layer_that_was_left_in_float_is_plain(trained, write):
    exact = trained(8, 16).bfloat16()
    assert torch.equal(read(write({WEIGHT: exact}, header({LAYER: {"format": "nvfp4"}}))), exact)
    assert torch.equal(read(write({WEIGHT: exact, f"{LAYER}.scale_weight": torch.ones(1)})), exact)


@pytest.mark.parametrize(
    ("format", "shape"),
    [
        ("float8_e4m3fn", (1,)),
        ("float8_e4m3fn", (1, 1)),
        ("int8_convrot", (256,)),
        ("convrot_w4a4", (256, 1)),
        ("nvfp4", (-1,)),
        ("mxfp8", (-1,)),
    ],
)
def test_scales_of_another_shape(layer, write, format, shape):
    clean, tensors = layer(format)
    scale = tensors[SCALE].reshape(shape)
    assert_same(read(write({**tensors, SCALE: scale.double() if scale.dtype == F32 else scale})), clean)


@pytest.mark.parametrize("shape", [(16, 16), (16, 4, 3, 3)], ids=["linear", "conv"])
def test_fp8_scales_for_each_row(write, marker, shape):
    codes = torch.randn(shape).to(torch.float8_e4m3fn)
    scales = torch.rand(16) + 0.5
    found = read(write({WEIGHT: codes, SCALE: scales, MARKER: marker({"format": "float8_e4m3fn_rowwise"})}))
    assert torch.equal(found.dequantize(F32).flatten(1), codes.float().flatten(1) * scales[:, None])
    assert not found.stock_readable


@pytest.mark.parametrize("format", ["float8_e4m3fn", "int8_convrot", "nvfp4", "mxfp8", "asym_w4a8_int8"])
def test_pre_quant_scale_applies_in_every_format(layer, write, format):
    clean, tensors = layer(format)
    smoothing = torch.linspace(0.5, 2, 256).bfloat16()
    found = read(write({**tensors, f"{LAYER}.pre_quant_scale": smoothing}))
    assert torch.equal(found.dequantize(F32), clean.dequantize(F32) * smoothing)
    assert found.stock_readable == (format == "nvfp4")


def test_pre_quant_scale_on_a_float_layer_is_folded_in(trained, write):
    exact, smoothing = trained(8, 16), torch.linspace(0.5, 2, 16)
    assert torch.equal(read(write({WEIGHT: exact, f"{LAYER}.pre_quant_scale": smoothing})), exact * smoothing)


def test_a_header_never_erases_a_markers_rotation(layer, write, refusal):
    clean, tensors = layer("int8_convrot")
    assert_same(read(write(tensors, header({LAYER: {"format": "int8_tensorwise"}}))), clean)
    refusal(
        write(tensors, header({LAYER: {"format": "int8_tensorwise", "convrot": False}})), "disagree", LAYER
    )


@pytest.mark.parametrize("format", ["int8_convrot", "convrot_w4a4", "asym_w4a8_int8"])
def test_a_lost_rotation_flag_is_refused(layer, write, marker, refusal, format):
    _, tensors = layer(format)
    refusal(write(without(tensors, MARKER)), "ConvRot", LAYER)
    refusal(write({**tensors, MARKER: marker(b"")}), "ConvRot", LAYER)


@pytest.mark.parametrize(
    ("format", "content", "cause"),
    [
        ("int8_convrot", {"format": "int8_tensorwise", "convrot_groupsize": 256}, "rotation is in doubt"),
        ("int8_convrot", {"format": "int8_convrot", "convrot": False}, "contradicts"),
        ("float8_e4m3fn", {"format": "float8_e4m3fn", "convrot": True}, "convrot is not supported"),
    ],
)
def test_a_rotation_in_doubt_is_refused(layer, write, marker, refusal, format, content, cause):
    refusal(write({**layer(format)[1], MARKER: marker(content)}), cause, LAYER)


def test_nibble_order_comes_from_evidence_or_is_refused(layer, write, refusal):
    clean, comfy = layer("nvfp4", (48, 96))
    modelopt = {**comfy, WEIGHT: swap_nibbles(comfy[WEIGHT]), SCALE: unswizzle(comfy[SCALE], 48, 6)}
    declared = header({LAYER: {"format": "nvfp4"}})
    assert_same(read(write(without(modelopt, MARKER), declared | MODELOPT)), clean)
    refusal(write(without(modelopt, MARKER), declared), "nibble order.*not swizzled", LAYER)
    refusal(write(without(comfy, MARKER)), "nibble order.*no marker", LAYER)
    refusal(write(comfy, MODELOPT), "nibble order.*ModelOpt and also", LAYER)


def test_a_modelopt_file_of_mixed_formats(packed, write):
    clean = {"a": packed("int8_tensorwise"), "b": packed("float8_e4m3fn")}
    tensors = {f"{name}.{suffix}": part for name in clean for suffix, part in clean[name].tensors.items()}
    path = write(tensors, MODELOPT | header({name: {"format": "mixed_precision"} for name in clean}))
    for name, weight in clean.items():
        assert_same(quant.open_checkpoint(path).entries[name + ".weight"], weight)


def test_one_layers_scale_order_settles_the_files(layer, packed, write):
    clean, tensors = layer("mxfp8")
    odd = packed("mxfp8", (32, 64)).state_dict("odd.")
    tensors |= odd | {SCALE: unswizzle(tensors[SCALE], 256, 8)}
    tensors["odd.weight_scale"] = unswizzle(odd["odd.weight_scale"], 32, 2)
    assert_same(quant.open_checkpoint(write(tensors)).entries[WEIGHT], clean)


@pytest.mark.parametrize(
    "suffix", ["weight_scale_2", "weight_zero_point", "weight_scale_inv", "scale", "weight_correction"]
)
def test_a_scale_is_never_dropped_in_silence(layer, write, refusal, suffix):
    refusal(write({**layer("float8_e4m3fn")[1], f"{LAYER}.{suffix}": torch.ones(())}), suffix, LAYER)


def test_scales_that_play_no_part_are_named_in_the_log(layer, write, caplog):
    clean, tensors = layer("float8_e4m3fn")
    assert_same(read(write({**tensors, f"{LAYER}.k_scale": torch.ones(())})), clean)
    assert f"{LAYER}.k_scale" in caplog.text


def test_plain_fp8_and_a_models_own_scales_pass_through(trained, write):
    tensors = {
        WEIGHT: trained(8, 16).to(torch.float8_e4m3fn),
        "shared.weight": (trained(8, 16) * 2000).to(torch.float8_e4m3fn),
        "blocks.0.norm.scale": torch.ones(16),
        "sampler.input_scale": torch.ones(1),
        "spiece_model": torch.arange(9, dtype=torch.uint8),
    }
    checkpoint = quant.open_checkpoint(write(tensors, {"config": "{}"}))
    assert (checkpoint.dialect, checkpoint.metadata) == ("unquantized", {"config": "{}"})
    assert checkpoint.entries.keys() == tensors.keys()
    assert all(
        torch.equal(checkpoint.entries[key].float(), tensor.float()) for key, tensor in tensors.items()
    )


@pytest.mark.parametrize("shift", [1, 2, 3])
def test_unaligned_data(layer, trained, write, shift):
    clean, tensors = layer("int8_convrot")
    floats = {"small.weight": trained(4, 4), "large.weight": trained(600, 512)}
    path = write(tensors | floats)
    raw = path.read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    path.write_bytes((end - 8 + shift).to_bytes(8, "little") + raw[8:end] + b" " * shift + raw[end:] + b"\n")
    entries = quant.open_checkpoint(path).entries
    assert_same(entries[WEIGHT], clean)
    assert all(torch.equal(entries[key], tensor) for key, tensor in floats.items())


def test_a_refusal_survives_pickling(layer, write, refusal):
    error = refusal(write(without(layer("float8_e4m3fn")[1], SCALE)), "weight_scale is missing", LAYER)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
