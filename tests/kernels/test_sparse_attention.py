"""Sparse attention: the twin against the method in floats, and both kernels against the twin."""

import math

import pytest
import torch

from paged_quant.quant.attention import (
    BLOCK,
    AttentionRequest,
    CallForm,
    Heads,
    Operands,
    Sparsity,
    pairs_of_blocks,
    route_attention,
    routes,
    sampled_tokens,
)
from paged_quant.quant.kernels import attention
from paged_quant.quant.kernels.card import describe
from paged_quant.quant.ops import Unsupported
from paged_quant.quant.sparsity import EXTRA_BLOCKS, blocks_of
from paged_quant.tests.kernels.attention_support import KERNELS, Route, exact, inputs
from paged_quant.tests.kernels.support import BF16, F16, GPU, assert_same_bits, error, normal


@pytest.fixture(params=["twin", *KERNELS])
def route(request):
    return Route(request.param)


def clip(tokens, heads=2, key_heads=None, head=128, dtype=BF16, items=1):
    """As in a clip, the tokens of a block are alike. No side has a mean of zero, or even channels."""
    tensors = inputs(tokens, tokens, heads, key_heads, head, torch.float32, items)
    for seed, each in enumerate(tensors):
        shared = normal(items, blocks_of(tokens), *each.shape[2:], dtype=torch.float32, seed=10 + seed)
        each += 0.7 * shared.repeat_interleave(BLOCK, 1)[:, :tokens]
        each += normal(head, dtype=torch.float32, size=0.5, seed=20 + seed)
    tensors[0][..., :8] /= 4
    tensors[1][..., :8] *= 4
    return [each.to(dtype) for each in tensors]


def attend(route, q, k, v, plan=None, **asked):
    """The result, and each item's count of exact pairs."""
    device = "cpu" if plan else route.device
    kept = torch.zeros(len(q), dtype=torch.int64, device=device)
    plan = plan or route.plan(q.shape[3], q.dtype)
    result = plan(*(each.to(device) for each in (q, k, v)), sparsity=Sparsity(**asked, kept=kept))
    return result.cpu(), kept.tolist()


def in_floats(q, k, v, tau):
    """The method for one head with whole blocks, written without codes. Also the pairs that are exact."""
    q, k, v = q.double() * q.shape[1] ** -0.5, k.double(), v.double()
    mean_q, mean_k, mean_v = (each.unflatten(0, (-1, BLOCK)).mean(1) for each in (q, k, v))
    variance, centre = torch.var_mean(mean_k[:-1], 0, correction=0)
    chosen = mean_q @ (mean_k - centre).T > tau * (mean_q.square() @ variance).sqrt()[:, None]
    chosen |= torch.ones_like(chosen).tril(1).triu(-1)
    chosen[:, -1] = True
    peaks = (mean_q @ k.T).unflatten(1, (-1, BLOCK)).amax(2).masked_fill(chosen, -math.inf)
    chosen.scatter_(1, peaks.topk(EXTRA_BLOCKS).indices, True)
    by_query = chosen.repeat_interleave(BLOCK, 0)
    own = (q @ k.T).masked_fill(~by_query.repeat_interleave(BLOCK, 1), -math.inf)
    pooled = (q @ mean_k.T + math.log(BLOCK)).masked_fill(by_query, -math.inf)
    return torch.cat((own, pooled), 1).softmax(1) @ torch.cat((v, mean_v)), int(chosen.sum())


@pytest.mark.parametrize("tau", [0.0, 1.3])
def test_it_follows_the_method(route, tau):
    q, k, v = clip(40 * BLOCK, heads=1)
    result, (kept,) = attend(route, q, k, v, tau=tau)
    expected, pairs = in_floats(q[0, :, 0], k[0, :, 0], v[0, :, 0], tau)
    assert abs(kept - pairs) <= 0.01 * pairs
    # Eight bits settle a near tie between two blocks otherwise, so the usual block counts.
    errors = [error(*pair) for pair in zip(result[0].split(BLOCK), expected.split(BLOCK), strict=True)]
    assert sorted(errors)[len(errors) * 3 // 4] < 0.02
    assert error(expected, exact(q, k, v)[0]) > 0.05


ODD_SIZES = [
    # Tokens, heads, key heads, head, dtype and items.
    (1, 1, 1, 128, BF16, 1),
    (65, 2, 2, 64, F16, 2),
    (1153, 4, 2, 64, BF16, 1),
    (1409, 3, 1, 128, F16, 2),
    (2048, 2, 2, 128, BF16, 1),
    (4031, 1, 1, 64, BF16, 1),
    (4096, 1, 1, 128, BF16, 1),
    (4163, 2, 1, 128, BF16, 1),
    (8333, 1, 1, 64, F16, 1),
]


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("size", ODD_SIZES, ids=str)
def test_a_kernel_matches_its_twin(name, size):
    route, (q, k, v) = Route(name), clip(*size)
    asked = {"exact_keys": size[0] // 20, "dense_queries": range(size[0] // 9, size[0] // 8)}
    actual, kept = attend(route, q, k, v, **asked)
    expected, pairs = attend(route, q, k, v, route.twin(*size[3:5]), **asked)
    assert kept == pairs
    assert error(actual, expected) < 0.002
    rows = (actual - expected).float().norm(dim=2) / expected.float().norm(dim=2)
    assert rows.max() < 0.015


@pytest.mark.parametrize(
    "asked", [{"exact_keys": 1153}, {"dense_queries": range(1153)}, {"tau": -1e9}], ids=str
)
def test_with_every_pair_exact_it_is_dense_attention(route, asked):
    q, k, v = clip(1153, head=64)
    result, kept = attend(route, q, k, v, **asked)
    assert kept == [pairs_of_blocks(CallForm(1153, 2, 64, 1153, 2, BF16, None, True))]
    assert error(result, route(q, k, v)) < 0.001


def test_dense_queries_read_every_key_and_the_others_do_not(route):
    q, k, v = clip(2000)
    result, expected = attend(route, q, k, v, dense_queries=range(100, 200))[0], exact(q, k, v)
    assert error(result[:, 64:256], expected[:, 64:256]) < 0.02
    assert min(error(result[:, rows], expected[:, rows]) for rows in (slice(64), slice(256, 320))) > 0.05


def test_a_block_of_like_keys_loses_nothing_by_being_pooled(route):
    q, k, v = clip(2000)
    k = k[:, ::BLOCK].repeat_interleave(BLOCK, 1)[:, :2000]
    result, (kept,) = attend(route, q, k, v, tau=1e9)
    assert kept <= 2 * 32 * (4 + EXTRA_BLOCKS)
    assert error(result, exact(q, k, v)) < 0.025


def test_one_strong_key_in_a_weak_block_is_read(route):
    q, k, v = inputs(2000, 2000)
    q, k = q + 1, k / 4
    k[:, 640:704] -= 0.1
    k[:, 650] = 0.7
    assert error(attend(route, q, k, v)[0], exact(q, k, v)) < 0.1


@pytest.mark.parametrize("broken", range(3))
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_broken_input_shows_and_spares_other_items(route, broken, value):
    tensors = clip(1100, items=2)
    sound, _ = attend(route, *tensors)
    tensors[broken][0, 100, 1, 3] = value
    result, _ = attend(route, *tensors)
    assert not result[0, 100, 128:].isfinite().all()
    assert_same_bits(result[1], sound[1])


def test_bits_depend_on_neither_the_batch_nor_pieces_nor_parts(route, monkeypatch):
    q, k, v = (each.to(route.device) for each in clip(1300, 4, 2, items=2))
    expected, kept = attend(route, q, k, v)
    alone, own = attend(route, q[1:], k[1:], v[1:])
    assert_same_bits(alone, expected[1:])
    assert own == kept[1:]

    plan, sample = route.plan(128, BF16), sampled_tokens(1300)
    codes = plan.start(Heads(q[:, sample]), Heads(k[:, sample]), 1300, 1300, sparsity=Sparsity())
    for first in range(0, 1300, 171):
        codes.add_queries(Heads(q[:, first : first + 171]), first)
        codes.add_keys(Heads(k[:, first : first + 171]), first)
    codes.add_values(v)
    assert_same_bits(codes.attend().cpu(), expected)

    monkeypatch.setattr(routes, "WHOLE_BYTES", 1)
    card = describe(route.device, (8, 0) if route.name == "mma" else None)
    routed = route_attention(
        "sparse", AttentionRequest(CallForm(1300, 4, 128, 1300, 2, BF16, None, True), card)
    )
    counts = torch.zeros(2, dtype=torch.int64, device=route.device)
    assert_same_bits(routed.attend(Operands(q, k, v, sparsity=Sparsity(kept=counts))).cpu(), expected)
    assert (routed.name, counts.tolist()) == (f"sparse {route.name}", kept)


@pytest.mark.parametrize("name", KERNELS)
def test_several_launches_give_the_bits_of_one(name, monkeypatch):
    route, (q, k, v) = Route(name), clip(1000, describe(GPU).multiprocessors, 1, items=3)
    whole, _ = attend(route, q, k, v)
    monkeypatch.setattr(attention, "LAUNCH_OPERATIONS", 1)
    # Other values first, so that a block that is left out cannot find its result in reused memory.
    attend(route, q, k, -v)
    assert_same_bits(attend(route, q, k, v)[0], whole)


@pytest.mark.parametrize("change", [{"keys": 2000}, {"mask": "keys"}], ids=str)
def test_cross_attention_and_masks_are_refused(change):
    form = CallForm(1300, 2, 128, 1300, 2, BF16, None, True)._replace(**change)
    with pytest.raises(Unsupported, match="no mask, and as many keys"):
        route_attention("sparse", AttentionRequest(form, describe("cpu")))
