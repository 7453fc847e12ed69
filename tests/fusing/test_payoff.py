import pytest
import torch

from paged_quant.quant.kernels.card import Card
from paged_quant.runtime.fusing.payoff import is_too_small_for

CARDS = {
    "CPU": (0, 0),
    "RTX 3060": (86, 28),
    "RTX 4090": (89, 128),
    "RTX 5090": (120, 170),
    "H100": (90, 132),
}


@pytest.mark.parametrize(
    ("latent", "fused_on"),
    [
        ((2, 4, 64, 64), ["CPU"]),
        ((2, 4, 128, 128), ["CPU", "RTX 3060"]),
        ((4, 4, 128, 128), ["CPU", "RTX 3060", "RTX 4090"]),
        ((8, 4, 128, 128), ["CPU", "RTX 3060", "RTX 4090", "RTX 5090"]),
        ((50, 8, 72, 128), list(CARDS)),
    ],
)
def test_a_unet_is_fused_where_the_card_has_work_for_longer_than_the_recording_takes(latent, fused_on):
    cards = {name: Card(torch.device("cpu"), kind, kind, count) for name, (kind, count) in CARDS.items()}
    assert [name for name, card in cards.items() if not is_too_small_for(card, latent)] == fused_on
