"""The balance of a weight that is rewritten as int8, and the measure of its error: twins and kernels."""

import pytest
import torch

from paged_quant import quant
from paged_quant.harness.makers import REWRITTEN_FORMATS
from paged_quant.harness.packed_weights import FORMATS, on_device, random_weight
from paged_quant.quant.balance import BALANCE, Balance, input_factors, survey, weight_factors
from paged_quant.quant.formula import FIRST, ONE, rms_norm
from paged_quant.quant.fusion import Factors, Form, Prologue
from paged_quant.quant.ops import LowRank, passes, products, twins
from paged_quant.tests.kernels.support import (
    BF16,
    F16,
    F32,
    GPU,
    Layer,
    assert_same_bits,
    error,
    normal,
)

AMPERE, TURING = (8, 6), (7, 5)


def uneven(n, k):
    """In fp8, with columns of all sizes, and an input that is massive where they are smallest."""
    sizes = normal(k, dtype=F32, seed=3).exp().index_fill_(0, torch.tensor([5, k - 1]), 1e-3)
    return quant.quantize(normal(n, k, dtype=F32) * sizes / 20, "float8_e4m3fn"), 1 / sizes


def balanced(weight, device="cpu"):
    stored = weight.with_tensors({key: t for key, t in weight.tensors.items() if key != "pre_quant_scale"})
    balance = Balance.of(survey(stored.dequantize(F32)), weight.shape[0])
    return balance, on_device({**weight.tensors, BALANCE: balance.vectors(weight, balance)}, device)


@pytest.mark.parametrize("k", [16, 1040, 3072])
def test_the_factors_of_the_two_sides_cancel(k):
    weight, _ = uneven(64, k)
    balance, tensors = balanced(weight)
    sizes = torch.from_numpy(balance.sizes)
    assert torch.equal(input_factors(tensors, k), sizes)
    assert torch.equal(weight_factors(tensors, k), 1 / sizes)


def test_sizes_are_in_units_of_the_lower_median_of_the_columns_in_use():
    balance = Balance.of(survey(torch.tensor([[0.0, 8, 2, -4, 1]])), 1)
    assert balance.sizes.tolist() == [2**-20, 4, 1, 2, 0.5]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fill", [0.0, torch.nan, torch.inf])
@pytest.mark.parametrize("columns", [1, 200, 256])
def test_columns_without_a_size_get_a_finite_balance(fill, columns):
    values = normal(32, 256, dtype=F32)
    values[:, :columns] = fill
    balance = Balance.of(survey(values), 32)
    vectors = balance.vectors(quant.PackedWeight.plain(values), balance)
    assert vectors.isfinite().all() and (vectors[0, :256] > 0).all()


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_measure_is_the_true_error_over_all_rows(dtype, device):
    weight, gains = uneven(512, 1024)
    x = (normal(32, 1024, dtype=F32, seed=1) * gains).to(dtype)
    plan = quant.plan_linear(weight, dtype, device, capability=AMPERE)
    balance, tensors = balanced(weight, device)
    decoded = weight.dequantize(F32)
    true = error(plan.bind(tensors, None, None)(x.to(device)), x.float() @ decoded.T)
    assert true < 0.013
    assert plan.rewrite.error(tensors, x.to(device), balance.energy(balance)) == pytest.approx(true, rel=0.1)

    flat = Balance.flat(1024)
    tensors[BALANCE].copy_(balance.vectors(weight, flat))
    true = error(plan.bind(tensors, None, None)(x.to(device)), x.float() @ decoded.T)
    assert true > 0.3
    assert plan.rewrite.error(tensors, x.to(device), balance.energy(flat)) == pytest.approx(true, rel=0.15)


def test_rows_of_zeros_and_nans_do_not_hide_the_others(device):
    weight, _ = uneven(256, 256)
    plan, x = quant.plan_linear(weight, BF16, device, capability=AMPERE), normal(32, 256).to(device)
    balance, tensors = balanced(weight, device)
    whole = plan.rewrite.error(tensors, x, balance.energy(balance))
    x[0], x[1] = 0, torch.nan
    assert plan.rewrite.error(tensors, x, balance.energy(balance)) == pytest.approx(whole, rel=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [format for format in FORMATS if format in REWRITTEN_FORMATS])
def test_the_kernels_of_each_format_match_their_twins(format):
    weight = random_weight(format, 264, 1280)
    x = normal(37, 1280)
    twin, plan = (quant.plan_linear(weight, BF16, place, capability=AMPERE) for place in ("cpu", GPU))
    assert "recode" in plan.kernel
    _, tensors = balanced(weight)
    placed = on_device(tensors, GPU)
    assert error(plan.rewrite.survey(placed), twin.rewrite.survey(tensors)) < 1e-5
    assert_same_bits(plan.bind(placed, None, None)(x.to(GPU)), twin.bind(tensors, None, None)(x))
    assert error(plan.rewrite.compare(placed, x.to(GPU)), twin.rewrite.compare(tensors, x)) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [AMPERE, TURING])
@pytest.mark.parametrize(("n", "k"), [(8, 16), (136, 208), (72, 1088), (40, 15360)])
def test_odd_sizes_with_a_pre_quant_scale_give_the_twins_bits(n, k, capability):
    weight, x = random_weight("float8_e4m3fn", n, k, extras=("pre_quant_scale", "row_scales")), normal(33, k)
    twin, plan = (quant.plan_linear(weight, BF16, place, capability=capability) for place in ("cpu", GPU))
    _, tensors = balanced(weight)
    placed = on_device(tensors, GPU)
    assert error(plan.rewrite.survey(placed), twin.rewrite.survey(tensors)) < 1e-5
    assert_same_bits(plan.bind(placed, None, None)(x.to(GPU)), twin.bind(tensors, None, None)(x))
    assert error(plan.rewrite.compare(placed, x.to(GPU)), twin.rewrite.compare(tensors, x)) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("columns", "lead", "group"), [(3072, 0, 256), (336, 0, 16), (1344, 320, 64), (1280, 256, 256)]
)
def test_a_pass_with_factors_matches_its_twin(columns, lead, group):
    factors, results = normal(columns, dtype=F32, seed=2).exp(), []
    for device in ("cpu", GPU):
        x = normal(2, 9, columns).to(device)
        source = Prologue(x[..., lead:], lead=x[..., :lead]) if lead else Prologue(x, rms_norm(FIRST, ONE))
        results.append(passes.prepare(source, Form(torch.int8, group, Factors(0, factors.to(device)))))
    twin, kernel = results
    assert error(kernel.scales, twin.scales) < 1e-5
    assert (kernel.values.cpu() != twin.values).float().mean() < 0.002


@pytest.mark.parametrize("format", ["float8_e4m3fn", "int8_convrot", "int8_tensorwise"])
def test_a_lora_reads_codes_that_have_factors(format, device):
    layer = Layer(random_weight(format, 136, 1280, extras=("pre_quant_scale",)), rank=32)
    layer.low_rank.up.mul_(8)  # so that the term is most of the result
    plan, x = quant.plan_linear(layer.weight, BF16, device, capability=AMPERE), normal(2, 77, 1280)
    tensors = balanced(layer.weight, device)[1] if plan.rewrite else on_device(layer.weight.tensors, device)
    form, low_rank = products.form_of(plan, tensors, 1280), LowRank(*(t.to(device) for t in layer.low_rank))
    assert form.factors is not None
    product = products.bind_product(plan, tensors, layer.bias.to(device), low_rank)
    assert error(product(passes.prepare(Prologue(x.to(device)), form), None, None), layer.exact(x)) < 0.015


def test_fp8_keeps_a_massive_value_exact_and_rounds_other_rows_as_stock_does(device):
    x, e4m3 = normal(1, 2, 1024) * 8, torch.float8_e4m3fn
    x[0, 1, 7] = 1088  # halfway between two codes
    codes, scales = passes.prepare(Prologue(x.to(device)), Form(e4m3))
    rounded = (codes.float() * scales.unsqueeze(2)).cpu()[0]
    is_normal = x[0, 0].abs() > 2**-6
    assert torch.equal(rounded[0][is_normal], x[0, 0].to(e4m3).float()[is_normal])
    assert rounded[1, 7] == pytest.approx(1088, rel=1e-6)
    assert_same_bits(twins.quantize_rows(x[0], e4m3)[1], scales.view(-1, 1))
