"""Each decoder gives its twin's bits."""

import pytest
import torch

from paged_quant.harness.packed_weights import FORMATS, TWIN_FORMATS, on_device, random_weight
from paged_quant.quant import PackedWeight, quantize
from paged_quant.quant.kernels import readers
from paged_quant.quant.kernels.card import describe
from paged_quant.quant.kernels.launcher import current_stream
from paged_quant.quant.kernels.recoders import Converter
from paged_quant.quant.ops import plan_decode
from paged_quant.quant.rotation import rotate
from paged_quant.tests.kernels.support import BF16, F16, F32, GPU, assert_same_bits, normal

pytestmark = pytest.mark.gpu


def check(weight, dtype, kernels="native"):
    plan = plan_decode(weight, dtype, GPU, kernels)
    assert plan.kernel.startswith(kernels), plan.reason
    assert_same_bits(plan.bind(on_device(weight.tensors, GPU))(), weight.dequantize(dtype))


@pytest.mark.parametrize("format", FORMATS)
def test_every_format(format):
    # f32 hides no difference behind a rounding. 131 rows cross a tile of swizzled scales.
    check(random_weight(format, 131, 768), F32)


@pytest.mark.parametrize(
    ("format", "n", "k", "dtype", "how"),
    [
        ("float8_e4m3fn", 7, 301, BF16, {"extras": ("row_scales", "pre_quant_scale")}),
        ("float8_e5m2", 1, 5, F16, {}),
        ("int8_tensorwise", 33, 264, BF16, {"extras": ("one_scale",)}),
        ("int8_convrot", 5, 12, F32, {"convrot_groupsize": 4}),
        ("int8_convrot", 9, 272, BF16, {"convrot_groupsize": 16, "extras": ("pre_quant_scale",)}),
        ("int8_convrot", 6, 320, F16, {"convrot_groupsize": 64}),
        ("nvfp4", 150, 277, BF16, {"extras": ("pre_quant_scale",)}),
        ("nvfp4", 3, 40, F16, {}),
        ("mxfp8", 130, 291, BF16, {}),
        ("convrot_w4a4", 5, 320, BF16, {"convrot_groupsize": 64}),
        ("asym_w4a8_int8", 21, 512, BF16, {"extras": ("weight_codebook",)}),
        ("asym_w4a8_int8", 21, 512, F32, {"extras": ("weight_correction", "f32_groups"), "group_size": 32}),
        ("w6a8_int8", 3, 80, F32, {"convrot_groupsize": 16}),
        ("w5a8_int8", 7, 320, BF16, {"convrot_groupsize": 64, "extras": ("f32_groups",)}),
        ("w3a8_int8", 7, 192, F16, {"convrot_groupsize": 64, "group_size": 32}),
        ("float8_e5m2_blockwise", 70, 200, BF16, {"block_size": (64, 64), "extras": ("bf16_tiles",)}),
        ("int8_blockwise", 5, 96, F16, {"block_size": (1, 32), "extras": ("pre_quant_scale",)}),
        ("gguf_q8_0", 3, 96, BF16, {}),
        ("gguf_q4_k", 8, 96, F16, {}),  # Its blocks run on from row to row.
    ],
)
def test_odd_shapes_and_options(format, n, k, dtype, how):
    check(random_weight(format, n, k, **how), dtype)


@pytest.mark.parametrize("format", ["float8_e4m3fn", "int8_convrot", "nvfp4"])
def test_convolution(format):
    check(quantize(normal(10, 16, 3, 3), format), BF16)


@pytest.mark.parametrize("format", ["float8_e4m3fn", "int8_convrot", "nvfp4"])
def test_bank_of_experts(format):
    check(quantize(normal(3, 10, 64) * torch.tensor([1, 30, 0.1]).view(3, 1, 1), format), BF16)


@pytest.mark.parametrize("capability", [None, (7, 5)], ids=["own", "sm75"])
@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("codes", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_fp8_code_at_every_magnitude(codes, dtype, capability):
    """NaNs, infinities, subnormals and overflow, through the hardware's conversions and through ours."""
    weight = random_weight(str(codes).removeprefix("torch."), 64, 256, extras=("row_scales",))
    weight.tensors["weight"].view(torch.uint8)[:] = torch.arange(256)
    weight.tensors["weight_scale"][:] = torch.logspace(-41, 12, 64).unsqueeze(1)
    reader, tensors = readers.true_values(weight), on_device(weight.tensors, GPU)
    decoded = torch.empty(weight.shape, dtype=dtype, device=GPU)
    convert = Converter(reader, dtype, describe(GPU, capability))
    convert(reader.matrix(tensors), reader.rows, decoded.data_ptr(), current_stream(GPU.index))
    assert_same_bits(decoded, weight.dequantize(dtype))


def test_the_largest_rotated_sums():
    """They are held in 16 bits."""
    weight = random_weight("int8_convrot", 512, 256)
    positive = rotate(torch.eye(256), 256) > 0
    weight.tensors["weight"][:] = torch.where(torch.cat([positive, ~positive]), 127, -128)
    check(weight, F32)


def test_every_mxfp8_exponent():
    weight = random_weight("mxfp8", 128, 256)
    weight.tensors["weight_scale"].view(-1)[:] = torch.arange(1024) % 255
    check(weight, F32)


def test_what_has_no_kernel_gets_the_twin_and_a_reason():
    cases = {
        "rotation groups of 1024": random_weight("int8_convrot", 2, 1024, convrot_groupsize=1024),
        "pre_quant_scale": random_weight("gguf_q4_k", 8, 96, extras=("pre_quant_scale",)),
    }
    for why, weight in cases.items():
        plan = plan_decode(weight, BF16, GPU, "native")
        assert plan.fallback and why in plan.reason
        assert_same_bits(plan.bind(on_device(weight.tensors, GPU))(), weight.dequantize(BF16))


@pytest.mark.parametrize("format", TWIN_FORMATS)
def test_rare_types_give_the_same_bits_on_the_gpu(format):
    pytest.importorskip("gguf")
    check(random_weight(format, 9, 512), F32, "torch")


def test_unscaled_fp8():
    check(PackedWeight.plain(normal(9, 40).to(torch.float8_e4m3fn)), BF16)


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2", "nvfp4"])
def test_kitchen_agrees(format):
    pytest.importorskip("comfy_kitchen")
    check(random_weight(format, 144, 272), BF16, "kitchen")
