"""Layers that run ahead of a model's steps share one step, and get the pages of the step that follows."""

import pytest
import torch

from paged_quant import aimdo
from paged_quant.runtime import Limits
from paged_quant.runtime.budget import MIB
from paged_quant.tests.runtime.test_replay import PAGE, on_gpu, replaying

CARD = 1024 * MIB
# Estimates that leave room for all of a small network's pages, and for none.
LITTLE, MUCH = 0, CARD


@pytest.fixture
def small_card(monkeypatch):
    monkeypatch.setattr(aimdo, "device_memory", lambda _: (CARD, CARD))


def first_blocks(module, x):
    return module.blocks[1](module.blocks[0](x))


def rows(device):
    return torch.linspace(-1, 1, 8 * 512, device=device).view(8, 512).bfloat16()


def test_a_prelude_that_uses_no_layer_does_nothing(paged):
    _, model = paged()
    assert not model.run_prelude(
        lambda: model.stepping, estimate=lambda: pytest.fail("nothing is to be planned")
    )
    assert not model.loaded and model.held_bytes == 0


@pytest.mark.parametrize("cap", [None, PAGE, 0])
def test_it_is_one_step_with_the_same_bits_and_no_record(paged, device, cap):
    module, model = paged(watermark_bytes=cap)
    result, was_stepping = model.run_prelude(lambda: (first_blocks(module, rows(device)), model.stepping))
    assert was_stepping and not model.stepping and model.account.fresh
    assert torch.equal(result, first_blocks(module, rows(device)))
    model.wait_for_timings()
    assert model.stats()["steps"] == [] and not model.account.activations.has_seen(None)


def test_an_error_ends_its_step(paged, device, tokens):
    module, model = paged(watermark_bytes=PAGE)
    expected = module(tokens)
    with pytest.raises(ZeroDivisionError):
        model.run_prelude(lambda: (first_blocks(module, rows(device)), 1 / 0))
    assert not model.stepping
    first_blocks(module, rows(device))
    assert not model.stepping and torch.equal(module(tokens), expected)


@pytest.mark.parametrize("uses_layers", [True, False])
def test_it_frees_pages_and_is_repeated_only_if_it_has_begun(paged, device, tokens, uses_layers):
    module, model = paged()
    module(tokens)
    expected = first_blocks(module, rows(device))

    def needs_the_pages_memory():
        result = first_blocks(module, rows(device)) if uses_layers else None
        if model.stats()["resident_bytes"]:
            raise torch.cuda.OutOfMemoryError("out of memory")
        return result

    if uses_layers:
        assert torch.equal(model.run_prelude(needs_the_pages_memory), expected)
    else:
        with pytest.raises(torch.cuda.OutOfMemoryError):
            model.run_prelude(needs_the_pages_memory)
        assert model.stats()["resident_bytes"] == model.pager.page_bytes


def test_it_gets_the_pages_of_the_step_that_followed_last_time(paged, device, small_card):
    module, model = paged()

    def turn(name, guess, estimate):
        model.prioritize()
        model.run_prelude(lambda: first_blocks(module, rows(device)), name, lambda: guess)
        in_the_prelude = model.stats()["resident_bytes"]
        with model.step(name, estimate):
            return in_the_prelude, model.stats()["resident_bytes"]

    whole = model.pager.page_bytes
    assert turn("small", MUCH, LITTLE) == (0, whole)
    assert turn("small", MUCH, LITTLE) == (whole, whole)
    assert turn("large", MUCH, MUCH) == (0, 0)
    assert turn("small", MUCH, LITTLE) == (whole, whole)


@on_gpu
def test_graphs_outlast_a_prelude(paged, device):
    module, model = paged()
    model.set_limits(Limits(PAGE))
    model.set_replay(True)
    body, x, results = torch.nn.Sequential(*module.blocks[2:]), rows(device), []
    for _ in range(3):
        model.prioritize()
        results.append(model.run_prelude(lambda: first_blocks(module, x), "latent"))
        results += [replaying(model, body)(x) for _ in range(4)]
    assert all(map(torch.equal, results, results[5:]))
    replay = model.stats()["replay"]
    assert replay["captures"] == 1 and replay["replays"] >= 8 and replay["disabled"] is None
