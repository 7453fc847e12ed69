"""Reads from one of the host's convolutions what its call will do."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...runtime.fusing.frames.geometry import Geometry, padding_of

_KNOWN_CODE = "torch.nn.modules.conv", "comfy.ops"


def geometry_of(module: Any, x: Tensor, autopad: Any = None, *others: Any, **named: Any) -> Geometry | None:
    """None for any but a plain one in two or three dimensions. Packs change them to make seamless tiles."""
    code = getattr(module._conv_forward, "__globals__", {}).get("__name__")
    outputs, channels, *taps = module._shape
    is_plain = module.groups == 1 and set(module.dilation) == {1} and not isinstance(module.padding, str)
    if code not in _KNOWN_CODE or others or named or not is_plain or len(taps) < 2 or x.ndim != len(taps) + 2:
        return None
    if autopad == "causal_zero":  # The taps that would meet earlier frames are left out.
        taps[0] = min(taps[0], x.shape[2])
    if module.padding_mode == "zeros":
        padding = tuple((each, each) for each in module.padding)
    else:
        padding = padding_of(module._reversed_padding_repeated_twice)
    has_bias = module._parameters.get("bias") is not None
    return Geometry(
        outputs, channels, tuple(taps), tuple(module.stride), padding, module.padding_mode, has_bias
    )
