"""Decoders and linear layers made of our own kernels."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..kernels import readers
from ..kernels.card import HOPPER
from ..kernels.convert import Converter, RowQuantizer
from ..kernels.errors import Unsupported
from ..kernels.gemm import CublasGemm, Gemm, Operands, best_gemm
from ..kernels.launcher import current_stream
from ..kernels.readers import Inputs
from ..layout import Tensors
from . import cublas
from .compose import add_low_rank, fuse_low_rank
from .plans import DecodePlan, Linear, LinearPlan, LowRank, Request
from .registry import register_layout_op
from .trial import tried_first
from .twins import CODE_DTYPES

GEMV_CHOICES = ("auto", "native")

#: From a stream, to a tensor that starts with the weight's 8-bit codes and the address of their scales.
WeightCodes = Callable[[int], tuple[Tensor, int]]


@register_layout_op("decode", goes_first=lambda _: True)
def decode(request: Request) -> DecodePlan | None:
    weight, dtype, card = request.weight, request.dtype, request.card
    # torch casts between the wider floats at full speed.
    if not card.is_cuda or (weight.is_plain and weight.tensors["weight"].itemsize > 1) or dtype.itemsize == 1:
        return None
    reader = readers.true_values(weight)
    convert, shape, rows, index = Converter(reader, dtype, card), weight.shape, reader.rows, card.device.index

    def bind(tensors: Tensors) -> Callable[[], Tensor]:
        matrix = reader.matrix(tensors)

        def decoded() -> Tensor:
            values = tensors["weight"].new_empty(shape, dtype=dtype)
            convert(matrix, rows, values.data_ptr(), current_stream(index))
            return values

        return decoded

    return DecodePlan(kernel="decode", scratch_bytes=math.prod(shape) * dtype.itemsize, bind=bind)


@register_layout_op("linear", goes_first=lambda request: request.card.generation == HOPPER)
def row_scaled_linear(request: Request) -> LinearPlan | None:
    if not request.card.is_cuda or request.arithmetic.operands not in CODE_DTYPES:
        return None
    gemm = best_gemm(operands_of(request), request.card)
    if isinstance(gemm, CublasGemm):
        return tried_first(_through_cublas, request, "int8_convrot")
    return plan_with(gemm, request)


def _through_cublas(request: Request) -> LinearPlan:
    return plan_with(CublasGemm(operands_of(request), request.card), request)


def operands_of(request: Request) -> Operands:
    weight, arithmetic = request.weight, request.arithmetic
    reader = readers.stored_codes(weight)
    if (reader.rows, reader.columns) != weight.shape:
        raise Unsupported("the weight's blocks run on from row to row")
    as_stored = arithmetic.operands == "fp8" and not arithmetic.recoded
    codes = weight.tensors["weight"].dtype if as_stored else CODE_DTYPES[arithmetic.operands]
    scale_stride = 1 if arithmetic.recoded else reader.row_scale_stride
    return Operands(reader.rows, reader.columns, codes, request.dtype, scale_stride)


def plan_with(gemm: Gemm, request: Request) -> LinearPlan:
    """Quantizes each row of the input with its own scale, then runs `gemm`."""
    weight, dtype, card = request.weight, request.dtype, request.card
    n, k = weight.shape
    inputs = readers.dense(dtype, 0, k).smoothed(weight).rotated(request.arithmetic.rotation(weight))
    quantize = RowQuantizer(inputs, gemm.operands.activations, card)
    step, bind_weight = _weight_codes(request, gemm.operands.codes)
    min_rows, index = gemm.min_rows, card.device.index

    def bind(tensors: Tensors, bias: Tensor | None, low_rank: LowRank | None) -> Linear:
        multiply = gemm.bind(bias, low_rank.up if low_rank and gemm.fuses_low_rank else None)
        locate, weight_codes = Inputs(dtype, k, tensors).locate, bind_weight(tensors)
        new_bytes = tensors["weight"].new_empty

        def linear(x: Tensor, hidden: Tensor | None = None) -> Tensor:
            _alive, rows, matrix = locate(x)
            stream = current_stream(index)
            # One allocation holds the codes and then their scales.
            code_bytes = max(rows, min_rows) * k
            codes = new_bytes(code_bytes + 4 * rows)
            address = codes.data_ptr()
            quantize(matrix, rows, address, address + code_bytes, stream)
            w, w_scales = weight_codes(stream)
            y = x.new_empty((*x.shape[:-1], n))
            multiply(rows, codes, address + code_bytes, w, w_scales, hidden, y, stream)
            return y

        return (fuse_low_rank if gemm.fuses_low_rank else add_low_rank)(linear, low_rank)

    kernel = f"{step}{request.arithmetic.operands} {gemm.name}"
    return LinearPlan(kernel=kernel, scratch_bytes=n * (k + 4) if step else 0, bind=bind)


def _weight_codes(request: Request, codes: torch.dtype) -> tuple[str, Callable[[Tensors], WeightCodes]]:
    """The name of the step that brings the weight to 8 bits, if it needs one, and how to bind that step."""
    weight, card = request.weight, request.card
    n, k = weight.shape
    if request.arithmetic.recoded:
        values = readers.stored_values(weight).rotated(request.arithmetic.rotation(weight))
        quantize = RowQuantizer(values, codes, card)

        def bind_recoded(tensors: Tensors) -> WeightCodes:
            matrix, new_bytes = values.matrix(tensors), tensors["weight"].new_empty

            def recoded(stream: int) -> tuple[Tensor, int]:
                scratch = new_bytes(n * (k + 4))
                address = scratch.data_ptr()
                quantize(matrix, n, address, address + n * k, stream)
                return scratch, address + n * k

            return recoded

        return "recode, ", bind_recoded

    reader, one = readers.stored_codes(weight), cublas.unit_scale(card.device)
    unpack = None if reader.row_bytes == k else Converter(reader, codes, card)

    def bind_stored(tensors: Tensors) -> WeightCodes:
        stored, scales = tensors["weight"], tensors.get(reader.row_scales or "", one).data_ptr()
        if unpack is None:
            return lambda _: (stored, scales)
        matrix = reader.matrix(tensors)

        def unpacked(stream: int) -> tuple[Tensor, int]:
            scratch = stored.new_empty(n * k)
            unpack(matrix, n, scratch.data_ptr(), stream)
            return scratch, scales

        return unpacked

    return "" if unpack is None else "unpack, ", bind_stored


@register_layout_op("linear")
def cublas_fp8_linear(request: Request) -> LinearPlan | None:
    if not request.card.is_cuda or not cublas.takes_fp8(request):
        return None
    weight, dtype, index = request.weight, request.dtype, request.card.device.index
    n, k = weight.shape
    reader = readers.dense(dtype, 0, k).smoothed(weight).wrapped("Divided")
    quantize = Converter(reader, torch.float8_e4m3fn, request.card)

    def bind(tensors: Tensors, bias: Tensor | None, low_rank: LowRank | None) -> Linear:
        scale, multiply = cublas.bind_fp8(request, tensors, bias)
        locate, new_codes = Inputs(dtype, k, tensors, scale).locate, tensors["weight"].new_empty

        def linear(x: Tensor) -> Tensor:
            _alive, rows, matrix = locate(x)
            codes = new_codes((rows, k))
            quantize(matrix, rows, codes.data_ptr(), current_stream(index))
            return multiply(codes).view(*x.shape[:-1], n)

        return add_low_rank(linear, low_rank)

    return LinearPlan(kernel="quantize, cuBLAS fp8 matmul", bind=bind)
