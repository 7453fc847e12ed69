"""Every operation in plain torch: the fallback on any device, and the reference for the kernels."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..balance import BALANCE, NOISE, input_factors, survey, weight_factors
from ..formats.int8 import IntegerLayout
from ..formats.mxfp8 import decode_e8m0, encode_e8m0
from ..fusion import Form, Prepared, Residual
from ..kernels.card import BLACKWELL
from ..kernels.gemm import CublasGemm, require_tensor_core_sizes
from ..packed import DECODE_CHUNK, PackedWeight, Tensors
from ..quantizer import quantize
from ..rotation import rotate
from ..rounding import cast_to_fp8, choose_scale
from ..swizzle import pad_to
from . import cublas
from .compose import add_low_rank, on_matrices
from .pass_twins import values_of
from .plans import DecodePlan, Linear, LinearPlan, LowRank, Product, QuantizePlan, QuantizeRequest, Request
from .registry import register_layout_op
from .rewrite import CHECKED_ROWS, SCALES_OF_CODES, Rewrite, differences
from .trial import tried_first

CODE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}

# What `dequantize` holds for each value of the chunk that it is working on.
_TEMPORARY_BYTES = 20
# As in cuda/scaling.cuh.
_MASSIVE_SHARE = 0.125


def quantize_rows(
    values: Tensor, dtype: torch.dtype, group: int | None = None, by_reciprocal: bool = False
) -> tuple[Tensor, Tensor]:
    """The twin of quantize_rows.cu: int8 or e4m3 codes, and f32 scales [rows, 1]."""
    values = rotate(values, group) if group else values.float()
    if dtype == torch.int8:
        scales = choose_scale(values, 127, "recalculate", per_row=True)
        return (values * scales.reciprocal() if by_reciprocal else values / scales).round_().to(dtype), scales
    scales = choose_scale(values, torch.finfo(dtype).max, "recalculate", per_row=True)
    squares = values.square()
    is_massive = squares.amax(1, keepdim=True) > _MASSIVE_SHARE * squares.sum(1, keepdim=True)
    scales = torch.where(is_massive, scales, decode_e8m0(encode_e8m0(scales)))
    return cast_to_fp8(values / scales, dtype), scales


def multiply_codes(x: Tensor, x_scales: Tensor, w: Tensor, w_scales: Tensor, bias: Tensor | None) -> Tensor:
    """The twin of gemm.cuh, in f32."""
    if x.is_cuda and x.dtype == torch.int8:
        sums = torch._int_mm(pad_to(x, max(len(x), CublasGemm.spare_rows), x.shape[1]), w.t())[: len(x)]
    else:
        sums = x.double() @ w.double().t()  # Exact for int8, which f32 is not beyond 1040 columns.
    y = sums.float().mul_(x_scales * w_scales.reshape(1, -1))
    return y if bias is None else y.add_(bias)


@register_layout_op("decode", family="torch")
def decode(request: Request) -> DecodePlan:
    weight, dtype = request.weight, request.dtype
    size = math.prod(weight.shape)

    def bind(tensors: Tensors) -> Callable[[], Tensor]:
        placed = weight.with_tensors(tensors)
        if weight.is_plain and tensors["weight"].dtype == dtype:
            view = placed.dequantize(dtype)
            return lambda: view
        return lambda: placed.dequantize(dtype)

    if weight.is_plain:
        as_stored = weight.tensors["weight"].dtype == dtype
        scratch_bytes = 0 if as_stored else size * dtype.itemsize
        return DecodePlan(kernel="as stored" if as_stored else "cast", scratch_bytes=scratch_bytes, bind=bind)
    return DecodePlan(
        kernel="decode",
        fallback=request.card.is_cuda,
        scratch_bytes=size * dtype.itemsize + _TEMPORARY_BYTES * min(size, DECODE_CHUNK),
        bind=bind,
    )


@register_layout_op("quantize", family="torch")
def quantize_weight(request: QuantizeRequest) -> QuantizePlan:
    return QuantizePlan(
        kernel="quantize",
        fallback=request.card.is_cuda,
        quantize=lambda tensor: quantize(tensor.to(request.card.device), request.format),
    )


@register_layout_op("linear", family="torch")
def row_scaled_linear(request: Request) -> LinearPlan | None:
    arithmetic = request.arithmetic
    if arithmetic.operands not in CODE_DTYPES:
        return None
    if not request.card.is_cuda:
        return _row_scaled_linear(request)
    if arithmetic.operands == "fp8" or arithmetic.recoded:
        return None  # Without kernels, this is slower than decoding the weight.
    require_tensor_core_sizes(*request.weight.shape)
    return tried_first(_row_scaled_linear, request, "int8_convrot")


def _row_scaled_linear(request: Request) -> LinearPlan:
    weight, arithmetic = request.weight, request.arithmetic
    codes, group = CODE_DTYPES[arithmetic.operands], arithmetic.rotation(weight)
    n, k = weight.shape

    def stored(tensors: Tensors) -> PackedWeight:
        return weight.with_tensors(
            {name: tensors[name] for name in weight.tensors.keys() - {"pre_quant_scale"}}
        )

    def weight_codes(tensors: Tensors, rows: int = n) -> tuple[Tensor, Tensor]:
        if SCALES_OF_CODES in tensors:
            return tensors["weight"].view(codes), tensors[SCALES_OF_CODES]
        placed = stored(tensors)
        if arithmetic.recoded:
            values = placed.dequantize(torch.float32)[:rows] * weight_factors(tensors, k)
            return quantize_rows(values, codes, group, by_reciprocal=True)
        if issubclass(placed.layout, IntegerLayout):
            return placed.layout.integers(placed)
        unit = tensors["weight"].new_ones((), dtype=torch.float32)
        return tensors["weight"], tensors.get("weight_scale", unit)

    def input_codes(tensors: Tensors, x: Tensor) -> tuple[Tensor, Tensor]:
        matrix, factors = x.reshape(-1, k), input_factors(tensors, k)
        return quantize_rows((matrix if factors is None else matrix * factors).contiguous(), codes, group)

    def compare(tensors: Tensors, x: Tensor) -> Tensor:
        if len(given := tensors["weight"]) < len(
            weight.tensors["weight"]
        ):  # a layout decodes no less than all
            tensors = {**tensors, "weight": pad_to(given.view(torch.uint8), n, k).view(given.dtype)}
        decoded = stored(tensors).dequantize(torch.float32)[:CHECKED_ROWS] * tensors.get("pre_quant_scale", 1)
        rounded = input_codes(tensors, x), weight_codes(tensors, CHECKED_ROWS)
        return differences(x, decoded, *rounded, tensors[BALANCE][NOISE, :k])

    def in_place(tensors: Tensors) -> None:
        values, scales = weight_codes({key: part for key, part in tensors.items() if key != SCALES_OF_CODES})
        tensors["weight"].view(codes).copy_(values)
        tensors[SCALES_OF_CODES].copy_(scales.flatten())

    def bind(tensors: Tensors, bias: Tensor | None, low_rank: LowRank | None) -> Linear:
        def linear(x: Tensor) -> Tensor:
            y = multiply_codes(*input_codes(tensors, x), *weight_codes(tensors), bias)
            return y.to(x.dtype).view(*x.shape[:-1], n)

        return add_low_rank(linear, low_rank)

    def bind_product(tensors: Tensors, bias: Tensor | None, low_rank: LowRank | None) -> Product:
        factors = input_factors(tensors, k)

        def product(x: Prepared, out: Tensor | None, residual: Residual | None) -> Tensor:
            assert x.scales is not None
            rows, scales, dtype = x.values.view(-1, k), x.scales.view(-1, 1), request.dtype
            y = multiply_codes(rows, scales, *weight_codes(tensors), bias)
            if low_rank is not None:
                down = low_rank.down if factors is None else low_rank.down / factors
                down = (rotate(down, group) if group else down).to(dtype)
                hidden = (rows.float() @ down.float().t() * scales).to(dtype)
                y.addmm_(hidden.float(), low_rank.up.float().t())
            y = y.to(dtype).view(*x.values.shape[:2], n)
            if residual is not None:
                y = values_of(residual.around(y)).to(dtype)
            return y if out is None else out.copy_(y)

        return product

    rewrite = Rewrite(lambda tensors: survey(stored(tensors).dequantize(torch.float32)), compare, in_place)
    unpacked = arithmetic.recoded or weight.tensors["weight"].shape != weight.shape
    return LinearPlan(
        kernel=f"quantize rows, {arithmetic.operands} matmul",
        fallback=request.card.is_cuda,
        scratch_bytes=12 * n * k if unpacked else 0,
        bind=bind,
        bind_product=bind_product,
        form=Form(codes, group),
        rewrite=rewrite if arithmetic.recoded else None,
    )


@register_layout_op("linear", family="torch")
def fp8_linear(request: Request) -> LinearPlan | None:
    """One scale for the whole input. A CPU takes one for each row wherever our kernels would."""
    card, dtype = request.card, request.dtype
    by_rows = not card.is_cuda and (card.generation < BLACKWELL or not cublas.outruns_ours(request))
    if not cublas.takes_fp8(request) or by_rows:
        return None
    one = cublas.unit_scale(card.device)

    def bind_product(tensors: Tensors, bias: Tensor | None) -> Linear:
        given_scale, multiply = cublas.input_scale(tensors), cublas.bind_fp8(tensors, bias, dtype, one)

        def product(x: Tensor) -> Tensor:
            scale = choose_scale(x, cublas.INPUT_LIMIT, "recalculate") if given_scale is None else given_scale
            codes = cast_to_fp8(x.float() / scale, cublas.INPUT_CODES)
            if card.is_cuda:
                return multiply(codes, scale)
            return multiply_codes(codes, scale, tensors["weight"], tensors.get("weight_scale", one), bias).to(
                dtype
            )

        return product

    kernel = "quantize, cuBLAS fp8 matmul" if card.is_cuda else "quantize, fp8 matmul"
    return LinearPlan(
        kernel=kernel, fallback=card.is_cuda, bind=on_matrices(bind_product, *request.weight.shape)
    )
