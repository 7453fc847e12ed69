"""What the route that rewrites a weight as int8 offers its caller: a survey, and a measure of its error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..balance import BALANCE, NOISE
from ..packed import Tensors

_CHECKED_TOKENS = 32
#: After the rotation, every row of the weight has the same kind of noise, so the first stand for all.
CHECKED_ROWS = 128


def checked_tokens(rows: int) -> slice:
    """Of an input with so many rows in all. The step is odd, so as not to keep to one column of a picture."""
    return slice(None, None, rows // _CHECKED_TOKENS | 1)


class Rounded(NamedTuple):
    """Some rows of an input and the first rows of a weight, as the matmul takes them, and those decoded."""

    x_codes: Tensor
    x_scales: Tensor  # [tokens, 1]
    codes: Tensor
    scales: Tensor  # [rows, 1]
    decoded: Tensor


@dataclass(frozen=True)
class Rewrite:
    """Both functions take the layer's tensors on the device, whose bytes must have arrived."""

    #: Gives `balance.survey` of the stored values.
    survey: Callable[[Tensors], Tensor]
    #: Takes floats [tokens, K] too.
    round: Callable[[Tensors, Tensor], Rounded]

    def error(self, tensors: Tensors, x: Tensor, energy: float) -> float:
        """What int8 adds, as the error of weights that would add as much. It waits for the GPU.

        Each row of `x` counts by its own size. `energy` is the balanced weight's, and carries the measure
        from the rows that are looked at over to all.
        """
        x_codes, x_scales, codes, scales, decoded = self.round(tensors, x)
        x, codes, columns = x.float(), codes.float(), x.shape[1]
        with torch.autocast(x.device.type, enabled=False):
            exact = (decoded @ x.T).div_(scales)
            difference = torch.addmm(exact, codes, (x_codes * x_scales).T, beta=-1)
            difference /= torch.linalg.vector_norm(codes, dim=1, keepdim=True).clamp_(min=1)
            noise = x.square() @ tensors[BALANCE][NOISE, :columns]
        # A row of zeros has no error, and one that is not finite is as bad on any route.
        mean = difference.square_().div_(noise).nan_to_num_(0.0).mean()
        return float((float(mean) * energy * columns) ** 0.5)
