"""Writing: what the file holds, and what is left when writing fails."""

import argparse
import errno
import json
import os
import weakref

import pytest
import torch

from paged_quant import quant
from paged_quant.cli import convert, inspect

F32 = torch.float32
QUANTIZED = ["blocks.0.attn.qkv", "blocks.0.mlp.0", "blocks.1.attn.qkv", "blocks.1.mlp.0"]


def run(command, *arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args([*map(str, arguments), "--device", "cpu"]))


@pytest.fixture
def model(trained):
    tensors = {
        f"{name}.weight": trained(128, 256, seed=seed).bfloat16() for seed, name in enumerate(QUANTIZED)
    }
    return tensors | {
        "img_in.weight": trained(256, 64).bfloat16(),
        "blocks.0.attn.qkv.bias": trained(127).half(),
        "blocks.0.conv.weight": trained(64, 64, 3, 3),
        "text_encoders.clip_l.transformer.text_model.encoder.layers.0.mlp.fc1.weight": trained(64, 256),
        "blocks.0.attn.comfy_attention.config": torch.tensor(list(b'{"attention": "a"}'), dtype=torch.uint8),
        "steps": torch.tensor(7),
        "nothing": torch.zeros(0, 3),
        "mask": torch.tensor([True, False, True]),
    }


@pytest.fixture
def target(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "new.safetensors"


@pytest.mark.parametrize("format", quant.WRITABLE_FORMATS)
def test_the_file_holds_the_quantized_blocks_and_all_else_unchanged(model, write, target, format, device):
    source = write(model, {"config": "{}", "modelspec.hash_sha256": "0x0"})
    report = quant.convert_file(source, target, format, device=device)
    checkpoint = quant.open_checkpoint(target)
    assert checkpoint.entries.keys() == model.keys() and checkpoint.metadata == {"config": "{}"}
    assert sorted(report.errors) == QUANTIZED
    for key, exact in model.items():
        found = checkpoint.entries[key]
        if (layer := key.removesuffix(".weight")) in QUANTIZED:
            decoded = found.dequantize(F32)
            assert found.label == format and found.stock_readable
            assert found.options.get("full_precision_matrix_mult", False) == (format == "float8_e5m2")
            assert torch.equal(decoded, quant.quantize(exact, format).dequantize(F32))
            assert report.errors[layer] == pytest.approx(
                float((decoded - exact).norm() / exact.float().norm()), rel=1e-4
            )
        else:
            assert found.dtype == exact.dtype and torch.equal(found, exact)


def test_fp8_without_scales_counts_as_quantized_already(model, write, target):
    key = f"{QUANTIZED[0]}.weight"
    report = quant.convert_file(write(model | {key: model[key].to(torch.float8_e4m3fn)}), target, "nvfp4")
    assert "1 were quantized already, and that error comes on top." in report.summary()


def test_the_safetensors_package_reads_it_and_every_tensor_is_aligned(model, target):
    quant.save_quantized(model, target, "nvfp4")
    loaded = pytest.importorskip("safetensors.torch").load_file(target)
    assert json.loads(loaded["blocks.0.mlp.0.comfy_quant"].numpy().tobytes()) == {"format": "nvfp4"}
    raw = target.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    for key, entry in json.loads(raw[8:start]).items():
        assert (start + entry["data_offsets"][0]) % loaded[key].element_size() == 0


def test_packed_sources_are_kept_converted_or_decoded_for_stock(packed, trained, target):
    entries = {
        "blocks.0.same.weight": packed("int8_convrot", (64, 256)),
        "blocks.0.other.weight": packed("gguf_q4_k", (64, 256)),
        "blocks.0.bare.weight": trained(64, 256).to(torch.float8_e4m3fn),
        "head.weight": packed("nvfp4"),
        "img_in.weight": packed("asym_w4a8_int8"),
        "embed_tokens.weight": packed("mxfp8"),
    }
    report = quant.save_quantized(entries, target, "int8_convrot")
    found = quant.open_checkpoint(target).entries
    assert list(report.errors) == ["blocks.0.other", "blocks.0.bare"] and max(report.errors.values()) < 0.01
    for key in ("blocks.0.same.weight", "head.weight"):
        assert torch.equal(found[key].dequantize(F32), entries[key].dequantize(F32))
    assert report.decoded == ("img_in", "embed_tokens")
    for key in ("img_in.weight", "embed_tokens.weight"):
        assert torch.equal(found[key], entries[key].dequantize(torch.bfloat16))


@pytest.mark.parametrize(
    ("name", "shape", "formats"),
    [
        ("double_blocks.0.img_attn.qkv.weight", (9216, 3072), quant.WRITABLE_FORMATS),
        ("encoder.block.3.layer.1.DenseReluDense.wo.weight", (4096, 10240), quant.WRITABLE_FORMATS),
        (
            "blocks.0.ffn.0.weight",
            (80, 256),
            ("float8_e4m3fn", "float8_e5m2", "nvfp4", "int8_convrot", "asym_w4a8_int8"),
        ),
        (
            "input_blocks.4.1.transformer_blocks.0.attn2.to_k.weight",
            (640, 2048),
            ("float8_e4m3fn", "float8_e5m2", "mxfp8", "int8_convrot"),
        ),
        ("double_stream_blocks.0.block.ff_i.shared_experts.w1.weight", (3584, 2560), quant.WRITABLE_FORMATS),
        ("encoder.block.0.shared.weight", (32128, 4096), ()),
        ("txt_in.weight", (3072, 4096), ()),
        ("model.embed_tokens.weight", (151936, 2560), ()),
        ("blocks.0.modulation", (256, 256), ()),
        ("first_stage_model.decoder.up_blocks.0.to_q.weight", (512, 512), ()),
    ],
)
def test_the_default_choice_of_layers(name, shape, formats):
    assert (
        tuple(each for each in quant.WRITABLE_FORMATS if quant.should_quantize(name, shape, each)) == formats
    )


def test_skip_layers(model, target):
    with pytest.raises(quant.CheckpointError, match=r"'blokcs\.0' in the layers to skip matches no layer"):
        quant.save_quantized(model, target, "mxfp8", skip_layers="blokcs.0")
    with pytest.raises(quant.CheckpointError, match="no layer would be quantized"):
        quant.save_quantized(model, target, "mxfp8", skip_layers="blocks")
    report = quant.save_quantized(model, target, "mxfp8", skip_layers=" blocks.1.mlp,\r\nblocks.*.qkv,")
    assert list(report.errors) == ["blocks.0.mlp.0"]


def test_lazy_values_are_computed_one_at_a_time(trained, target):
    computed = []

    class Lazy:
        shape, dtype = (64, 256), F32

        def to(self, device, dtype):
            assert sum(reference() is not None for reference in computed) <= 1
            value = trained(*self.shape)
            computed.append(weakref.ref(value))
            return value

    done = []
    entries = {f"{kind}.{index}.weight": Lazy() for index in range(4) for kind in ("blocks", "heads")}
    quant.save_quantized(entries, target, "float8_e4m3fn", progress=done.append)
    assert len(computed) == 8 and done == list(range(1, 9))


@pytest.mark.parametrize("appears", ["before", "meanwhile"])
def test_an_existing_file_is_never_overwritten(model, target, appears):
    if appears == "before":
        target.write_text("mine")
    with pytest.raises(quant.CheckpointError, match="never overwritten"):
        quant.save_quantized(model, target, "mxfp8", progress=lambda done: target.write_text("mine"))
    assert list(target.parent.iterdir()) == [target] and target.read_text() == "mine"


def test_an_interrupt_leaves_nothing(model, target):
    def interrupt(done):
        assert not target.exists()
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        quant.save_quantized(model, target, "mxfp8", progress=interrupt)
    assert not list(target.parent.iterdir())


def test_a_full_disk_leaves_nothing(model, target):
    resource = pytest.importorskip("resource", reason="needs a limit on file size")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(quant.CheckpointError) as caught:
            quant.save_quantized(model, target, "mxfp8")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.strerror(errno.EFBIG) in caught.value.problem and "has room" in caught.value.fix
    assert not list(target.parent.iterdir())


@pytest.mark.parametrize("format", quant.WRITABLE_FORMATS)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_weight_that_is_not_finite_is_named(model, target, format, value):
    model["blocks.1.mlp.0.weight"][3, 3] = value
    with pytest.raises(quant.CheckpointError, match=r"layer blocks\.1\.mlp\.0: .*not finite"):
        quant.save_quantized(model, target, format)
    assert not list(target.parent.iterdir())


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("blocks.0.q.lora_A.weight", "this is a LoRA"),
        ("controlnet_blocks.0.weight", "this is a ControlNet"),
        ("single_transformer_blocks.0.proj_mlp.weight", "Diffusers"),
    ],
)
def test_files_that_would_not_load_once_converted_are_refused(write, trained, target, key, cause):
    with pytest.raises(quant.CheckpointError, match=cause):
        quant.convert_file(write({key: trained(64, 256)}), target, "mxfp8")


def test_convert_then_inspect_on_the_command_line(model, write, capsys):
    source = write(model, name="my model.safetensors")
    assert run(convert, source, "--format", "nvfp4", "--skip-layers", "blocks.1.mlp") == 0
    printed = capsys.readouterr()
    assert "%  blocks.0.mlp.0\n" in printed.out and "3 layers became nvfp4" in printed.out
    assert "12/12 tensors" in printed.err

    result = source.with_name("my model-nvfp4.safetensors")
    assert run(inspect, result, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["dialect"], report["bytes"]) == ("per-layer markers", result.stat().st_size)
    nvfp4 = next(row for row in report["formats"] if row["format"] == "nvfp4")
    assert (nvfp4["tensors"], nvfp4["bytes"]) == (3, 3 * (128 * 128 + 128 * 16 + 4))
    plan = quant.plan_linear(
        quant.quantize(model["blocks.0.mlp.0.weight"], "nvfp4"), torch.bfloat16, torch.device("cpu")
    )
    assert nvfp4["kernels"] == [{"kernel": plan.kernel, "reason": plan.reason, "layers": 3}]

    assert run(inspect, result) == 0
    assert f"3 x {plan.kernel}: {plan.reason}" in capsys.readouterr().out


def test_inspect_lists_suspect_scales(packed, write):
    tensors = {}
    for name, format, change in [
        ("sound", "float8_e4m3fn", torch.clone),
        ("inverted", "float8_e4m3fn", torch.reciprocal),
        ("negative", "int8_convrot", torch.neg),
        ("hole", "mxfp8", torch.zeros_like),
    ]:
        tensors |= packed(format).state_dict(name + ".")
        tensors[name + ".weight_scale"] = change(tensors[name + ".weight_scale"])
    found = {
        item["layer"]: item["problem"] for item in quant.inspect_checkpoint(write(tensors))["suspect_scales"]
    }
    assert found.keys() == {"inverted", "negative", "hole"}
    assert "reciprocal" in found["inverted"] and "negative" in found["negative"] and "zero" in found["hole"]


def test_the_command_gives_no_clean_report_of_a_model_that_is_not_whole(trained, write, capsys):
    tensors = {f"blocks.{n}.{part}.0.weight": trained(64, 64) for n in range(3) for part in ("attn", "mlp")}
    del tensors["blocks.1.attn.0.weight"]
    tensors["blocks.2.mlp.0.weight"] = trained(32, 64)
    assert run(inspect, write(tensors)) == 0
    report = capsys.readouterr().out
    assert (
        "blocks.1.attn.0.weight is missing" in report and "blocks.2.mlp.0.weight has shape [32, 64]" in report
    )
    assert "Not checked: whether it holds a whole model" in report


def test_names_in_reports_stay_text(trained, write, tmp_path):
    path = write({"blocks.0.\x1b[2J\nfake.weight": trained(64, 64)})
    report = quant.convert_file(path, tmp_path / "out.safetensors", "int8_convrot")
    assert len(report.text().splitlines()) == 2 and all(map(str.isprintable, report.text().splitlines()))


def test_a_result_is_not_named_gguf(trained, write, tmp_path):
    path = write({"blocks.0.a.weight": trained(64, 64)})
    with pytest.raises(quant.CheckpointError, match=r"ends in \.safetensors"):
        quant.convert_file(path, tmp_path / "out.GGUF", "int8_convrot")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nobody shorten a mapped file")
@pytest.mark.parametrize("turn", range(1, 5))
def test_a_source_that_is_shortened_meanwhile_is_an_error_and_leaves_nothing(model, write, target, turn):
    source = write(model)

    def progress(_):
        return lambda done: done == turn and os.truncate(source, 0)

    with pytest.raises(quant.CheckpointError, match=f"{source.name}.*changed on disk"):
        quant.convert_file(source, target, "int8_convrot", progress=progress)
    assert not list(target.parent.iterdir())
