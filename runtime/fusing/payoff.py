"""When a UNet's step is too small to be worth recording.

A UNet has hundreds of small layers, and recording them about triples a step's Python. That costs nothing
only while the card has more work than that. A clock would tell best, but the bits would then follow it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...quant.kernels.card import Card

TOO_SMALL = "its steps are too small for fusing to pay on this card"
# Of the latent, for each of a GeForce card's. With this many, stock's step of SDXL takes as long as our
# Python does on the slowest processor that has been measured.
_PIXELS_FOR_A_MULTIPROCESSOR = 512
# A data centre card's multiprocessor multiplies about so many times as fast.
_DATA_CENTRE_RATE = 4


def is_too_small_for(card: Card, latent: Sequence[int]) -> bool:
    """For a latent of [items, channels, ...]. On a CPU, Python is never the limit."""
    least = _PIXELS_FOR_A_MULTIPROCESSOR * card.multiprocessors
    return math.prod(latent) // latent[1] < least * (_DATA_CENTRE_RATE if card.is_for_data_centres else 1)
