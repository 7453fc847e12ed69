"""Files and layouts of other makers."""

import json

import pytest
import torch

from paged_quant import quant
from paged_quant.tests.quant.support import same, values

E4M3 = torch.float8_e4m3fn
COMPRESSED = {"quantization_config": {"quant_method": "compressed-tensors"}}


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


def test_a_configuration_that_cannot_be_read_is_named(trained, write, monkeypatch):
    codes, scales, _ = tiled(trained, torch.int8, (8, 256), (1, 256))
    path = write({"a.weight": codes, "a.weight_scale": scales})
    path.with_name("config.json").write_text(json.dumps(COMPRESSED))
    real = type(path).open

    def refusing(self, *args, **kwargs):
        """Permissions would not stop root."""
        if self.name == "config.json":
            raise PermissionError(13, "Permission denied")
        return real(self, *args, **kwargs)

    monkeypatch.setattr(type(path), "open", refusing)
    with pytest.raises(quant.CheckpointError, match=r"config\.json.*Permission denied"):
        quant.open_checkpoint(path)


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
