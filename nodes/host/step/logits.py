"""A language model's logits as a paged matmul.

The host does not call its vocabulary layer for them: it casts the layer's weight, and multiplies by it or by
a run of its rows, in several places. So for the length of a step, that weight is one that stays packed
through a cast and a slice, and multiplies from the pages.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ....runtime import LazyWeight, PagedLayer
from ....runtime.modules import wrap_method
from ..layers import Paged

# Six of these fill the ring, where a whole vocabulary would make it gigabytes.
_PIECE_BYTES = 64 << 20


class _Multiplier(LazyWeight):
    """Some rows of a vocabulary. Any use but a cast, a slice or a matmul decodes it."""

    layer: PagedLayer
    rows: range

    @classmethod
    def of_rows(cls, layer: PagedLayer, rows: range, dtype: torch.dtype) -> _Multiplier:
        def load(device: torch.device, dtype: torch.dtype) -> Tensor:
            return layer.decoded(device, dtype)[rows.start : rows.stop]

        weight = cls((len(rows), *layer.shape[1:]), dtype, layer.model.device, load)
        weight.layer, weight.rows = layer, rows
        return weight

    def to(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        device, dtype, copy = self.destination(*args, **kwargs)
        if copy or device not in (None, self.device):
            return super().to(*args, **kwargs)
        return self.of_rows(self.layer, self.rows, dtype)

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, slice) and index.step is None and self.rows[index]:
            return self.of_rows(self.layer, self.rows[index], self.dtype)
        return super().__getitem__(index)

    def _times(self, x: Tensor) -> Tensor:
        layer, rows = self.layer, self.rows
        if len(rows) == layer.shape[0] or layer.patch is not None:
            return layer.linear(x)[..., rows.start : rows.stop]
        results, start = [], 0
        for piece in layer.pieces:
            if rows.start - piece.shape[0] < start < rows.stop:
                results.append(piece.linear(x)[..., max(rows.start - start, 0) : rows.stop - start])
            start += piece.shape[0]
        return torch.cat(results, dim=-1)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is functional.linear and not kwargs and isinstance(args[1], cls):
            y = args[1]._times(args[0])
            return y if len(args) < 3 or args[2] is None else y + args[2]
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def page_in_pieces(encoder: nn.Module, layers: Sequence[PagedLayer]) -> list[PagedLayer]:
    """Before the layers join a model: the same list, but with each vocabulary as pieces at its end."""
    wholes = []
    for owner, vocabulary in _vocabularies(encoder):
        layer = vocabulary.layer
        if layer is not None and layer.bias is None and layer.cut_into_pieces(_PIECE_BYTES):
            wholes.append(layer)
            # A pack may run the language model by itself, outside any step of the encoder.
            wrap_method(owner, "logits", functools.partial(_logits, vocabulary))
    others = [layer for layer in layers if layer not in wholes]
    return others + [piece for whole in wholes for piece in whole.pieces]


@contextlib.contextmanager
def from_the_pages(modules: Iterable[Paged]) -> Iterator[None]:
    """Gives each vocabulary among the modules the weight that multiplies from its pieces."""
    given = []
    for module in modules:
        layer = module.layer
        if layer is not None and layer.pieces and "weight" not in vars(module) and module._is_ours():
            # An attribute hides the parameter, which stays as it is.
            vars(module)["weight"] = _Multiplier.of_rows(layer, range(layer.shape[0]), module.weight.dtype)
            given.append(module)
    try:
        yield
    finally:
        for module in given:
            vars(module).pop("weight", None)  # assigning a parameter removes it too


def _vocabularies(encoder: nn.Module) -> Iterator[tuple[nn.Module, Paged]]:
    for owner in encoder.modules():
        if hasattr(type(owner), "logits") and isinstance(model := owner._modules.get("model"), nn.Module):
            vocabulary = model._modules.get("lm_head") or model._modules.get("embed_tokens")
            if isinstance(vocabulary, Paged):
                yield owner, vocabulary


def _logits(
    vocabulary: Paged, _owner: nn.Module, logits: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with from_the_pages([vocabulary]):
        return logits(*args, **kwargs)
