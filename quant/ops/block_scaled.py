"""Blackwell's own nvfp4 and mxfp8 matmuls, behind each family's quantizer."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..formats.nvfp4 import E2M1_MAX, E4M3_MAX
from ..kernels.errors import Unsupported
from ..layout import Tensors
from ..rounding import choose_scale
from .compose import on_matrices
from .kitchen import cuda_function
from .plans import Linear, LinearPlan, Request
from .quantizers import BlockPacker
from .registry import register_layout_op
from .trial import Build, tried_first

FORMATS = ("nvfp4", "mxfp8")

#: Packs a matrix, given nvfp4's scale for the whole of it. Returns its codes and its block scales.
Pack = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]
#: multiply(x codes, x block scales, x scale, weight tensors, bias, dtype)
Multiply = Callable[[Tensor, Tensor, Tensor | None, Tensors, Tensor | None, torch.dtype], Tensor]


def _torch_multiply(
    codes: Tensor, blocks: Tensor, scale: Tensor | None, w: Tensors, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    functional = torch.nn.functional
    scaling, swizzle = functional.ScalingType, functional.SwizzleType
    if scale is None:
        element, recipe, order = torch.float8_e4m3fn, [scaling.BlockWise1x32], [swizzle.SWIZZLE_32_4_4]
        x_scales, w_scales = (
            [blocks.view(torch.float8_e8m0fnu)],
            [w["weight_scale"].view(torch.float8_e8m0fnu)],
        )
    else:
        element, recipe = torch.float4_e2m1fn_x2, [scaling.BlockWise1x16, scaling.TensorWise]
        order = [swizzle.SWIZZLE_32_4_4, swizzle.NO_SWIZZLE]
        x_scales, w_scales = [blocks.view(-1), scale], [w["weight_scale"].view(-1), w["weight_scale_2"]]
    x, weight = codes.view(element), w["weight"].view(element).t()
    return functional.scaled_mm(x, weight, x_scales, recipe, w_scales, recipe, order, order, bias, dtype)


def _plan(
    request: Request, kernel: str, pack: Pack, multiply: Multiply, fallback: bool = False
) -> LinearPlan:
    is_nvfp4 = request.weight.format == "nvfp4"

    def bind_product(tensors: Tensors, bias: Tensor | None) -> Linear:
        given_scale = tensors.get("input_scale") if is_nvfp4 else None

        def product(x: Tensor) -> Tensor:
            scale = given_scale
            if scale is None and is_nvfp4:
                scale = choose_scale(x, E4M3_MAX * E2M1_MAX, "recalculate")
            return multiply(*pack(x, scale), scale, tensors, bias, request.dtype)[: len(x)]

        return product

    return LinearPlan(kernel=kernel, fallback=fallback, bind=on_matrices(bind_product, *request.weight.shape))


def _kitchen_plan(request: Request) -> LinearPlan:
    format = request.weight.format
    quantize = cuda_function(f"quantize_{format}", request.card)
    if format == "mxfp8":
        kernel = "quantize_mxfp8, cuBLAS mxfp8 matmul"
        return _plan(request, kernel, lambda x, _: quantize(x, pad_32x=True), _torch_multiply)
    scaled_mm = cuda_function("scaled_mm_nvfp4", request.card)

    def multiply(
        codes: Tensor,
        blocks: Tensor,
        scale: Tensor | None,
        w: Tensors,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        y: Tensor = scaled_mm(
            codes, w["weight"], scale, w["weight_scale_2"], blocks, w["weight_scale"], bias, dtype
        )
        return y

    return _plan(request, "scaled_mm_nvfp4", lambda x, scale: quantize(x, scale, pad_16x=True), multiply)


def _native_plan(request: Request) -> LinearPlan:
    format = request.weight.format
    pack = BlockPacker(format, request.dtype, request.weight.shape[1], request.card)
    return _plan(request, f"quantize, cuBLAS {format} matmul", pack, _torch_multiply)


def _twin_plan(request: Request) -> LinearPlan:
    weight = request.weight

    def pack(x: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        tensors = weight.layout.quantize(x, {}, "recalculate" if scale is None else scale, None).tensors
        return tensors["weight"], tensors["weight_scale"]

    def emulate(
        codes: Tensor,
        blocks: Tensor,
        scale: Tensor | None,
        w: Tensors,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        x = {"weight": codes, "weight_scale": blocks} | ({} if scale is None else {"weight_scale_2": scale})
        y = weight.layout.decode(weight.with_tensors(x)) @ weight.layout.decode(weight.with_tensors(w)).t()
        return (y if bias is None else y + bias).to(dtype)

    if not request.card.is_cuda:
        return _plan(request, f"quantize, {weight.format} matmul", pack, emulate)
    return _plan(request, f"quantize, cuBLAS {weight.format} matmul", pack, _torch_multiply, fallback=True)


def _register(family: str, build: Build) -> None:
    @register_layout_op("linear", FORMATS, family=family)
    def block_scaled_linear(request: Request) -> LinearPlan | None:
        format = request.weight.format
        if request.arithmetic.operands != format or not (request.card.is_cuda or family == "torch"):
            return None
        if any(size % 32 for size in request.weight.shape):
            raise Unsupported(f"the {format} matmul needs sizes in multiples of 32")
        return tried_first(build, request, format) if request.card.is_cuda else build(request)


_register("kitchen", _kitchen_plan)
_register("native", _native_plan)
_register("torch", _twin_plan)
