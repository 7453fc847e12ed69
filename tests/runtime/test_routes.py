"""A whole paged model on the routes of each generation. A card runs those of older ones too."""

import functools

import pytest
import torch

from paged_quant import quant
from paged_quant.harness.packed_weights import random_weight
from paged_quant.harness.stock_routes import GENERATIONS
from paged_quant.tests.kernels.support import assert_same_bits


@pytest.fixture(params=GENERATIONS.values(), ids=GENERATIONS)
def generation(request, device, monkeypatch):
    if device.type == "cuda" and request.param > torch.cuda.get_device_capability(device):
        pytest.skip("the card cannot run this generation's code")
    monkeypatch.setattr(quant, "plan_linear", functools.partial(quant.plan_linear, capability=request.param))
    return request.param


def mixed_weights(network):
    """One layer for each kind of route."""
    formats = ["float8_e4m3fn", "gguf_q4_0", "nvfp4", "mxfp8", "gguf_q5_k", "int8_convrot", "w6a8_int8"]
    layers = {name: tensor for name, tensor in network.blocks.state_dict().items() if tensor.ndim == 2}
    *names, last = layers
    weights = {
        name: random_weight(format, *layers[name].shape) for name, format in zip(names, formats, strict=True)
    }
    weights[last] = layers[last].to(torch.float8_e4m3fn)
    return {f"blocks.{name}": weight for name, weight in weights.items()}


@pytest.mark.parametrize("matmul", ["auto", "fast"])
def test_the_same_bits_at_every_watermark_cold_and_warm(matmul, generation, paged, network, tokens):
    weights = mixed_weights(network(4)) if matmul == "auto" else None
    results = []
    for watermark in (None, 2 << 20, 0):
        module, model = paged(4, weights=weights, matmul=matmul, watermark_bytes=watermark)
        results += [module(tokens), module(tokens)]
        assert watermark is None or model.stats()["resident_bytes"] <= watermark
    linears = [layer.plan(model.dtype) for layer in model.paged_layers if layer.role == "linear"]
    assert generation == (10, 0) or all(plan.quantizes_input for plan in linears)
    assert results[0].isfinite().all()
    for result in results[1:]:
        assert_same_bits(result, results[0])


def test_a_float_model_stays_float_unless_fast(generation, paged, tokens, error):
    exact, auto, fast = (paged(2, matmul=matmul)[0](tokens) for matmul in ("exact", "auto", "fast"))
    assert_same_bits(auto, exact)
    assert error(fast, exact) < 0.01 and torch.equal(fast, exact) == (generation == (10, 0))
