"""The check of an 8-bit attention: what it measures, and what cannot hide from it."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from paged_quant.runtime.attention_check import (
    WATCH_SLACK,
    ExactInPieces,
    Operands,
    compare,
    errors_of,
    norms_of,
)
from paged_quant.runtime.attention_sample import FIRST_CHECK, WATCH, Strata, count_of_rows, edges_of

ITEMS, QUERIES, KEYS, HEADS, HEAD = 2, 300, 200, 32, 64


def drawn(device, shared=HEADS, mask_shape=None, scale=None):
    """Operands, and their exact result as [items, queries, heads, head]."""
    generator = torch.Generator().manual_seed(0)
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    shapes = ((QUERIES, HEADS), (KEYS, shared), (KEYS, shared))
    q, k, v = (torch.randn(ITEMS, *shape, HEAD, generator=generator).to(device, dtype) for shape in shapes)
    mask = mask_shape and (torch.rand(*mask_shape, KEYS, generator=generator) > 0.5).to(device)
    by_heads = (each.transpose(1, 2).double() for each in (q, k, v))
    result = scaled_dot_product_attention(*by_heads, mask, scale=scale, enable_gqa=True)
    return Operands(q, k, v, mask, scale), result.transpose(1, 2).to(dtype).contiguous()


def measure(operands, result, density=WATCH, borders=()):
    strata = Strata(edges_of(QUERIES, borders, density), result.device)
    norms = [compare(operands.of_items(slice(item, item + 1)), result[item], strata) for item in range(ITEMS)]
    return errors_of(torch.stack(norms))


@pytest.mark.parametrize("shared", [HEADS, 4])
@pytest.mark.parametrize("mask_shape", [None, (ITEMS, 1, 1), (1, 1, QUERIES), (ITEMS, HEADS, 1)])
def test_it_measures_each_items_own_error(device, shared, mask_shape):
    operands, result = drawn(device, shared, mask_shape, scale=0.2)
    result[1] *= 1.05
    right, wrong = measure(operands, result.flatten(2))
    assert right.head < 2e-3 and right.is_small()
    assert wrong.layer == pytest.approx(0.05, abs=1e-3) and not wrong.is_small()


@pytest.mark.parametrize("sharpness", [1, 32])
def test_keys_in_uneven_pieces_give_the_same_measure(device, sharpness):
    (q, k, v, *_), result = drawn(device, scale=sharpness * HEAD**-0.5)
    rows = torch.arange(0, QUERIES, 7, device=device)
    exact = ExactInPieces(q[0, rows] * sharpness)
    for keys in (slice(0, 7), slice(7, 130), slice(130, None)):
        exact.add(k[0, keys], v[0, keys])
    right, wrong = errors_of(
        torch.stack([norms_of(gain * result[0, rows], exact.rows) for gain in (1, 1.05)])
    )
    assert right.head < 2e-3
    assert wrong.layer == pytest.approx(0.05, abs=1e-3)


def test_one_broken_head_cannot_hide_among_many(device):
    operands, result = drawn(device)
    result[:, :, 5] *= 1.1
    error = measure(operands, result.flatten(2))[0]
    assert error.layer < 0.02 and error.head == pytest.approx(0.1, abs=2e-3)
    assert not error.is_small()


def test_a_head_that_gives_next_to_nothing_may_err_by_next_to_nothing(device):
    operands, result = drawn(device)
    operands.v[:, :, 5] *= 0.01
    result[:, :, 5] *= 0.015
    assert all(error.is_small() for error in measure(operands, result.flatten(2)))


def test_a_quiet_row_is_found_and_judged_by_its_own_size(device):
    operands, _ = drawn(device)
    q, k, v = operands[:3]
    k[:, 0], v[:, 0], q[0, 151] = 3 * k[:, 0], 0.001 * v[:, 0], k[0, 0]
    result = scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v))).transpose(1, 2)
    result[0, 151] *= 1.2
    found, other = measure(operands, result.flatten(2))
    assert found.row == pytest.approx(0.2, abs=0.01) and not found.is_small(WATCH_SLACK)
    assert other.is_small()


def test_a_short_kind_of_token_is_sampled_though_its_sizes_are_usual(device):
    operands, result = drawn(device)
    result[:, 140:142] *= -1
    assert all(error.row > 1 for error in measure(operands, result.flatten(2), borders=(140, 142)))


def test_the_watch_allows_more_than_the_first_check(device):
    operands, result = drawn(device)
    error = measure(operands, 1.035 * result.flatten(2))[0]
    assert error.is_small(WATCH_SLACK) and not error.is_small()


def test_rows_of_zeros_have_a_finite_error(device):
    operands, result = drawn(device)
    operands.v.zero_()
    result[0] = 0
    right, wrong = measure(operands, result.flatten(2))
    assert right == (0, 0, 0)
    assert wrong.is_finite and not wrong.is_small()


@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("row", [0, 101, 177, QUERIES - 1])
def test_one_value_that_is_not_finite_fails_its_item_wherever_it_is(device, value, row):
    operands, result = drawn(device)
    result[1, row, 3, 7] = value
    errors = measure(operands, result.flatten(2))
    assert [(error.is_finite, error.is_small()) for error in errors] == [(True, True), (False, False)]


@pytest.mark.gpu
@pytest.mark.parametrize("mask_shape", [None, (ITEMS, 1, 1)])
def test_a_graph_can_hold_the_comparison_and_refreshes_it(mask_shape):
    operands, result = drawn(torch.device("cuda"), 4, mask_shape)
    operands, result, edges = operands.of_items(slice(1)), result[0].flatten(1), edges_of(QUERIES, (), WATCH)
    norms, graph = compare(operands, result, Strata(edges, result.device)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        compare(operands, result, Strata(edges, result.device), norms)
    result *= 1.05
    graph.replay()
    assert errors_of(norms[None])[0].layer == pytest.approx(0.05, abs=1e-3)


@pytest.mark.parametrize("density", [WATCH, FIRST_CHECK])
@pytest.mark.parametrize("queries", [24, 1024, 4608, 32760, 75_000])
def test_the_strata_cover_the_rows_and_are_short_at_both_ends(queries, density):
    edges = edges_of(queries, (0, 11, queries + 5), density)
    lengths = [stop - start for start, stop in itertools.pairwise(edges)]
    assert (edges[0], edges[-1]) == (0, queries) and 11 in edges
    assert min(lengths) > 0 and max(lengths) <= queries / 8 and max(lengths[0], lengths[-1]) <= 4
    assert count_of_rows(edges_of(queries, (), density)) <= 3 * density.strata


def test_the_lot_falls_on_other_rows_in_each_step(device):
    strata, generator = Strata(edges_of(4608, (), WATCH), device), torch.Generator().manual_seed(0)
    sizes = 1 + torch.rand(4608, generator=generator)
    steps = (sizes * (1 + 1e-4 * torch.randn(4608, generator=generator)) for _ in range(8))
    lots = torch.stack([strata.choose(step.to(device))[2::3] for step in steps])
    assert len(lots.unique()) > 0.8 * lots.numel()
    assert len((lots % 64).unique()) >= 48, "they keep to no columns of a picture"


@pytest.mark.parametrize(
    ("gain", "stands"), [(1, True), (0.6, True), (0.1, False), (10, False), (math.nan, False)]
)
def test_an_old_sample_stands_until_a_row_is_unlike_it(gain, stands):
    strata = Strata(edges_of(4608, (), WATCH), torch.device("cpu"))
    sizes = 1 + torch.rand(4608, generator=torch.Generator().manual_seed(0))
    rows = strata.choose(sizes)
    sizes[min(set(range(2000, 2100)) - set(rows.tolist()))] *= gain
    assert strata.stand_for_all(rows, sizes) == stands
