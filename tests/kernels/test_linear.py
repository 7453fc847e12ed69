"""What every bound linear layer promises, whoever implements it."""

import threading
from dataclasses import replace

import pytest
import torch

from paged_quant.harness.packed_weights import FORMATS, on_device, random_weight
from paged_quant.quant import PackedWeight
from paged_quant.quant.fusion import Form
from paged_quant.quant.kernels.card import describe
from paged_quant.quant.kernels.project import bind_projection, bind_projection_of_codes
from paged_quant.quant.ops import plan_linear
from paged_quant.quant.rotation import rotate
from paged_quant.tests.kernels.support import (
    BF16,
    F16,
    F32,
    GPU,
    Layer,
    assert_same_bits,
    error,
    normal,
    plan_in_fp8,
)

# The relative error of a product whose input is rounded to each type, with room to spare.
TOLERANCES = {"float": 0.006, "int8": 0.03, "fp8": 0.05, "nvfp4": 0.13}


def tolerance(plan):
    if plan.kernel.endswith("float matmul"):
        return TOLERANCES["float"]
    return next((TOLERANCES[name] for name in ("nvfp4", "fp8") if name in plan.kernel), TOLERANCES["int8"])


@pytest.mark.parametrize("capability", [None, (8, 6), (9, 0), (12, 0)])
@pytest.mark.parametrize("matmul", ["auto", "exact", "fast"])
def test_twins_of_every_format(matmul, capability):
    x = normal(2, 9, 256)
    for format in FORMATS:
        layer = Layer(random_weight(format, 64, 256, extras=("pre_quant_scale",)), rank=16)
        plan = plan_linear(layer.weight, BF16, "cpu", matmul, capability=capability)
        assert error(layer.bind(plan, "cpu")(x), layer.exact(x)) < tolerance(plan), (format, plan.kernel)
        assert not plan.fallback
        if matmul == "exact" or capability is None:
            assert plan.kernel.endswith("float matmul")


def test_a_plain_layer_is_torch_itself(device):
    layer, x = Layer(PackedWeight.plain(normal(24, 40))), normal(1, 40).to(device)
    expected = torch.nn.functional.linear(x, layer.weight.tensors["weight"].to(device), layer.bias.to(device))
    plan = plan_linear(layer.weight, BF16, device, "fast")
    assert_same_bits(layer.bind(plan, device)(x), expected)
    assert (plan.scratch_bytes, plan.fallback) == (0, False)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_few_rows_of_every_format(format):
    layer = Layer(random_weight(format, 131, 768), F32)
    linear = layer.bind(plan_linear(layer.weight, F32, GPU, "exact", "native"), GPU)
    for rows in (1, 3):
        x = normal(rows, 768, dtype=F32)
        assert error(linear(x.to(GPU)), layer.exact(x)) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "k", "dtype", "how"),
    [
        ("int8_convrot", 2368, BF16, {"convrot_groupsize": 64, "extras": ("pre_quant_scale",)}),
        ("asym_w4a8_int8", 16384, F16, {"extras": ("weight_correction", "weight_codebook")}),
        ("nvfp4", 40, BF16, {}),
    ],
)
def test_few_rows_with_a_low_rank_term(format, k, dtype, how):
    layer, x = Layer(random_weight(format, 37, k, **how), dtype, rank=48), normal(2, 1, k, dtype=dtype)
    linear = layer.bind(plan_linear(layer.weight, dtype, GPU, "exact", "native"), GPU)
    assert error(linear(x.to(GPU)), layer.exact(x)) < 0.004


CASES = [
    ("float8_e4m3fn", "fp8", ("input_scale",)),
    ("float8_e4m3fn", "fp8", ("row_scales",)),
    ("float8_e5m2", "fp8", ()),
    ("float8_e4m3fn", "auto", ("row_scales",)),
    ("int8_convrot", "auto", ("pre_quant_scale",)),
    ("int8_tensorwise", "auto", ("one_scale",)),
    ("convrot_w4a4", "auto", ()),
    ("asym_w4a8_int8", "auto", ("weight_codebook",)),
    ("nvfp4", "exact", ()),
    ("nvfp4", "auto", ("pre_quant_scale",)),
]


@pytest.fixture(params=["torch", "kitchen", "native"])
def kernels(request):
    if request.param == "kitchen":
        pytest.importorskip("comfy_kitchen")
    return request.param


def planned(format, matmul, extras, kernels, dtype=BF16, capability=None):
    options = {"linear_dtype": "int8"} if format == "convrot_w4a4" else {}
    layer = Layer(random_weight(format, 160, 512, extras=extras, **options), dtype, rank=32)
    if matmul == "fp8":
        return layer, plan_in_fp8(layer.weight, dtype, GPU, capability, kernels)
    return layer, plan_linear(layer.weight, dtype, GPU, matmul, kernels, capability=capability)


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "matmul", "extras"), CASES)
def test_any_layout_of_the_input(format, matmul, extras, kernels):
    layer, plan = planned(format, matmul, extras, kernels, capability=(8, 9))
    linear, wide = layer.bind(plan, GPU), normal(2, 70, 1040).to(GPU)
    inputs = {
        "contiguous": wide[..., :512].contiguous(),
        "strided rows": wide[..., 512:1024],
        "part of each batch": wide[:, 3:, :512],
        "unaligned": wide.flatten()[3 : 3 + 40 * 512].view(40, 512),
        "strided columns": wide[0, :, :1024:2],
        "transposed": wide.flatten()[: 512 * 24].view(512, 24).t(),
        "broadcast": wide[0, :1, :512].expand(20, 512),
        "vector": wide[0, 0, :512],
    }
    before = wide.clone()
    for name, x in inputs.items():
        y = linear(x)
        assert (y.shape, y.dtype) == ((*x.shape[:-1], 160), BF16), name
        assert error(y, layer.exact(x)) < tolerance(plan), (name, plan.kernel)
    assert linear(wide[:, :0, :512]).shape == (2, 0, 160)
    assert_same_bits(wide, before)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(
    ("format", "matmul"), [("float8_e4m3fn", "fp8"), ("float8_e4m3fn", "auto"), ("int8_convrot", "auto")]
)
def test_other_dtypes(format, matmul, dtype, kernels):
    layer, plan = planned(format, matmul, (), kernels, dtype, capability=(8, 9))
    x = normal(33, 512, dtype=dtype)
    y = layer.bind(plan, GPU)(x.to(GPU))
    assert y.dtype == dtype and not plan.kernel.endswith("float matmul"), plan.reason
    assert error(y, layer.exact(x)) < tolerance(plan)


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2"])
def test_a_large_input_is_not_clipped_for_want_of_a_scale(format, device):
    layer, x = Layer(random_weight(format, 64, 256)), normal(20, 256, size=3000)
    for kernels in ("auto", "torch"):
        plan = plan_in_fp8(layer.weight, BF16, device, (8, 9), kernels)
        assert plan.kernel.endswith(("fp8 matmul", "fp8 mma matmul"))
        assert error(layer.bind(plan, device)(x.to(device)), layer.exact(x)) < TOLERANCES["fp8"]


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "k", "rank"), [(1, 8, 16), (70, 2056, 48), (1030, 256, 32), (1030, 256, 64)])
def test_down_projection(m, k, rank):
    x, down = normal(m, k + 8).to(GPU)[:, 8:], normal(rank, k, seed=1).to(GPU)
    hidden = bind_projection(down, describe(GPU))(x).view(m, rank)
    assert error(hidden, x.double() @ down.double().T) < 0.003


@pytest.mark.gpu
@pytest.mark.parametrize("form", [Form(torch.int8, 256), Form(torch.int8), Form(torch.float8_e4m3fn)])
@pytest.mark.parametrize(("m", "k", "rank"), [(1, 256, 16), (97, 2304, 48)])
def test_down_projection_of_codes_is_the_same_on_a_card_of_any_size(form, m, k, rank):
    codes, down = normal(m, k, size=20).to(GPU, form.codes), normal(rank, k, seed=1).to(GPU)
    scales, stream = torch.linspace(1, 2, m, device=GPU), torch.cuda.current_stream().cuda_stream
    small, large = (
        bind_projection_of_codes(down, form, replace(describe(GPU), multiprocessors=count))(
            codes.data_ptr(), scales.data_ptr(), m, stream
        )[: m * rank].view(m, rank)
        for count in (0, 1000)
    )
    x = rotate(codes, form.group) if form.group else codes
    assert error(small, (x.double() * scales[:, None]) @ down.double().T) < 0.004
    assert_same_bits(small, large)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_blackwell_matmul_works_or_says_why_not(format, kernels):
    layer, plan = planned(format, "auto", (), kernels, capability=(12, 0))
    x = normal(33, 512)
    assert error(layer.bind(plan, GPU)(x.to(GPU)), layer.exact(x)) < tolerance(plan)
    if torch.cuda.get_device_capability(GPU) < (10, 0):
        next_choice = "int8 mma matmul" if kernels == "native" else "float matmul"
        assert plan.kernel.endswith(next_choice) and "trial" in plan.reason


@pytest.mark.gpu
def test_a_wrong_input_is_refused():
    layer, plan = planned("int8_convrot", "auto", (), "native", capability=(8, 6))
    linear = plan.bind(on_device(layer.weight.tensors, GPU), None, None)
    for x in (normal(9, 512, dtype=F16).to(GPU), normal(9, 256).to(GPU), normal(9, 512)):
        with pytest.raises(ValueError, match=r"takes torch.bfloat16 \[..., 512\] on cuda:0"):
            linear(x)


@pytest.mark.gpu
def test_a_thread_that_has_never_used_cuda():
    layer, plan = planned("int8_convrot", "auto", (), "native", capability=(8, 6))
    linear, x = plan.bind(on_device(layer.weight.tensors, GPU), None, None), normal(9, 512).to(GPU)
    linear(x)  # Leaves blocks in torch's cache, so that the thread makes no CUDA call before ours.
    results = []
    thread = threading.Thread(target=lambda: results.append(linear(x)))
    thread.start()
    thread.join()
    assert_same_bits(results[0], linear(x))
