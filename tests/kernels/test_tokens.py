"""The kernels of a generated token: layers that share a launch, and attention over a cache."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from paged_quant.harness.packed_weights import FORMATS, on_device, random_weight
from paged_quant.quant.attention.token import CachedAttention
from paged_quant.quant.kernels import gemv
from paged_quant.quant.ops import LowRank
from paged_quant.quant.ops.few_rows import plan_few_rows
from paged_quant.tests.kernels.support import BF16, F16, F32, GPU, Layer, assert_same_bits, error, normal


def pending(layer, x):
    bind = plan_few_rows(layer.weight, x.dtype, GPU, "auto", gemv.tokens_for(len(x)))
    low_rank = layer.low_rank and LowRank(*(each.to(GPU) for each in layer.low_rank))
    return bind(on_device(layer.weight.tensors, GPU), layer.bias.to(GPU), low_rank)(x.to(GPU))


@pytest.mark.gpu
@pytest.mark.parametrize(("format", "rows"), [(each, (1, 2, 3, 7)[i % 4]) for i, each in enumerate(FORMATS)])
def test_siblings_in_one_launch_get_the_bits_that_they_get_alone(format, rows):
    layers = [Layer(random_weight(format, n, 4864), rank=rank) for n, rank in ((136, 0), (5, 32), (64, 0))]
    x = normal(rows, 4864)
    together, alone = ([pending(layer, x) for layer in layers] for _ in range(2))
    gemv.launch(together)
    for layer, shared, own in zip(layers, together, alone, strict=True):
        gemv.launch([own])
        assert_same_bits(shared.result, own.result)
        assert error(own.result, layer.exact(x)) < 0.004


@pytest.mark.parametrize(
    ("heads", "key_heads", "head", "dtype"),
    [
        (32, 8, 128, BF16),
        (9, 3, 64, F32),
        (8, 1, 256, F16),
        (16, 1, 512, BF16),
        (7, 1, 32, BF16),
        (2, 2, 512, F32),
    ],
)
@pytest.mark.parametrize(("window", "masked"), [(None, False), (100, False), (None, True)])
def test_attention_over_a_cache(device, heads, key_heads, head, dtype, window, masked):
    capacity = 1300
    truth = [normal(2, key_heads, capacity, head, dtype=dtype, seed=seed) for seed in (1, 2)]
    mask = torch.arange(capacity) >= torch.tensor([[0], [70]]) if masked else None
    lengths = torch.zeros(2, dtype=torch.int32, device=device)
    # With tokens before heads, as some of the host's are.
    cache = [
        torch.empty(2, capacity, key_heads, head, dtype=dtype, device=device).transpose(1, 2) for _ in truth
    ]
    attend = CachedAttention(*cache, lengths, mask.to(device) if masked else None, window)
    for stops in ((1, 71), (64, 129), (1300, 1025)):
        lengths.copy_(torch.tensor(stops))
        for half, values in zip(cache, truth, strict=True):
            half.fill_(torch.nan)
            for item, stop in enumerate(stops):
                half[item, :, : stop - 1] = values[item, :, : stop - 1]
        q = normal(2, 1, heads, head, dtype=dtype, seed=stops[0], size=2).transpose(1, 2)
        new = [torch.stack([half[i, :, stop - 1 : stop] for i, stop in enumerate(stops)]) for half in truth]
        result = attend(q.to(device), tuple(each.to(device) for each in new))
        for item, stop in enumerate(stops):
            seen = slice(max(stop - (window or capacity), 70 * item * masked), stop)
            k, v = (half[item, :, seen].double() for half in truth)
            exact = scaled_dot_product_attention(q[item].double(), k, v, enable_gqa=True)
            assert error(result[item].flatten(), exact.flatten()) < max(torch.finfo(dtype).eps / 2, 1e-5)
            for half, values in zip(cache, truth, strict=True):
                assert_same_bits(half[item, :, :stop], values[item, :, :stop])
                assert half[item, :, stop:].isnan().all()
        assert_same_bits(attend(q.to(device), None), result)


def test_a_full_ring_is_attended_whole(device):
    keys, values, q = normal(1, 2, 8, 64), normal(1, 2, 8, 64, seed=1), normal(1, 4, 1, 64, seed=2)
    lengths = torch.tensor([21], dtype=torch.int32, device=device)
    result = CachedAttention(keys.to(device), values.to(device), lengths, None, None)(
        q.to(device), None, 0.05
    )
    exact = scaled_dot_product_attention(q.float(), keys.float(), values.float(), scale=0.05, enable_gqa=True)
    assert error(result.flatten(), exact.flatten()) < 0.004
