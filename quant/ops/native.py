"""Decoders and linear layers made of our own kernels."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..fusion import Form, Prepared, Residual
from ..kernels import readers
from ..kernels.card import AMPERE, HOPPER
from ..kernels.errors import Unsupported
from ..kernels.gemm import AmpereGemm, Codes, CublasGemm, Gemm, GemmOperands
from ..kernels.gemm_hopper import HopperGemm
from ..kernels.launcher import current_stream
from ..kernels.nest import address_of
from ..kernels.project import bind_projection_of_codes
from ..kernels.readers import Inputs
from ..kernels.recoders import Converter, RowQuantizer, ScaleFinder
from ..kernels.rows import Frame
from ..packed import PackedWeight, Tensors
from . import cublas
from .compose import add_low_rank, fuse_low_rank, with_factors
from .plans import DecodePlan, Linear, LinearPlan, LowRank, Product, Request
from .recoder import Recoder
from .registry import register_layout_op
from .rewrite import Rewrite
from .trial import tried_first
from .twins import CODE_DTYPES

#: From a stream, to the weight's 8-bit codes.
WeightCodes = Callable[[int], Codes]


@register_layout_op("decode", goes_first=lambda _: True)
def decode(request: Request) -> DecodePlan | None:
    weight, dtype, card = request.weight, request.dtype, request.card
    # torch casts between the wider floats at full speed.
    if not card.is_cuda or weight.is_float or dtype.itemsize == 1:
        return None
    by_expert = readers.is_read_by_expert(weight)

    def matrices(whole: PackedWeight) -> list[PackedWeight]:
        return [whole.expert(expert) for expert in range(whole.shape[0])] if by_expert else [whole]

    reader = readers.true_values(matrices(weight)[0])
    convert, shape, index = Converter(reader, dtype, card), weight.shape, card.device.index
    rows, matrix_bytes = reader.rows, reader.rows * reader.columns * dtype.itemsize

    def bind(tensors: Tensors) -> Callable[[], Tensor]:
        sources = [reader.matrix(part.tensors) for part in matrices(weight.with_tensors(tensors))]

        def decoded() -> Tensor:
            values, stream = tensors["weight"].new_empty(shape, dtype=dtype), current_stream(index)
            for position, source in enumerate(sources):
                convert(source, rows, values.data_ptr() + position * matrix_bytes, stream)
            return values

        return decoded

    return DecodePlan(kernel="decode", scratch_bytes=math.prod(shape) * dtype.itemsize, bind=bind)


def _outruns_kitchen(request: Request) -> bool:
    # Turing has no fused matmul of ours, and Ampere and Ada have int4 tensor cores that only kitchen uses.
    wants_int4 = request.weight.options.get("linear_dtype") == "int4"
    return request.card.generation >= (HOPPER if wants_int4 else AMPERE)


@register_layout_op("linear", goes_first=_outruns_kitchen)
def row_scaled_linear(request: Request) -> LinearPlan | None:
    if not request.card.is_cuda or request.arithmetic.operands not in CODE_DTYPES:
        return None
    operands = operands_of(request)
    with contextlib.suppress(Unsupported):
        return plan_with(HopperGemm(operands, request.card), request)
    try:
        return plan_with(AmpereGemm(operands, request.card), request)
    except Unsupported:
        if operands.codes != torch.int8:
            raise
    return tried_first(_through_cublas, request, "int8_convrot")


def _through_cublas(request: Request) -> LinearPlan:
    return plan_with(CublasGemm(operands_of(request), request.card), request)


def operands_of(request: Request) -> GemmOperands:
    weight, arithmetic = request.weight, request.arithmetic
    reader = readers.stored_codes(weight)
    if (reader.rows, reader.columns) != weight.shape:
        raise Unsupported("the weight's blocks run on from row to row")
    as_stored = arithmetic.operands == "fp8"
    codes = weight.tensors["weight"].dtype if as_stored else CODE_DTYPES[arithmetic.operands]
    scale_stride = 1 if arithmetic.recoded else reader.row_scale_stride
    return GemmOperands(reader.rows, reader.columns, codes, request.dtype, scale_stride)


def plan_with(gemm: Gemm, request: Request) -> LinearPlan:
    """Quantizes each row of the input with its own scale, then runs `gemm`."""
    weight, dtype, card = request.weight, request.dtype, request.card
    n, k = weight.shape
    bind_weight: Callable[[Tensors], Callable[[int], Codes]]
    if request.arithmetic.recoded:
        recoder = Recoder(request)
        step = "recode, "
        quantize = recoder.quantize_inputs
        rewrite = Rewrite(recoder.survey, recoder.compare, recoder.in_place)
        bind_inputs, bind_weight = recoder.inputs, recoder.bind
    else:
        inputs = readers.dense(dtype, 0, k).smoothed(weight.tensors).rotated(readers.rotation_of(weight))
        quantize, rewrite = RowQuantizer(inputs, gemm.operands.inputs, card), None
        bind_inputs = functools.partial(Inputs, dtype, k)
        step, bind_weight = _stored_codes(request, gemm.operands.codes)
    spare_rows, index = gemm.spare_rows, card.device.index

    def bind(tensors: Tensors, bias: Tensor | None, low_rank: LowRank | None) -> Linear:
        multiply = gemm.bind(bias, low_rank.up if low_rank and gemm.fuses_low_rank else None)
        locate, weight_codes = bind_inputs(tensors).locate, bind_weight(tensors)
        new_bytes = tensors["weight"].new_empty

        def linear(x: Tensor, hidden: Tensor | None = None) -> Tensor:
            _alive, rows, matrix = locate(x)
            stream = current_stream(index)
            # One allocation holds the codes and then their scales.
            code_bytes = (rows + spare_rows) * k
            codes = new_bytes(code_bytes + 4 * rows)
            address = codes.data_ptr()
            quantize(matrix, rows, address, address + code_bytes, stream)
            y = x.new_empty((*x.shape[:-1], n))
            multiply(rows, (codes, address + code_bytes), weight_codes(stream), hidden, y, stream)
            return y

        if gemm.fuses_low_rank:
            return fuse_low_rank(linear, low_rank, card)
        return add_low_rank(linear, low_rank)

    kernel = f"{step}{request.arithmetic.operands} {gemm.name}"
    plan = LinearPlan(kernel=kernel, scratch_bytes=n * (k + 4) if step else 0, bind=bind, rewrite=rewrite)
    if not gemm.fuses_low_rank:
        return plan
    form = Form(gemm.operands.inputs, request.arithmetic.rotation(weight))
    return replace(plan, form=form, bind_product=functools.partial(_bind_product, gemm, form, bind_weight))


def _bind_product(
    gemm: Gemm,
    form: Form,
    bind_weight: Callable[[Tensors], WeightCodes],
    tensors: Tensors,
    bias: Tensor | None,
    low_rank: LowRank | None,
) -> Product:
    n, k, dtype, index = gemm.operands.n, gemm.operands.k, gemm.operands.out, gemm.card.device.index
    multiply, weight_codes = gemm.bind(bias, low_rank.up if low_rank else None), bind_weight(tensors)
    form = with_factors(form, tensors, k)
    project = bind_projection_of_codes(low_rank.down, form, gemm.card) if low_rank else None

    # The kernels hold only addresses, so this holds their tensors.
    def product(
        x: Prepared, out: Tensor | None, residual: Residual | None, _alive: object = (tensors, bias, low_rank)
    ) -> Tensor:
        codes, (items, tokens, columns) = x.values, x.values.shape
        y = codes.new_empty((items, tokens, n), dtype=dtype) if out is None else out
        if (codes.dtype, columns, y.dtype, y.shape) != (form.codes, k, dtype, (items, tokens, n)):
            raise Unsupported(f"the matmul takes {form.codes} [..., {k}] to {dtype} [..., {n}]")
        stream, scales, added = current_stream(index), address_of(x.scales), Frame(y).residual(residual, n)
        weight = weight_codes(stream)
        parts = [(codes, y)] if y.is_contiguous() else list(zip(codes, y, strict=True))
        rows = items * tokens // len(parts)
        for position, (part, result) in enumerate(parts):
            own_scales = scales + 4 * rows * position
            hidden = project(part.data_ptr(), own_scales, rows, stream) if project else None
            multiply(rows, (part, own_scales), weight, hidden, result, stream, added)
        return y

    return product


def _stored_codes(request: Request, codes: torch.dtype) -> tuple[str, Callable[[Tensors], WeightCodes]]:
    """The name of the step that brings the weight to 8 bits, if it needs one, and how to bind that step."""
    weight, card = request.weight, request.card
    n, k = weight.shape
    reader, one = readers.stored_codes(weight), cublas.unit_scale(card.device)
    unpack = None if reader.row_bytes == k else Converter(reader, codes, card)

    def bind_stored(tensors: Tensors) -> WeightCodes:
        stored, scales = tensors["weight"], tensors.get(reader.row_scales or "", one).data_ptr()
        if unpack is None:
            return lambda _: (stored, scales)
        matrix = reader.matrix(tensors)

        def unpacked(stream: int) -> Codes:
            scratch = stored.new_empty(n * k)
            unpack(matrix, n, scratch.data_ptr(), stream)
            return scratch, scales

        return unpacked

    return "" if unpack is None else "unpack, ", bind_stored


# Registered after our own matmuls, and so asked before them.
@register_layout_op("linear", goes_first=cublas.outruns_ours)
def cublas_fp8_linear(request: Request) -> LinearPlan | None:
    if not request.card.is_cuda or not cublas.takes_fp8(request) or not cublas.outruns_ours(request):
        return None
    weight, dtype, index = request.weight, request.dtype, request.card.device.index
    n, k = weight.shape
    reader, one = readers.dense(dtype, 0, k).smoothed(weight.tensors), cublas.unit_scale(request.card.device)
    quantize = Converter(reader.wrapped("Divided"), cublas.INPUT_CODES, request.card)
    find_scale = ScaleFinder(reader, cublas.INPUT_LIMIT, request.card)

    def bind(tensors: Tensors, bias: Tensor | None, low_rank: LowRank | None) -> Linear:
        given_scale, multiply = cublas.input_scale(tensors), cublas.bind_fp8(tensors, bias, dtype, one)
        locate = Inputs(dtype, k, tensors).locate

        def linear(x: Tensor) -> Tensor:
            # Where the file gives no scale, stock takes 1 and clips the input at 448.
            scale = one.new_zeros(()) if given_scale is None else given_scale
            _alive, rows, matrix = locate(x, scale.data_ptr())
            codes, stream = x.new_empty((rows, k), dtype=cublas.INPUT_CODES), current_stream(index)
            if given_scale is None:
                find_scale(matrix, rows, scale.data_ptr(), stream)
            quantize(matrix, rows, codes.data_ptr(), stream)
            return multiply(codes, scale).view(*x.shape[:-1], n)

        return add_low_rank(linear, low_rank)

    return LinearPlan(kernel="quantize, cuBLAS fp8 matmul", bind=bind)
