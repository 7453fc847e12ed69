"""cuBLAS's fp8 matmul, which every family can put behind its own quantizer."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels.card import BLACKWELL, GEFORCE_BLACKWELL, HOPPER
from ..packed import Tensors
from .plans import Request

#: The type that inputs are quantized to, whichever fp8 the weight is in.
INPUT_CODES = torch.float8_e4m3fn
INPUT_LIMIT = torch.finfo(INPUT_CODES).max


@functools.cache
def unit_scale(device: torch.device) -> Tensor:
    """Stands in for a scale that the file does not have. Plans ask for it, so that no step allocates it."""
    return torch.ones((), dtype=torch.float32).to(device)


def takes_fp8(request: Request) -> bool:
    """It needs the weight as it is stored, with one scale."""
    weight, arithmetic = request.weight, request.arithmetic
    scale = weight.tensors.get("weight_scale")
    if arithmetic.operands != "fp8" or (scale is not None and scale.ndim):
        return False
    return request.dtype.itemsize <= 4 and weight.shape[0] % 16 == weight.shape[1] % 16 == 0


def outruns_ours(request: Request) -> bool:
    """Where mma.sync is far from the card's fastest fp8 instruction, and our wgmma kernel cannot serve.

    Elsewhere ours runs, because it gives each row its own scale and takes the fused prologues.
    """
    generation = request.card.generation
    return BLACKWELL <= generation < GEFORCE_BLACKWELL or (
        generation == HOPPER and request.dtype.itemsize != 2
    )


def input_scale(tensors: Tensors) -> Tensor | None:
    """The file's scale for the input. One meant for e5m2 would clip e4m3 codes, and is left out."""
    return tensors.get("input_scale") if tensors["weight"].dtype == INPUT_CODES else None


def bind_fp8(
    tensors: Tensors, bias: Tensor | None, dtype: torch.dtype, one: Tensor
) -> Callable[[Tensor, Tensor], Tensor]:
    """The product of the weight with an input's codes [rows, K] and their scale. `one` is the unit scale."""
    w, w_scale = tensors["weight"].t(), tensors.get("weight_scale", one)

    def multiply(codes: Tensor, scale: Tensor, fused_bias: Tensor | None = bias) -> Tensor:
        return torch._scaled_mm(codes, w, scale, w_scale, fused_bias, None, dtype, True)

    if bias is not None and dtype == torch.float32:  # cuBLAS has no bias for an f32 result.
        return lambda codes, scale: multiply(codes, scale, None).add_(bias)
    return multiply
