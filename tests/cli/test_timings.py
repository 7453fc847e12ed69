"""What doctor races and what it says of the result. No test depends on a measured time."""

import pytest
import torch

from paged_quant.cli import timings
from paged_quant.cli.timings import Entrant
from paged_quant.quant.kernels.card import describe
from paged_quant.tests.kernels.support import BF16, error


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for name, size in {"ROWS": 32, "SIDE": 256, "TOKENS": 256, "HEADS": 2}.items():
        monkeypatch.setattr(timings, name, size)


def test_an_fp8_file_on_ada_races_all_three_routes():
    entrants = timings.matmul_entrants("float8_e4m3fn", BF16, describe("cpu", (8, 9)))
    assert [(each.name.split()[-2], each.setting) for each in entrants] == [
        ("int8", ""),
        ("float", "matmul=exact"),
        ("fp8", ""),
    ]


@pytest.mark.parametrize("format", timings.FORMATS)
def test_the_routes_of_a_race_compute_the_same_layer(format, device):
    first, *others = timings.matmul_entrants(format, BF16, describe(device, (8, 6)))
    assert others and all(error(other.run(), first.run()) < 0.03 for other in others)


def test_the_kernels_of_a_race_compute_the_same_attention(device):
    (first, *others), exact = timings.attention_entrants(BF16, describe(device))
    assert first.name.startswith("int8") and others[-1].name == exact[0].name
    for other in (*others, *exact):
        assert error(other.run().transpose(1, 2).flatten(2), first.run()) < 0.04, other.name


def test_the_report_marks_autos_choice_in_every_race():
    rows = list(timings.report(torch.float32, describe("cpu", (12, 0))))
    titles = [place for place, (label, _) in enumerate(rows) if not label.startswith(" ")]
    assert len(titles) == len(timings.FORMATS) + 2
    assert [place - 1 for place, (_, text) in enumerate(rows) if text.endswith("(auto)")] == titles


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ((1.0, 2.0, 3.0), None),
        ((1.0, 0.95, 0.95), None),
        ((1.0, 0.5, 0.25), "b is 2.0 times as fast as auto's choice. Take it with kernels=kitchen."),
        (
            (1.0, 1.0, 0.25),
            "c is 4.0 times as fast as auto's choice. No setting takes it, so please report this.",
        ),
    ],
)
def test_the_verdict(seconds, expected):
    entrants = [Entrant("a", "", None), Entrant("b", "kernels=kitchen", None), Entrant("c", "", None)]
    assert timings.verdict(entrants, seconds) == expected
