"""The arithmetic that stock ComfyUI gives a layer on each generation of card, in plain torch.

It follows ComfyUI 0.33 and ComfyUI-GGUF, and shares nothing with the code that picks our own route. Where
there is doubt it takes stock's best case.
"""

from __future__ import annotations

import torch
from torch import Tensor

from paged_quant import quant
from paged_quant.quant.rotation import rotate

#: A compute capability of each generation that has routes of its own.
GENERATIONS = {
    "Turing": (7, 5),
    "Ampere": (8, 6),
    "Ada": (8, 9),
    "Hopper": (9, 0),
    "B200": (10, 0),
    "RTX 50": (12, 0),
}
# The formats whose input stock quantizes to the weight's own, and the first card on which it does.
_FIRST_CARD = {"float8_e4m3fn": (8, 9), "nvfp4": (10, 0), "mxfp8": (10, 0)}


def stock_input_type(weight: quant.PackedWeight, capability: tuple[int, int]) -> str | None:
    """What stock rounds the input to. None where it decodes the weight, or has no matmul for the file.

    W4A4 counts as int8, although stock rounds its input to 4 bits.
    """
    if weight.layout.operands == "int8":
        return "int8"
    return weight.format if capability >= _FIRST_CARD.get(weight.format, (99, 0)) else None


def stock_linear(weight: quant.PackedWeight, input_type: str | None, x: Tensor) -> Tensor:
    """In f32. An fp8 input gets the one scale that suits it, as from a perfect `input_scale`."""
    rows = x.float().reshape(-1, x.shape[-1])
    if input_type == "int8":
        group = weight.options.get("convrot_groupsize")
        rows = rotate(rows, group) if group else rows
        steps = rows.abs().amax(1, keepdim=True) / 127
        rows = (rows / steps).round() * steps
        rows = rotate(rows, group) if group else rows
    elif input_type:
        rows = quant.quantize(rows, input_type).dequantize(torch.float32)
    return (rows @ weight.dequantize(torch.float32).T).view(*x.shape[:-1], -1)
