"""`matmul` and `kernels` through the loader. A CPU computes as each generation would, with the twins."""

import pytest

from paged_quant.harness import Graph, Sampling
from paged_quant.harness.stock_routes import GENERATIONS
from paged_quant.tests.host.support import assert_same_bits, error

pytestmark = pytest.mark.comfy

FORMATS = ("fp8", "int8_convrot", "nvfp4", "mxfp8")
MIXED = "+".join(FORMATS)
LABELS = ("float8_e4m3fn", "int8", "nvfp4", "mxfp8")
# What `auto` multiplies each of those formats in.
OPERANDS = {
    "Turing": ("int8", "int8", "int8", "int8"),
    "Ampere": ("int8", "int8", "int8", "int8"),
    "Ada": ("int8", "int8", "int8", "int8"),
    "Hopper": ("fp8", "int8", "int8", "int8"),
    "B200": ("fp8", "int8", "nvfp4", "mxfp8"),
    "RTX 50": ("int8", "int8", "nvfp4", "mxfp8"),
}
# Between them, these have every arithmetic of that table.
DISTINCT = [*(("Ampere", format) for format in FORMATS), ("Hopper", "fp8")]
DISTINCT += [("B200", "fp8"), ("RTX 50", "nvfp4"), ("RTX 50", "mxfp8")]
SIZE = Sampling(96, 96, steps=1)


def on_this_card(*values):
    return pytest.param("this card", *values, marks=pytest.mark.gpu)


def cards(*names):
    return pytest.mark.parametrize("card", [*names, on_this_card()], indirect=True)


def plan_for(host, generation):
    graph = Graph()
    graph.plan_for(generation=generation)
    host.server.run(graph)


@pytest.fixture
def card(host, request):
    """A model keeps the plans of its load, so these tests load copies that no other test sees."""
    if request.param in GENERATIONS:
        if host.on_gpu:
            pytest.skip("a GPU computes as itself here, and as the older cards in tests/runtime")
        major, minor = GENERATIONS[request.param]
        plan_for(host, 10 * major + minor)
    yield request.param
    plan_for(host, 0)


def layers_of(host, name):
    layers = host.server.get(f"/paged_quant/layers/{host.entry(name)['id']}")["layers"]
    return [layer for layer in layers if "_blocks." in layer["name"]]


def ours(host, name, **options):
    return host.latent(name, size=SIZE, **options)


def decoded(host, format, loras=()):
    """Stock's result on the floats that the file stands for."""
    return host.stock_latent(host.unpacked_copy(host.flux_file(format)), loras=loras, size=SIZE)


def error_against_bf16(host, latent):
    return error(latent, host.stock_latent(host.flux_file(), size=SIZE))


@pytest.mark.parametrize("card", GENERATIONS, indirect=True)
def test_auto_takes_each_cards_routes_and_exact_takes_none(host, card):
    name = host.copy_of(host.flux_file(MIXED)).name
    auto, layers = ours(host, name), layers_of(host, name)
    for label, operands in zip(LABELS, OPERANDS[card], strict=True):
        (kernel,) = {layer["kernel"] for layer in layers if layer["format"].startswith(label)}
        assert f" {operands} matmul" in kernel
    host.assert_matches(ours(host, name, matmul="exact"), decoded(host, MIXED), without=auto)


@pytest.mark.parametrize(("card", "format"), [*DISTINCT, *map(on_this_card, FORMATS)], indirect=["card"])
def test_a_route_trades_little_accuracy_with_and_without_a_lora(host, card, format):
    name, loras = host.copy_of(host.flux_file(format)).name, [host.adapter()]
    auto, exact, patched = ours(host, name), decoded(host, format), ours(host, name, loras=loras)
    # Rounding the input as coarsely as the weight multiplies the error by the root of two.
    assert error_against_bf16(host, auto) <= 2 * error_against_bf16(host, exact)
    # A LoRA of strength 1 enlarges the weights, and with them what the rounded input costs.
    assert error(patched, decoded(host, format, loras)) <= 1.5 * error(auto, exact)
    assert_same_bits(ours(host, name, loras=loras, watermark=0), patched)


@cards("Ada", "B200")
def test_only_fast_takes_a_float_model_through_int8_as_a_conversion_would(host, card):
    name = host.copy_of(host.flux_file()).name
    auto, fast = ours(host, name), ours(host, name, matmul="fast")
    assert_same_bits(auto, ours(host, name, matmul="exact"))
    assert (error(fast, auto) > 0) == (card != "B200")  # Our int8 is no faster there than floats.
    converted = ours(host, name, quantize="int8_convrot")
    assert error_against_bf16(host, fast) <= 1.25 * error_against_bf16(host, converted)
    assert_same_bits(ours(host, name, matmul="fast", watermark=0), fast)


@cards("RTX 50")
def test_a_choice_of_kernels_reaches_every_layer_and_is_as_accurate(host, card):
    """Only the twins run on a CPU, so there each choice must fall back to the same arithmetic."""
    name = host.copy_of(host.flux_file(MIXED)).name
    automatic = ours(host, name)
    for kernels in ("kitchen", "native", "torch"):
        chosen = ours(host, name, kernels=kernels)
        for layer in layers_of(host, name):
            assert f"kernels is {kernels}" in layer["reason"]
            assert layer["kernel"].startswith((f"{kernels}:", "torch:"))
        assert error_against_bf16(host, chosen) <= 1.25 * error_against_bf16(host, automatic)
        assert host.on_gpu or error(chosen, automatic) == 0
