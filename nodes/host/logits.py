"""A language model's logits as a paged matmul.

The host does not call its vocabulary layer for them: it casts the layer's weight, and multiplies by itself.
So while it does, that weight is one that stays packed through a cast, and multiplies from the pages.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...runtime import LazyWeight, PagedLayer
from ...runtime.modules import wrap_method
from .layers import Paged

# Six of these fill the ring, where a whole vocabulary would make it gigabytes.
_PIECE_BYTES = 64 << 20


class _Multiplier(LazyWeight):
    """Any use but these two decodes it, as with any other paged weight."""

    layer: PagedLayer

    @classmethod
    def of_layer(cls, layer: PagedLayer, dtype: torch.dtype) -> _Multiplier:
        weight = cls(layer.shape, dtype, layer.model.device, layer.decoded)
        weight.layer = layer
        return weight

    def to(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        device, dtype, copy = self.destination(*args, **kwargs)
        if copy or device not in (None, self.device):
            return super().to(*args, **kwargs)
        return self.of_layer(self.layer, dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is functional.linear and not kwargs and isinstance(args[1], cls):
            y = args[1].layer.linear(args[0])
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
            wrap_method(owner, "logits", functools.partial(_logits, vocabulary))
    others = [layer for layer in layers if layer not in wholes]
    return others + [piece for whole in wholes for piece in whole.pieces]


def _vocabularies(encoder: nn.Module) -> Iterator[tuple[nn.Module, Paged]]:
    for owner in encoder.modules():
        if hasattr(type(owner), "logits") and isinstance(model := owner._modules.get("model"), nn.Module):
            vocabulary = model._modules.get("lm_head") or model._modules.get("embed_tokens")
            if isinstance(vocabulary, Paged):
                yield owner, vocabulary


def _logits(
    vocabulary: Paged, _owner: nn.Module, logits: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if vocabulary.layer is None or not vocabulary._is_ours():
        return logits(*args, **kwargs)
    # An attribute hides the parameter, which stays as it is.
    vars(vocabulary)["weight"] = _Multiplier.of_layer(vocabulary.layer, vocabulary.weight.dtype)
    try:
        return logits(*args, **kwargs)
    finally:
        del vars(vocabulary)["weight"]
