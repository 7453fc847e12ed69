"""The words for a distance, and for two sides' times."""

import numpy as np
import pytest
import torch

from paged_quant.nodes.compare import words
from paged_quant.nodes.compare.distance import between_pictures, between_signals, between_texts

results = pytest.importorskip("paged_quant.nodes.compare.results", reason="needs Pillow")


def scene(seed):
    """Large shapes of strong colours, in a size that no tile divides."""
    colours = torch.rand(1, 3, 5, 6, generator=torch.Generator().manual_seed(seed))
    smooth = torch.nn.functional.interpolate(colours, (203, 301), mode="bilinear")
    return (30 + 190 * smooth).permute(0, 2, 3, 1).byte().numpy()


def grainy(picture, levels, rows=slice(None)):
    changed = picture.astype(int)
    changed[:, rows] += np.random.default_rng(0).integers(-levels, levels + 1, picture.shape)[:, rows]
    return changed.astype(np.uint8)


@pytest.mark.parametrize(
    ("change", "level", "phrase"),
    [
        (lambda picture: picture.copy(), "same", "pixel for pixel"),
        (lambda picture: grainy(picture, 2), "invisible", "too little to see"),
        (lambda picture: grainy(picture, 20, slice(104)), "details", "fine detail in 50% of it"),
        (lambda picture: picture + 10, "composition", "colours differ"),
        (lambda picture: np.roll(picture, 2, axis=2)[:, :, :, ::-1], "different", "A different picture"),
        (lambda picture: scene(2), "different", "A different picture"),
        (lambda picture: picture * 0, "different", "A different picture"),
        (lambda picture: picture[:, 1:], "different", "another size"),
    ],
)
def test_each_kind_of_change_gets_its_words(change, level, phrase):
    distance = between_pictures(scene(1), change(scene(1)), "picture")
    assert distance.level == level and phrase in distance.text


def test_one_pixel_is_enough_not_to_be_the_same():
    other = scene(1)
    other[0, -1, -1, 0] += 1
    distance = between_pictures(scene(1), other, "picture")
    assert distance.level == "invisible"
    assert distance.psnr == pytest.approx(10 * np.log10(255**2 * other.size))


def test_a_clip_is_judged_by_its_worst_frame():
    clip = np.concatenate([scene(1)] * 30)
    other = grainy(clip, 1)
    other[17] = scene(2)[0]
    distance = between_pictures(clip, other, "clip")
    assert (distance.level, distance.worst_frame) == ("different", 17) and "Frame 18 of 30" in distance.text


def test_sounds_and_texts():
    tone = np.sin(np.arange(1000, dtype=np.float32))
    assert between_signals(tone, tone.copy(), "sound").level == "same"
    assert between_signals(tone, tone * 1.05, "sound").text == "The sound differs by 5% of its strength."
    assert between_signals(tone * 0, tone, "sound").level == "different"
    assert between_texts("a light", "a light").level == "same"
    assert "from character 3 of 7" in between_texts("a light", "a night").text


def test_two_pictures_of_nan_are_broken_and_not_the_same(tmp_path):
    (broken,) = results.keep(torch.full((1, 8, 8, 3), torch.nan), tmp_path)
    assert broken.distance_from(broken).level == "different" and "broken" in broken.distance_from(broken).text


@pytest.mark.parametrize(
    ("stock", "ours", "outcome", "opening"),
    [
        ([3.0], [2.0], "faster", "1.50x as fast as stock: 2.00 s against 3.00 s."),
        ([20.0], [25.0], "slower", "25% slower than stock: 25.0 s against 20.0 s."),
        ([10.2], [10.0], "even", "About as fast"),
        ([1.0, 1.3, 1.4], [0.9, 1.0, 1.1], "even", "About as fast"),
        (None, [1.0], "faster", "PagedQuant finished, and stock did not."),
        ([1.0], None, "failed", "PagedQuant failed"),
    ],
)
def test_the_verdict_claims_no_more_than_the_runs_show(stock, ours, outcome, opening):
    runs = [times and {"seconds": times[len(times) // 2], "all_seconds": times} for times in (stock, ours)]
    verdict = words.verdict(*runs)
    assert verdict["outcome"] == outcome and verdict["verdict"].startswith(opening)


@pytest.mark.parametrize(
    ("first", "later", "span"),
    [
        (30.0, [2.0, 2.1, 2.2], None),
        (0.5, [0.1, 0.1, 0.2], None),
        (5.0, [2.0, 2.1, 3.0], "from 2.00 s to 3.00 s"),
        (8.4, [12.0], "from 8.40 s to 12.0 s"),
    ],
)
def test_a_side_that_was_held_up_is_called_unsteady(first, later, span):
    found = words.unsteadiness("Stock", {"seconds": first}, {"all_seconds": later})
    assert [span in sentence for sentence in found] == [True] * bool(span)
