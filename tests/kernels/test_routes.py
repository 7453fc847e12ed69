"""The route that each format takes on each generation of card, and the rule that `auto` keeps."""

import functools

import pytest
import torch

from paged_quant import quant
from paged_quant.harness.makers import by_ggml, by_kitchen, quantizers
from paged_quant.harness.packed_weights import FORMATS, TWIN_FORMATS, random_weight
from paged_quant.harness.stock_routes import GENERATIONS, stock_input_type, stock_linear
from paged_quant.quant import PackedWeight, plan_linear
from paged_quant.quant.fusion import Form
from paged_quant.quant.ops.ratings import FORMAT_ERRORS
from paged_quant.tests.kernels.support import BF16, F32, GPU, Layer, error, normal

UNSCALED = ("float8_e4m3fn (unscaled)", "float8_e5m2 (unscaled)")
N, K = 128, 3072

# Of the weights, as docs/formats.md has them, for the formats whose makers a test cannot count on.
WEIGHT_ERRORS = {
    **{"w6a8_int8": 0.0205, "w5a8_int8": 0.0404, "w3a8_int8": 0.1492, "convrot_w4a4": 0.1413},
    **{"gguf_q6_k": 0.018, "gguf_q5_k": 0.0365, "gguf_q4_k": 0.0722, "gguf_q3_k": 0.1525},
    **{"gguf_q2_k": 0.2994, "gguf_iq4_nl": 0.077, "gguf_iq4_xs": 0.0776},
}


@functools.cache
def file_of(format):
    """A weight, and the floats that it was made from."""
    if format in WEIGHT_ERRORS:
        weight = random_weight(format, N, K)
        decoded = weight.dequantize(F32)
        size = decoded.square().mean(1, keepdim=True).sqrt()
        return weight, decoded + normal(N, K, dtype=F32, seed=7) * size * WEIGHT_ERRORS[format]
    # As in trained weights, rows and columns differ in size.
    rows, columns = (normal(*shape, dtype=F32, size=0.25, seed=5).exp() for shape in ((N, 1), (K,)))
    floats = normal(N, K, dtype=F32, size=0.05, seed=6) * rows * columns
    return quantizers()[format](floats), floats


def activations():
    """A few channels are far larger than the rest, as in real transformers."""
    x = normal(64, K, dtype=F32, seed=8)
    x[:, 5::384] *= 20
    return x.to(BF16)


def routes(weight, matmul, **options):
    plans = (plan_linear(weight, BF16, "cpu", matmul, capability=c, **options) for c in GENERATIONS.values())
    return [(plan.kernel.split()[-2], plan.quantizes_input) for plan in plans]


def named(expected):
    return [(name, name != "float") for name in expected.split()]


REWRITTEN, DECODED = "int8 int8 int8 int8 float int8", "float float float float float float"
# Turing, Ampere, Ada, Hopper, B200 and RTX 50, with `auto` and then with `fast` if that differs.
EXPECTED = {
    "float8_e4m3fn": ["int8 int8 int8 fp8 fp8 int8"],
    **{format: ["int8 int8 int8 int8 int8 int8"] for format in FORMATS if "a8" in format or "a4" in format},
    **{format: ["int8 int8 int8 int8 int8 int8"] for format in ("int8_convrot", "int8_tensorwise")},
    **{format: [f"int8 int8 int8 int8 {format} {format}"] for format in ("nvfp4", "mxfp8")},
    **{format: [DECODED, REWRITTEN] for format in ("gguf_q8_0", "gguf_q6_k", "int8_blockwise", "bfloat16")},
    **{format: [REWRITTEN, "int8 int8 int8 fp8 fp8 int8"] for format in (*UNSCALED, "float8_e5m2")},
}
ALL_FORMATS = (*FORMATS, *UNSCALED, "float8_e5m2_blockwise", "bfloat16")


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_the_route_on_each_generation(format):
    (weight, _), expected = file_of(format), EXPECTED.get(format, [REWRITTEN])
    assert routes(weight, "auto", round_floats=True) == named(expected[0])
    assert routes(weight, "fast", round_floats=True) == named(expected[-1])
    assert routes(weight, "exact", round_floats=True) == named(DECODED)


@pytest.mark.parametrize("format", ALL_FORMATS)
def test_auto_errs_at_most_a_quarter_more_than_stock(format, device):
    (weight, floats), x = file_of(format), activations()
    exact = x.double() @ floats.double().T
    for card, capability in GENERATIONS.items():
        if device.type == "cuda" and capability > torch.cuda.get_device_capability(device):
            continue
        plan = plan_linear(weight, BF16, device, kernels="native", capability=capability)
        twin = plan_linear(weight, BF16, "cpu", capability=capability)
        assert plan.quantizes_input == twin.quantizes_input and not plan.fallback, (card, plan.reason)
        ours = Layer(weight, bias=False).bind(plan, device)(x.to(device))
        stocks = stock_linear(weight, stock_input_type(weight, capability), x).to(BF16)
        assert error(ours, exact) <= 1.25 * error(stocks, exact), (card, plan.kernel)


@pytest.mark.parametrize("format", ["gguf_q8_0", "gguf_q6_k", "int8_blockwise"])
def test_what_auto_leaves_to_fast_is_beyond_the_rule(format):
    (weight, floats), x = file_of(format), activations()
    exact = x.double() @ floats.double().T
    fast = Layer(weight, bias=False).bind(plan_linear(weight, BF16, "cpu", "fast", capability=(8, 6)), "cpu")
    assert 1.25 < error(fast(x), exact) / error(stock_linear(weight, None, x), exact) < 3


def test_every_stand_in_is_for_a_format_whose_maker_is_another_package():
    outside = {name for name, maker in quantizers().items() if maker.func in (by_ggml, by_kitchen)}
    assert set(WEIGHT_ERRORS) == outside


def test_auto_adds_nothing_to_an_error_that_was_never_measured():
    for format in TWIN_FORMATS:
        weight = random_weight(format, 16, 256)
        assert routes(weight, "auto") == named(DECODED), format
        assert "does not know" in plan_linear(weight, BF16, "cpu", capability=(8, 6)).reason
    assert set(FORMAT_ERRORS) <= set(quant.QUANT_ALGOS)


def test_a_decoded_layer_says_how_to_get_the_faster_route():
    plan = plan_linear(file_of("gguf_q8_0")[0], BF16, "cpu", capability=(8, 6))
    assert "matmul=fast" in plan.reason


@pytest.mark.parametrize("card", ["Ampere", "Ada", "RTX 50"])
def test_siblings_of_different_formats_take_one_prepared_input(card):
    formats = ("gguf_q4_k", "gguf_q5_k", "float8_e4m3fn", "int8_convrot", "asym_w4a8_int8", UNSCALED[0])
    forms = {plan_linear(file_of(f)[0], BF16, "cpu", capability=GENERATIONS[card]).form for f in formats}
    assert forms == {Form(torch.int8, 256)}


def test_fast_rounds_only_the_large_float_layers_inside_blocks():
    def floats(n, k):
        return PackedWeight.plain(torch.empty(n, k, dtype=BF16))

    rounded = {
        "double_blocks.0.img_attn.qkv": floats(768, 256),
        "model.layers.3.feed_forward.w2": floats(256, 1024),
        "noise_refiner.0.attention.out": floats(256, 256),
    }
    kept = (
        *("img_in", "final_layer.linear", "time_projection.1", "double_blocks.0.img_mod.lin"),
        *("single_blocks.0.modulation.lin", "layers.3.adaLN_modulation.0", "blocks.1.adaln_proj.linear"),
        *("transformer_blocks.0.norm1.linear", "input_blocks.1.0.emb_layers.1"),
    )
    model = {**rounded, **dict.fromkeys(kept, floats(512, 256)), "blocks.0.attn.gate": floats(64, 1024)}
    assert quant.roundable_floats(model) == set(rounded)
    assert quant.roundable_floats({**model, "blocks.9.q": random_weight("nvfp4", 16, 16)}) == set()
    assert routes(rounded["noise_refiner.0.attention.out"], "fast") == named(DECODED)


@pytest.mark.gpu
def test_one_row_of_a_rounded_float_layer_is_not_quantized():
    layer, x = Layer(PackedWeight.plain(normal(256, 256))), normal(1, 256)
    plan = plan_linear(layer.weight, BF16, GPU, "fast", round_floats=True)
    assert plan.quantizes_input and error(layer.bind(plan, GPU)(x.to(GPU)), layer.exact(x)) < 0.003
