"""What the route that rewrites a weight as int8 offers its caller: a survey, and a measure of its error."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..packed import Tensors

_CHECKED_TOKENS = 32
#: After the rotation, every row of the weight has the same kind of noise, so the first stand for all.
CHECKED_ROWS = 128
#: With f32 [rows] under this key, a plan is bound to a "weight" whose bytes are the codes of `in_place`.
SCALES_OF_CODES = "scales_of_codes"


def checked_tokens(rows: int) -> slice:
    """Of an input with so many rows in all. The step is odd, so as not to keep to one column of a picture."""
    return slice(None, None, rows // _CHECKED_TOKENS | 1)


def differences(
    x: Tensor,
    decoded: Tensor,
    rounded_x: tuple[Tensor, Tensor],
    rounded: tuple[Tensor, Tensor],
    noise: Tensor,
) -> Tensor:
    """The twin of compare_rows.cu: squared errors [rows, tokens], each against its row and token's size.

    `rounded_x` and `rounded` are the codes and the scales that the matmul takes for `x` and `decoded`.
    """
    x, codes = x.float(), rounded[0].float()
    with torch.autocast(x.device.type, enabled=False):
        difference = codes @ (rounded_x[0] * rounded_x[1]).T - decoded @ x.T / rounded[1]
        return difference.square() / codes.square().sum(1, keepdim=True).clamp(min=1) / (x.square() @ noise)


@dataclass(frozen=True)
class Rewrite:
    """Its functions take the layer's tensors on the device, whose bytes must have arrived."""

    #: Gives `balance.survey` of the stored values.
    survey: Callable[[Tensors], Tensor]
    #: Takes floats [tokens, K] too, and gives the `differences` of the weight's first rows. "weight" may
    #: be those `CHECKED_ROWS` alone, if it has a byte for each value.
    compare: Callable[[Tensors, Tensor], Tensor]
    #: For such a weight: writes the codes over it, and their scales to `SCALES_OF_CODES`.
    in_place: Callable[[Tensors], None]

    def error(self, tensors: Tensors, x: Tensor, energy: float) -> float:
        """What int8 adds, as the error of weights that would add as much. It waits for the GPU.

        Each row of `x` counts by its own size. `energy` is the balanced weight's, and carries the measure
        from the rows that are looked at over to all.
        """
        # A row of zeros has no error, and one that is not finite is as bad on any route.
        mean = self.compare(tensors, x).cpu().nan_to_num_(0.0).mean()
        return math.sqrt(float(mean) * energy * x.shape[1])
