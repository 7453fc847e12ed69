"""Which implementation a layer gets, what is said about it, and how another pack adds its own."""

import sys
from dataclasses import replace

import pytest

from paged_quant.harness.packed_weights import random_weight
from paged_quant.quant import Layout, PackedWeight
from paged_quant.quant.kernels.card import describe
from paged_quant.quant.ops import (
    DecodePlan,
    LinearPlan,
    Request,
    Unsupported,
    kitchen,
    plan_decode,
    plan_linear,
    register_layout_op,
    registry,
)
from paged_quant.quant.ops.arithmetic import Arithmetic
from paged_quant.tests.kernels.support import BF16, F16, F32, GPU, Layer, error, normal


def test_layers_that_keep_their_input_even_when_fast():
    marked = random_weight("int8_convrot", 32, 256)
    marked = replace(marked, options={**marked.options, "full_precision_matrix_mult": True})
    corrected = random_weight("asym_w4a8_int8", 32, 256, extras=("weight_correction",))
    for weight, why in ((marked, "full precision"), (corrected, "weight_correction")):
        plan = plan_linear(weight, BF16, "cpu", "fast", capability=(9, 0))
        assert plan.kernel.endswith("float matmul") and why in plan.reason


def test_an_unknown_choice_names_the_known_ones():
    weight = random_weight("nvfp4", 16, 16)
    with pytest.raises(ValueError, match=r"'quick'\. Choose one of: auto, exact, fast"):
        plan_linear(weight, BF16, "cpu", matmul="quick")
    with pytest.raises(ValueError, match=r"'triton'\. Choose one of: auto, kitchen, native, torch"):
        plan_decode(weight, BF16, "cpu", kernels="triton")


class Doubled(Layout):
    name = "doubled"

    @classmethod
    def decode(cls, weight):
        return weight.tensors["weight"].float() * 2


def test_a_format_from_another_pack(device, monkeypatch):
    monkeypatch.setattr(registry, "_ENTRIES", {op: [*entries] for op, entries in registry._ENTRIES.items()})
    layer = Layer(PackedWeight(Doubled, (16, 32), {"weight": normal(16, 32)}), rank=16)

    def plan(matmul, kernels="auto"):
        return plan_linear(layer.weight, BF16, device, matmul, kernels, capability=(8, 6))

    x = normal(2, 32)
    assert plan("auto").kernel == "torch: decode, float matmul"
    assert error(layer.bind(plan("auto"), device)(x.to(device)), layer.exact(x)) < 0.01

    register_layout_op("linear", "doubled")(lambda _: LinearPlan(kernel="own matmul", bind=None))
    register_layout_op("decode", "doubled")(lambda _: DecodePlan(kernel="own decoder", bind=None))

    @register_layout_op("linear", "doubled", family="kitchen")
    def refuse(request):
        raise Unsupported(f"not for {request.weight.shape[1]} inputs")

    assert plan("auto").kernel == "native: own matmul" and "not for 32 inputs" in plan("auto").reason
    assert plan("exact").kernel == "native: own decoder, float matmul"
    assert plan("auto", "torch").kernel == "torch: decode, float matmul"


@pytest.mark.gpu
@pytest.mark.parametrize("state", ["is not installed", "backend is off"])
def test_without_kitchen(state, monkeypatch, request):
    if state == "is not installed":
        monkeypatch.setitem(sys.modules, "comfy_kitchen", None)
    else:
        backends = pytest.importorskip("comfy_kitchen").registry
        backends.disable("cuda")  # As ComfyUI does under a torch built for CUDA 12.
        request.addfinalizer(lambda: backends.enable("cuda"))
    kitchen._package.cache_clear()
    request.addfinalizer(kitchen._package.cache_clear)

    layer, x = Layer(random_weight("int8_convrot", 64, 256)), normal(20, 256)
    for kernels, family in (("auto", "native"), ("kitchen", "torch")):
        # On Turing, kitchen is asked first.
        plan = plan_linear(layer.weight, BF16, GPU, kernels=kernels, capability=(7, 5))
        assert plan.kernel.startswith(family) and state in plan.reason
        assert plan.fallback == (family == "torch")
        assert error(layer.bind(plan, GPU)(x.to(GPU)), layer.exact(x)) < 0.02


@pytest.mark.gpu
def test_sizes_that_the_tensor_cores_cannot_take_are_decoded():
    layer, x = Layer(random_weight("int8_tensorwise", 13, 50)), normal(20, 50)
    plan = plan_linear(layer.weight, BF16, GPU)
    assert plan.kernel == "native: decode, float matmul" and "multiples of 16" in plan.reason
    assert error(layer.bind(plan, GPU)(x.to(GPU)), layer.exact(x)) < 0.006


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, F32])
def test_an_rtx_20_gets_kitchens_4_bit_matmul(dtype):
    pytest.importorskip("comfy_kitchen")
    layer, x = (
        Layer(random_weight("convrot_w4a4", 160, 512, linear_dtype="int4"), dtype),
        normal(70, 512, dtype=dtype),
    )
    # Its kernels are built already, so this card can pass for a Turing one altogether.
    card = replace(describe(GPU), generation=75, target=75)
    plan = registry.first_plan(
        "linear", "convrot_w4a4", Request(layer.weight, dtype, card, Arithmetic("int8", "")), "auto", []
    )
    assert plan.kernel == "kitchen: convrot_w4a4_linear"
    assert error(layer.bind(plan, GPU)(x.to(GPU)), layer.exact(x)) < 0.25
