"""Lets the layers that read one token's input share a launch.

Which layers those are is seen in one run of the model's own code, and used in the next, which is recorded.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from ..quant.kernels import gemv


class Layer(Protocol):
    index: int

    def few_rows(self, x: Tensor, later: list[gemv.Pending] | None) -> Tensor: ...


#: By the number of a run's call: its layer, and those of the next calls with the same input.
Siblings = dict[int, list[Layer]]


class FewRows:
    def __init__(self, is_resident: Callable[[int], bool]) -> None:
        self._is_resident = is_resident
        self.linear: Callable[[Layer, Tensor], Tensor] = _alone

    def observing(self, found: Siblings) -> contextlib.AbstractContextManager[None]:
        calls, seen, group = itertools.count(), list[Tensor](), list[Layer]()

        def linear(layer: Layer, x: Tensor) -> Tensor:
            nonlocal seen, group
            call = next(calls)
            # The model could have written to it in between.
            if not (seen and x is seen[0] and torch.equal(*seen)) or len(group) == gemv.MOST_LAYERS:
                seen, group = [x, x.clone()], found.setdefault(call, [])
            group.append(layer)
            return layer.few_rows(x, None)

        return self._serving(linear)

    def sharing(self, siblings: Siblings) -> contextlib.AbstractContextManager[None]:
        """A streamed layer keeps its own launch, since it has only then arrived. The bits are the same."""
        calls, ahead = itertools.count(), dict[int, tuple[Layer, Tensor, Tensor]]()

        def linear(layer: Layer, x: Tensor) -> Tensor:
            call, later = next(calls), list[gemv.Pending]()
            group = siblings.get(call, ())
            for number, each in enumerate(group if len(group) > 1 and group[0] is layer else (), call):
                if self._is_resident(each.index):
                    ahead[number] = each, x, each.few_rows(x, later)
            for kind in dict.fromkeys(product.kind for product in later):
                gemv.launch([product for product in later if product.kind == kind])
            expected, read, result = ahead.pop(call, (None, None, x))
            return result if expected is layer and read is x else layer.few_rows(x, None)

        return self._serving(linear)

    @contextlib.contextmanager
    def _serving(self, linear: Callable[[Layer, Tensor], Tensor]) -> Iterator[None]:
        self.linear = linear
        try:
            yield
        finally:
            self.linear = _alone


def _alone(layer: Layer, x: Tensor) -> Tensor:
    return layer.few_rows(x, None)
