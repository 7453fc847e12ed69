"""The check of an 8-bit attention: what it measures, and what cannot hide from it."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from paged_quant.runtime.attention_check import CheckInPieces, Operands, measure, sampled_rows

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


@pytest.mark.parametrize("shared", [HEADS, 4])
@pytest.mark.parametrize("mask_shape", [None, (ITEMS, 1, 1), (1, 1, QUERIES), (ITEMS, HEADS, 1)])
def test_it_measures_each_items_own_error(device, shared, mask_shape):
    operands, result = drawn(device, shared, mask_shape, scale=0.2)
    result[1] *= 1.05
    right, wrong = measure(operands, result.flatten(2))
    assert right.head < 2e-3 and right.is_small
    assert wrong.layer == pytest.approx(0.05, abs=1e-3) and not wrong.is_small


@pytest.mark.parametrize("sharpness", [1, 40])
def test_keys_in_uneven_pieces_give_the_same_measure(device, monkeypatch, sharpness):
    monkeypatch.setattr("paged_quant.runtime.attention_check._KEYS_AT_ONCE", 48)
    (q, k, v, *_), result = drawn(device, scale=sharpness * HEAD**-0.5)
    rows = sampled_rows(QUERIES, device)
    check = CheckInPieces(rows, q[0, rows].float() * sharpness)
    for keys in (slice(0, 7), slice(7, 130), slice(130, None)):
        check.add(k[0, keys], v[0, keys])
    assert check.measure(result[0].flatten(1)).head < 2e-3
    assert check.measure(1.05 * result[0].flatten(1)).layer == pytest.approx(0.05, abs=1e-3)


def test_one_broken_head_cannot_hide_among_many(device):
    operands, result = drawn(device)
    result[:, :, 5] *= 1.1
    error = measure(operands, result.flatten(2))[0]
    assert error.layer < 0.02 and error.head == pytest.approx(0.1, abs=2e-3)
    assert not error.is_small


def test_a_head_that_gives_next_to_nothing_may_err_by_next_to_nothing(device):
    operands, result = drawn(device)
    operands.v[:, :, 5] *= 0.01
    result[:, :, 5] *= 0.015
    assert all(error.is_small for error in measure(operands, result.flatten(2)))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_value_that_is_not_finite_fails_its_item_wherever_it_is(device, value):
    operands, result = drawn(device)
    unsampled = min(set(range(QUERIES)) - set(sampled_rows(QUERIES, device).tolist()))
    result[1, unsampled, 3, 7] = value
    errors = measure(operands, result.flatten(2))
    assert [(error.is_finite, error.is_small) for error in errors] == [(True, True), (False, False)]


@pytest.mark.parametrize("queries", [1024, 4096, 4608, 32760, 75_000])
def test_the_sample_covers_the_rows_and_the_columns_of_a_picture(queries):
    rows = sampled_rows(queries, torch.device("cpu"))
    assert len(rows.unique()) == 128 and rows.max() == queries - 1
    assert rows.sort().values.diff(prepend=torch.tensor([0])).max() < queries / 50
    assert len((rows % 64).unique()) >= 32
