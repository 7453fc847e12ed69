"""Zeros that a quantizer divided by their scale of 0, and input scales that calibration never set."""

import pytest
import torch

from paged_quant import quant
from paged_quant.harness.stock_routes import GENERATIONS
from paged_quant.quant.swizzle import swizzle
from paged_quant.tests.kernels.support import BF16, F32, Layer, assert_same_bits, error, normal, plan_in_fp8
from paged_quant.tests.quant.support import same, values

NAN, E4M3, E5M2 = float("nan"), torch.float8_e4m3fn, torch.float8_e5m2


def plans(weight, device):
    own = torch.cuda.get_device_capability(device) if device.type == "cuda" else (99, 0)
    for capability in (capability for capability in GENERATIONS.values() if capability <= own):
        for matmul in ("auto", "exact"):
            yield quant.plan_linear(weight, BF16, device, matmul, capability=capability)
        if weight.layout.operands == "fp8" and capability == (8, 9):
            yield plan_in_fp8(weight, BF16, device, capability)


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2", "nvfp4"])
def test_a_layer_of_zeros_is_zero_on_every_route(format, device, write):
    tensors = quant.quantize(torch.zeros(128, 256), format).state_dict("a.")
    codes, scale = (
        ("a.weight_scale", "a.weight_scale_2") if format == "nvfp4" else ("a.weight", "a.weight_scale")
    )
    tensors |= {codes: (tensors[codes].float() / 0).to(tensors[codes].dtype), scale: torch.zeros(())}
    assert tensors[codes].float().isnan().all()
    weight = quant.open_checkpoint(write(tensors)).entries["a.weight"]
    for plan in plans(weight, device):
        for rows in (1, 40):
            x, bare, with_lora = normal(rows, 256), Layer(weight), Layer(weight, rank=16)
            assert_same_bits(bare.bind(plan, device)(x.to(device)), bare.bias.repeat(rows, 1))
            assert error(with_lora.bind(plan, device)(x.to(device)), with_lora.exact(x)) < 0.03, plan.kernel


@pytest.mark.parametrize(
    ("format", "dtype", "shape", "part"),
    [
        ("float8_e4m3fn", E4M3, (8, 64), (1, 64)),
        ("float8_e5m2", E5M2, (8, 64), (1, 64)),
        ("float8_e4m3fn", E4M3, (4, 8, 64), (1, 8, 64)),
        ("float8_e4m3fn_blockwise", E4M3, (64, 96), (32, 32)),
        ("float8_e5m2_blockwise", E5M2, (2, 64, 96), (1, 32, 32)),
        ("mxfp8", E4M3, (32, 96), (1, 32)),
    ],
)
def test_a_row_an_expert_or_a_tile_of_zeros(format, dtype, shape, part, trained, write, marker):
    scales = torch.ones([size // side for size, side in zip(shape, part, strict=True)])
    scales.view(-1)[1::3] = 0
    spread = torch.kron(scales, torch.ones(part))
    expected = trained(*shape).to(dtype).float() * spread
    tensors = {
        "a.weight": (expected / spread).to(dtype),
        "a.weight_scale": swizzle((scales * 127).byte()) if format == "mxfp8" else scales,
        "a.comfy_quant": marker({"format": format, **({"block_size": 32} if "block" in format else {})}),
    }
    assert same(values(write(tensors)), {"a.weight": expected})


def test_a_grouped_row_of_zeros(packed, write):
    weight = packed("w5a8_int8")
    expected, tensors = weight.dequantize(F32), weight.state_dict("a.")
    expected[3] = tensors["a.weight_s_channel"][3] = 0
    tensors["a.weight_s_rel"].view(torch.uint8)[3] = 0xFF
    assert same(values(write(tensors)), {"a.weight": expected})


def test_nan_codes_that_were_widened(write):
    path = write({"a.weight": torch.full((8, 64), NAN).half(), "a.weight_scale": torch.zeros(())})
    assert same(values(path), {"a.weight": torch.zeros(8, 64)})


def test_finite_codes_stay_in_the_file(trained, write):
    tensors = {"a.weight": trained(8, 64).to(E4M3), "a.weight_scale": torch.arange(8.0)}
    file = quant.open_checkpoint(write(tensors))
    assert file.file.offset_of(file.entries["a.weight"].tensors["weight"]) is not None


UNUSABLE = {
    "zero": torch.zeros(()),
    "negative": torch.tensor(-1.0),
    "subnormal": torch.tensor(1e-42),
    "NaN": torch.tensor(NAN),
    "infinite": torch.tensor([float("inf")]),
    "empty": torch.zeros(0),
    "several": torch.ones(256),
    "integer": torch.tensor(1),
}


@pytest.mark.parametrize("format", ["float8_e4m3fn", "nvfp4", "int8_convrot"])
@pytest.mark.parametrize("kind", UNUSABLE)
def test_an_unusable_input_scale_is_named_and_reaches_no_route(format, kind, packed, write):
    weight = packed(format)
    file = quant.open_checkpoint(write({**weight.state_dict("a."), "a.input_scale": UNUSABLE[kind]}))
    assert file.entries["a.weight"].tensors.keys() == weight.tensors.keys()
    assert torch.equal(file.entries["a.weight"].dequantize(F32), weight.dequantize(F32))
    assert "input_scale of a is not used" in file.notes[0]


@pytest.mark.parametrize("dtype", [BF16, E4M3])
def test_an_input_scale_beside_a_weight_with_no_scale(dtype, trained, write, refusal):
    weight, scale = trained(8, 64), {"a.input_scale": torch.zeros(())}
    assert same(
        values(write({"a.weight": weight.to(dtype), **scale})), {"a.weight": weight.to(dtype).float()}
    )
    refusal(write({"a.weight": (weight * 2000).to(dtype), **scale}), "weight_scale is missing", "a")
