"""Int8 attention: the twin against exact attention, and both kernels against the twin."""

import itertools
import math

import pytest
import torch

from paged_quant.quant.attention import (
    AttentionRequest,
    CallForm,
    Heads,
    Operands,
    route_attention,
    sampled_tokens,
)
from paged_quant.quant.fusion import Norm, Rope
from paged_quant.quant.kernels import attention
from paged_quant.quant.kernels.attention import MMA
from paged_quant.quant.kernels.card import Card, describe
from paged_quant.quant.ops import Unsupported, pass_twins, passes
from paged_quant.tests.kernels.attention_support import KERNELS, Route, exact, inputs
from paged_quant.tests.kernels.support import BF16, F16, F32, GPU, assert_same_bits, error, normal


@pytest.fixture(params=["twin", *KERNELS])
def route(request):
    return Route(request.param)


ODD_SIZES = [
    # Tokens, keys, heads, key heads, head, dtype and items.
    (1, 1, 1, 1, 128, BF16, 1),
    (7, 63, 2, 2, 64, F16, 2),
    (129, 65, 3, 1, 128, BF16, 2),
    (193, 1153, 4, 2, 64, BF16, 1),
    (385, 1409, 3, 3, 128, F16, 1),
    (128, 256, 2, 2, 128, BF16, 3),
]


@pytest.mark.parametrize("size", ODD_SIZES, ids=str)
def test_it_is_close_to_exact_attention(route, size):
    q, k, v = inputs(*size)
    assert error(route(q, k, v), exact(q, k, v)) < 0.015


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("size", ODD_SIZES, ids=str)
def test_a_kernel_matches_its_twin(name, size):
    route, (q, k, v) = Route(name), inputs(*size)
    actual, expected = route(q, k, v), route.twin(*size[4:6])(q, k, v)
    assert error(actual, expected) < 0.002
    rows = (actual - expected).float().norm(dim=2) / expected.float().norm(dim=2)
    assert rows.max() < 0.015


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(F32).min, -1e4])
def test_masked_keys_count_for_nothing(route, hidden):
    q, k, v = inputs(keys=700, items=2)
    bias = normal(2, 700, dtype=F32, seed=5)
    bias[0, :300], bias[1, 130:520], bias[1, 690:] = hidden, hidden, hidden
    assert error(route(q, k, v, bias=bias), exact(q, k, v, bias=bias)) < 0.016
    assert error(route(q, k, v, bias=bias[:1]), exact(q, k, v, bias=bias[:1])) < 0.016


@pytest.mark.parametrize("scale", [0.02, -0.1, 0.0])
def test_the_scale_is_honoured(route, scale):
    q, k, v = inputs()
    assert error(route(q, k, v, scale), exact(q, k, v, scale)) < 0.015


def test_large_means_cost_no_accuracy(route):
    q, k, v = inputs(dtype=F16)
    q, k, v = q + normal(128, dtype=F16, seed=7), k + normal(128, dtype=F16, size=30, seed=8), v + 8
    assert error(route(q, k, v) - 8, exact(q, k, v) - 8) < 0.025


def test_keys_in_a_few_channels_cost_little(route):
    q, k, v = inputs()
    k[..., :4] *= 32
    q[..., :4] /= 32
    assert error(route(q, k, v), exact(q, k, v)) < 0.025


def test_a_sink_does_not_drown_the_other_keys(route):
    q, k, v = inputs(keys=2000)
    bias = torch.zeros(1, 2000)
    bias[0, 0], v[:, 0] = 9, 0
    # Those in the sink's own tile are lost, and they are up to 6% of all.
    assert error(route(q, k, v, bias=bias), exact(q, k, v, bias=bias)) < 0.3


def test_logits_that_keep_rising_are_rescaled(route):
    q, k, v = inputs(keys=1500)
    bias = torch.arange(1500.0)[None] // 128 * 30
    assert error(route(q, k, v, bias=bias), exact(q, k, v, bias=bias)) < 0.015


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_sizes_far_outside_fp16_are_served(route, size):
    q, k, v = inputs()
    q, k, v = q * size, k / size, v * size
    assert error(route(q, k, v), exact(q, k, v)) < 0.015


def test_the_largest_sums_do_not_overflow(route):
    q, k, v = inputs(tokens=5, keys=9000, heads=1, dtype=F16)
    v[:] = 65504
    v[:, 0] = -65504
    assert error(route(q * 0, k, v), exact(q * 0, k, v)) < 0.001
    assert route(q * 3000, k * 3000, v).isfinite().all()


@pytest.mark.parametrize("broken", range(3))
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_broken_input_shows_and_spares_other_items(route, broken, value):
    tensors = inputs(items=2)
    sound = route(*tensors)
    tensors[broken][0, 100, 1, 3] = value
    result = route(*tensors)
    assert not result[0, 100, 128:].isfinite().all()
    assert_same_bits(result[1], sound[1])


def test_bits_depend_on_neither_the_batch_nor_the_layout(route):
    q, k, v = (each.to(route.device) for each in inputs(items=2, heads=4, key_heads=2))
    expected = route(q, k, v)
    assert_same_bits(route(q[1:], k[1:], v[1:]), expected[1:])
    heads_first = [each.transpose(1, 2).contiguous().transpose(1, 2) for each in (q, k, v)]
    assert_same_bits(route(*heads_first), expected)
    unaligned = [torch.cat((each[..., :1], each), dim=3)[..., 1:] for each in (q, k, v)]
    assert_same_bits(route(*unaligned), expected)


@pytest.mark.parametrize(
    ("head", "span", "pairs", "split", "table_heads"),
    [(128, 128, 64, False, 1), (128, 128, 48, True, 1), (64, 192, 32, True, 3), (128, 384, 0, False, 1)],
)
def test_the_norm_and_the_rope_are_part_of_the_pass(route, head, span, pairs, split, table_heads):
    q, k, v = (each.to(route.device) for each in inputs(333, 333, 3, head=head, items=2))
    angles = normal(1, 333, table_heads, pairs, dtype=F32, size=3).to(route.device)
    table = torch.stack((angles.cos(), -angles.sin(), angles.sin(), angles.cos()), -1).unflatten(-1, (2, 2))

    def parts(x, seed):
        for rows in (slice(77), slice(77, None)):
            weight = 1 + normal(span, size=0.2, seed=seed + rows.stop if rows.stop else seed)
            yield Heads(
                x[:, rows], Norm(1e-6, weight.to(x.device)), Rope(table[:, rows], split) if pairs else None
            )

    def turned(runs):
        floats = [pass_twins.norm_and_rope(x.flatten(2), norm, head, rope) for x, norm, rope in runs]
        return torch.cat(floats, 1).unflatten(2, (3, head))

    def runs(q, k):
        return list(parts(q, 10)), list(parts(k, 20))

    in_the_pass = q.clone(), k.clone()
    actual = route.plan(head, BF16)(*runs(*in_the_pass), v)
    assert error(actual, exact(*map(turned, runs(q, k)), v)) < 0.016
    assert error(actual, route.twin(head, BF16)(*runs(q.clone(), k.clone()), v)) < 0.004
    for x, norm, rope in itertools.chain(*runs(q, k)):
        passes.norm_and_rope([x.flatten(2)], [norm], head, rope)
    assert_same_bits(actual, route.plan(head, BF16)(q, k, v))
    # The pass leaves q and k as the check needs them.
    assert_same_bits(torch.stack(in_the_pass), torch.stack((q, k)))


def test_pieces_give_the_bits_of_the_whole(route):
    q, k, v = (each.to(route.device) for each in inputs(500, 500))
    plan, sample = route.plan(128, BF16), sampled_tokens(500)
    codes = plan.start(Heads(q[:, sample]), Heads(k[:, sample]), 500, 500)
    for first in range(0, 500, 171):
        codes.add_queries(Heads(q[:, first : first + 171]), first)
        codes.add_keys(Heads(k[:, first : first + 171]), first)
    codes.add_values(v)
    assert_same_bits(codes.attend(), plan(q, k, v))


@pytest.mark.parametrize("tokens", [4608, 15_488, 78_000, 500_000])
def test_no_launch_nears_the_watchdog_on_an_rtx_3060(tokens):
    card, heads = Card(GPU, 86, 86, multiprocessors=28), 56
    blocks = heads * -(-tokens // MMA.rows)
    parts = attention.launches(blocks, MMA, 128, tokens, card)
    assert list(itertools.chain(*parts)) == list(range(blocks))
    # Its int8 tensor cores are rated at about 100 trillion operations a second.
    assert max(map(len, parts)) * 4 * MMA.rows * tokens * 128 < 0.25 * 100e12
    assert (len(parts) == 1) == (tokens < 20_000)


@pytest.mark.parametrize("name", KERNELS)
def test_several_launches_give_the_bits_of_one(name, monkeypatch):
    heads = describe(GPU).multiprocessors
    route, (q, k, v) = Route(name), inputs(700, 300, heads, heads // 2 if heads % 2 == 0 else heads, items=2)
    whole, counts, launches = route(q, k, v), [], attention.launches

    def counted(*arguments):
        counts.append(len(parts := launches(*arguments)))
        return parts

    monkeypatch.setattr(attention, "LAUNCH_OPERATIONS", 1)
    monkeypatch.setattr(attention, "launches", counted)
    # Other values first, so that a block that is left out cannot find its result in reused memory.
    route(q, k, -v)
    assert_same_bits(route(q, k, v), whole)
    assert min(counts) >= 4


def test_what_does_not_fit_is_refused(route):
    q, k, v = inputs(heads=3)
    for arguments, words in [
        ((q, k[:, :, :2], v[:, :, :2]), "do not go with"),
        ((q, k, v[:, :9]), "differ in length"),
        ((q, k.half(), v), "is for heads of 128"),
        ((q, k, v, None, torch.zeros(1, 9)), "key mask"),
        ((q[..., :96], k[..., :96], v[..., :96]), "heads of 96"),
    ]:
        with pytest.raises(Unsupported, match=words):
            route(*arguments)


@pytest.mark.gpu
def test_f32_goes_to_kitchens_kernel_on_an_rtx_20_or_where_int8_is_asked_for():
    kitchen = pytest.importorskip("comfy_kitchen")
    if not hasattr(kitchen, "prequantize_int8_attention"):
        pytest.skip("this comfy-kitchen has no int8 attention")
    q, k, v = inputs(1100, 1300, dtype=F32)
    form = CallForm(1100, 2, 128, 1300, 2, F32, None, True)
    for capability, is_wanted in (((7, 5), False), ((8, 6), True)):
        plan = route_attention("int8", AttentionRequest(form, describe(GPU, capability), is_wanted=is_wanted))
        result = plan.attend(Operands(*(each.to(GPU) for each in (q, k, v))))
        assert (plan.name, result.dtype) == ("int8 comfy-kitchen", F32)
        assert error(result, exact(q, k, v)) < 0.025
    with pytest.raises(Unsupported, match=r"no int8 attention for torch\.float32"):
        route_attention("int8", AttentionRequest(form, describe(GPU, (8, 6))))
