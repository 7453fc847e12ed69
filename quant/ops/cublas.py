"""cuBLAS's fp8 matmul, which every family can put behind its own quantizer."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ..layout import Tensors
from .plans import Linear, Request


@functools.cache
def unit_scale(device: torch.device) -> Tensor:
    """Stands in for a scale that the file does not have. Plans ask for it, so that no step allocates it."""
    return torch.ones((), dtype=torch.float32).to(device)


def takes_fp8(request: Request) -> bool:
    """It needs one scale a side. e5m2 is left out: the input must be e4m3, which its scale would clip."""
    weight, arithmetic = request.weight, request.arithmetic
    scale = weight.tensors.get("weight_scale")
    if arithmetic.operands != "fp8" or arithmetic.recoded or (scale is not None and scale.ndim):
        return False
    unit_scale(request.card.device)
    return weight.tensors["weight"].dtype == torch.float8_e4m3fn and not any(
        size % 16 for size in weight.shape
    )


def bind_fp8(request: Request, tensors: Tensors, bias: Tensor | None) -> tuple[Tensor, Linear]:
    """The scale to divide the input by, and the product of its codes [rows, K] with the weight."""
    one, dtype = unit_scale(request.card.device), request.dtype
    x_scale, w_scale, w = (
        tensors.get("input_scale", one),
        tensors.get("weight_scale", one),
        tensors["weight"].t(),
    )

    def multiply(codes: Tensor, fused_bias: Tensor | None = bias) -> Tensor:
        return torch._scaled_mm(codes, w, x_scale, w_scale, fused_bias, None, dtype, True)

    if bias is not None and dtype == torch.float32:  # cuBLAS has no bias for an f32 result.
        return x_scale, lambda codes: multiply(codes, None).add_(bias)
    return x_scale, multiply
