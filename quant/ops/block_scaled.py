"""Blackwell's own nvfp4 and mxfp8 matmuls, behind each family's quantizer.

The input is packed in the weight's format, so both sides are a mapping of the same suffixes.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..formats.nvfp4 import E2M1_MAX, E4M3_MAX
from ..kernels.errors import Unsupported
from ..packed import Tensors
from ..rounding import choose_scale
from .compose import on_matrices
from .kitchen import cuda_function
from .plans import Linear, LinearPlan, Request
from .quantizers import BlockPacker
from .registry import register_layout_op
from .trial import Build, tried_first

#: pack(matrix, nvfp4's scale for the whole of it, if the file gives one)
Pack = Callable[[Tensor, Tensor | None], Tensors]
#: multiply(input, weight, bias, dtype). The result keeps the input's padding rows.
Multiply = Callable[[Tensors, Tensors, Tensor | None, torch.dtype], Tensor]


def _torch_multiply(x: Tensors, w: Tensors, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    functional = torch.nn.functional
    scaling, swizzle = functional.ScalingType, functional.SwizzleType
    if "weight_scale_2" in w:
        element, recipe = torch.float4_e2m1fn_x2, [scaling.BlockWise1x16, scaling.TensorWise]
        order = [swizzle.SWIZZLE_32_4_4, swizzle.NO_SWIZZLE]
        x_scales, w_scales = ([side["weight_scale"].view(-1), side["weight_scale_2"]] for side in (x, w))
    else:
        element, recipe, order = torch.float8_e4m3fn, [scaling.BlockWise1x32], [swizzle.SWIZZLE_32_4_4]
        x_scales, w_scales = ([side["weight_scale"].view(torch.float8_e8m0fnu)] for side in (x, w))
    left, right = x["weight"].view(element), w["weight"].view(element).t()
    return functional.scaled_mm(left, right, x_scales, recipe, w_scales, recipe, order, order, bias, dtype)


def _plan(
    request: Request, kernel: str, pack: Pack, multiply: Multiply, fallback: bool = False
) -> LinearPlan:
    def bind_product(tensors: Tensors, bias: Tensor | None) -> Linear:
        scale = tensors.get("input_scale") if request.weight.format == "nvfp4" else None
        return lambda x: multiply(pack(x, scale), tensors, bias, request.dtype)[: len(x)]

    return LinearPlan(kernel=kernel, fallback=fallback, bind=on_matrices(bind_product, *request.weight.shape))


def _kitchen_mxfp8(request: Request) -> LinearPlan:
    quantize = cuda_function("quantize_mxfp8", request.card)

    def pack(x: Tensor, _: Tensor | None) -> Tensors:
        codes, blocks = quantize(x, pad_32x=True)
        return {"weight": codes, "weight_scale": blocks}

    return _plan(request, "quantize_mxfp8, cuBLAS mxfp8 matmul", pack, _torch_multiply)


def _kitchen_nvfp4(request: Request) -> LinearPlan:
    quantize, scaled_mm = (
        cuda_function(name, request.card) for name in ("quantize_nvfp4", "scaled_mm_nvfp4")
    )

    def pack(x: Tensor, scale: Tensor | None) -> Tensors:
        scale = choose_scale(x, E4M3_MAX * E2M1_MAX, "recalculate") if scale is None else scale
        codes, blocks = quantize(x, scale, pad_16x=True)
        return {"weight": codes, "weight_scale": blocks, "weight_scale_2": scale}

    def multiply(x: Tensors, w: Tensors, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        operands = (
            side[suffix] for suffix in ("weight", "weight_scale_2", "weight_scale") for side in (x, w)
        )
        y: Tensor = scaled_mm(*operands, bias, dtype)
        return y

    return _plan(request, "quantize_nvfp4, scaled_mm_nvfp4", pack, multiply)


def _native(request: Request) -> LinearPlan:
    format = request.weight.format
    packer = BlockPacker(format, request.dtype, request.weight.shape[1], request.card)
    kernel = f"quantize, cuBLAS {format} matmul"
    return _plan(request, kernel, lambda x, scale: packer(x, scale).tensors, _torch_multiply)


def _twin(request: Request) -> LinearPlan:
    weight, layout = request.weight, request.weight.layout

    def pack(x: Tensor, scale: Tensor | None) -> Tensors:
        return layout.quantize(x, {}, "recalculate" if scale is None else scale, None).tensors

    def emulate(x: Tensors, w: Tensors, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        y = layout.decode(weight.with_tensors(x)) @ layout.decode(weight.with_tensors(w)).t()
        return (y if bias is None else y + bias).to(dtype)

    if request.card.is_cuda:
        return _plan(
            request, f"quantize, cuBLAS {weight.format} matmul", pack, _torch_multiply, fallback=True
        )
    return _plan(request, f"quantize, {weight.format} matmul", pack, emulate)


def _register(format: str, family: str, build: Build) -> None:
    @register_layout_op("linear", format, family=family)
    def block_scaled_linear(request: Request) -> LinearPlan | None:
        if request.arithmetic.operands != format or not (request.card.is_cuda or family == "torch"):
            return None
        if any(size % 32 for size in request.weight.shape):
            raise Unsupported(f"the {format} matmul needs sizes in multiples of 32")
        return tried_first(build, request, format) if request.card.is_cuda else build(request)


for _format, _kitchen in (("nvfp4", _kitchen_nvfp4), ("mxfp8", _kitchen_mxfp8)):
    _register(_format, "kitchen", _kitchen)
    _register(_format, "native", _native)
    _register(_format, "torch", _twin)
