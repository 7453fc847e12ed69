"""Our 8-bit matmuls against their twin. A card also runs the code of every older generation."""

import pytest
import torch

from paged_quant.harness.packed_weights import on_device, random_weight
from paged_quant.quant.kernels.gemm import RINGS
from paged_quant.quant.ops import plan_linear
from paged_quant.tests.kernels.support import (
    BF16,
    EVERY_TILE,
    F16,
    GPU,
    Layer,
    assert_same_bits,
    error,
    normal,
    plan_in_fp8,
    plan_of_tile,
)

pytestmark = pytest.mark.gpu

# (M, N, K): less than a tile; partial tiles and a K that ends inside a slice; a long K; and more tiles
# than multiprocessors, with an odd number of tile rows.
SHAPES = [(5, 8, 16), (130, 264, 208), (77, 136, 4096), (1100, 4360, 256)]
MATMULS = {(7, 5): "cuBLAS matmul", (8, 6): "mma matmul", (8, 9): "mma matmul", (9, 0): "wgmma matmul"}


@pytest.fixture(scope="module", params=MATMULS, ids=lambda pair: "sm{}{}".format(*pair))
def capability(request):
    own = torch.cuda.get_device_capability(GPU)
    if own < request.param or (request.param == (9, 0) != own):
        pytest.skip("the card cannot run this generation's code")
    return request.param


def both(layer, x, capability, matmul="auto"):
    """The results of our kernels and of their twins."""
    plan = plan_linear(layer.weight, layer.dtype, GPU, matmul, "native", capability=capability)
    assert plan.kernel.endswith(" " + MATMULS[capability]), (plan.kernel, plan.reason)
    twin = plan_linear(layer.weight, layer.dtype, "cpu", matmul, capability=capability)
    return layer.bind(plan, GPU)(x.to(GPU)), layer.bind(twin, "cpu")(x)


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_int8_is_exact(m, n, k, capability):
    weight = random_weight("int8_convrot", n, k, convrot_groupsize=16 if k % 256 else 256)
    assert_same_bits(*both(Layer(weight), normal(m, k), capability))


@pytest.mark.parametrize(
    ("format", "extras"),
    [("int8_tensorwise", ("one_scale", "pre_quant_scale")), ("convrot_w4a4", ()), ("w6a8_int8", ())],
)
def test_other_integer_formats_are_exact(format, extras, capability):
    layer = Layer(random_weight(format, 72, 512, extras=extras), F16, bias=False)
    assert_same_bits(*both(layer, normal(40, 512, dtype=F16), capability))


@pytest.mark.parametrize(("rank", "dtype"), [(16, BF16), (32, F16), (48, BF16), (160, BF16)])
def test_low_rank_term(rank, dtype, capability):
    layer, x = Layer(random_weight("int8_convrot", 2120, 256), dtype, rank), normal(1100, 256, dtype=dtype)
    # The twin rounds y before it adds the term, and again after.
    assert error(*both(layer, x, capability)) < 0.004


@pytest.mark.parametrize("format", ["float8_e5m2", "nvfp4", "gguf_q4_k", "gguf_q8_0"])
def test_fast(format, capability):
    layer = Layer(random_weight(format, 264, 1024, extras=("row_scales",)), rank=32)
    assert error(*both(layer, normal(130, 1024), capability, "fast")) < 0.005


@pytest.mark.parametrize("format", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_as_stored(format, capability):
    if capability < (8, 9):
        pytest.skip("this generation has no fp8")
    layer, x = Layer(random_weight(format, 264, 1024, extras=("row_scales",)), rank=32), normal(130, 1024)
    plan, twin = (plan_in_fp8(layer.weight, BF16, device, capability, "native") for device in (GPU, "cpu"))
    assert plan.kernel.endswith("fp8 " + MATMULS[capability])
    # fp8 tensor cores sum with fewer bits than f32 has, so no twin can give their bits.
    assert error(layer.bind(plan, GPU)(x.to(GPU)), layer.bind(twin, "cpu")(x)) < 0.005


@pytest.mark.parametrize("format", ["float8_e4m3fn", "int8_convrot", "nvfp4"])
@pytest.mark.parametrize("kernels", ["auto", "kitchen", "native"])
def test_graph_replay_sees_new_bytes_and_gives_the_same_bits(format, kernels, capability):
    weight, stream, graph = random_weight(format, 256, 512), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    tensors = {suffix: torch.zeros_like(tensor, device=GPU) for suffix, tensor in weight.tensors.items()}
    linear = plan_linear(weight, BF16, GPU, "fast", kernels, capability=capability).bind(tensors, None, None)
    x = normal(300, 512).to(GPU)
    linear(x), linear(x[:1])
    with torch.cuda.graph(graph, stream=stream):
        replayed = torch.cat([linear(x), linear(x[:1])])
    for suffix, tensor in on_device(weight.tensors, GPU).items():
        tensors[suffix].copy_(tensor)
    graph.replay()
    assert_same_bits(replayed, torch.cat([linear(x), linear(x[:1])]))
    assert error(replayed, Layer(weight, bias=False).exact(torch.cat([x, x[:1]]))) < 0.05


@pytest.mark.parametrize("tile", EVERY_TILE, ids=str)
def test_each_tile(tile):
    for m, n, k in [*SHAPES, (4200, 3080, 1152), (4230, 8000, 128)]:
        layer, x = Layer(random_weight("int8_tensorwise", n, k)), normal(m, k).to(GPU)
        plan = plan_of_tile(layer.weight, tile)
        expected = layer.bind(plan_linear(layer.weight, BF16, GPU, kernels="native", capability=(7, 5)), GPU)(
            x
        )
        linear = layer.bind(plan, GPU)
        for _ in range(3):  # A race need not show every time.
            assert_same_bits(linear(x), expected)


def test_a_lora_gets_the_same_bits_from_either_mma_tile():
    layer, x = Layer(random_weight("int8_tensorwise", 776, 256), rank=48), normal(300, 256).to(GPU)
    assert_same_bits(*(layer.bind(plan_of_tile(layer.weight, ring), GPU)(x) for ring in RINGS))
