"""What a file of fused blocks declares."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


class Samples:
    """Seeded f32 inputs for trying a block on the CPU."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def indices(self, limit: int, count: int) -> Tensor:
        return torch.randint(limit, (count,), generator=self._generator, device="cpu")

    def tokens(self, *shape: int) -> Tensor:
        """Off centre, so that the kind of norm shows, and with one token so faint that its epsilon does."""
        values = self.normal(*shape) + 0.5
        values[..., 1, :] *= 1e-3
        return values

    def rope(self, *shape: int) -> Tensor:
        """A rotation for each place in `shape`."""
        angles = 3 * self.normal(*shape)
        cos, sin = angles.cos(), angles.sin()
        return torch.stack((cos, -sin, sin, cos), dim=-1).unflatten(-1, (2, 2))


@dataclass(frozen=True)
class Family:
    #: The host's class, by its module and name. A subclass may compute something else, and is left alone.
    host: str
    #: Takes the block and the host's arguments, by the host's names. It changes none of them, and raises
    #: `Unsupported` where it cannot serve.
    forward: Callable[..., Any]
    #: The arguments of a call for each path through `forward`, the usual one first.
    samples: Callable[[Any, Samples], Iterator[dict[str, Any]]]
    #: The names of the parts that may run in pieces, such as a feed-forward.
    in_pieces: tuple[str, ...] = ()
    #: `forward` guards against fp16's overflows as the host does. A trial in f32 cannot show that.
    guards_fp16: bool = False
