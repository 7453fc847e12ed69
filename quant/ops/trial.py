"""Tries a library's matmul on a small layer before a model depends on it.

Whether cuBLAS serves a type varies with the card, the driver and the torch release, and the only way to
ask is to call it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ..errors import first_line
from ..kernels.card import Card
from ..kernels.errors import Unsupported
from ..quantizer import quantize
from .arithmetic import Arithmetic
from .plans import LinearPlan, Request

Build = Callable[[Request], LinearPlan]

# 4-bit activations err by about 0.1. A misread scale or nibble errs by 0.3 or more.
_TOLERANCE = 0.2


def tried_first(build: Build, request: Request, format: str) -> LinearPlan:
    """`build(request)`, if `build` gave the right answer for a weight in `format` on this card."""
    plan = build(request)
    problem = _problem(build, format, request.dtype, request.card, request.arithmetic.operands)
    if problem:
        raise Unsupported(f"a trial of the {request.arithmetic.operands} matmul {problem}")
    return plan


@functools.cache
def _problem(build: Build, format: str, dtype: torch.dtype, card: Card, operands: str) -> str | None:
    generator = torch.Generator().manual_seed(0)
    # Rows of unequal size, so that scales in the wrong order show.
    values, x, bias = (torch.randn(shape, generator=generator) for shape in ((256, 256), (40, 256), (256,)))
    weight = quantize(values * torch.linspace(0.005, 0.1, 256).unsqueeze(1), format)
    expected = torch.nn.functional.linear(x, weight.dequantize(torch.float32), bias)
    tensors = {suffix: tensor.to(card.device) for suffix, tensor in weight.tensors.items()}
    try:
        plan = build(Request(weight, dtype, card, Arithmetic(operands, "")))
        y = plan.bind(tensors, bias.to(card.device, dtype), None)(x.to(card.device, dtype)).float().cpu()
    except torch.cuda.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError, AttributeError, AssertionError) as error:
        return f"failed ({first_line(error)[:120]})"
    return None if (y - expected).norm() < _TOLERANCE * expected.norm() else "gave a wrong result"
