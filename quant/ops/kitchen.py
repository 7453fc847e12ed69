"""comfy-kitchen's CUDA kernels, called directly: its registry and tensor subclass cost more than a launch."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.card import Card
from ..kernels.errors import Unsupported
from ..kernels.readers import rotation_of
from ..packed import Tensors
from . import cublas
from .compose import on_matrices
from .plans import DecodePlan, Linear, LinearPlan, Request
from .registry import register_layout_op


@functools.cache
def _package() -> Any:
    try:
        return importlib.import_module("comfy_kitchen")
    except Exception:  # A broken install raises whatever its extension does.
        return None


def cuda_function(name: str, card: Card) -> Callable[..., Any]:
    """Raises `Unsupported` rather than hand out the eager fallback, which is no faster than our twin."""
    package = _package()
    if package is None:
        raise Unsupported("comfy-kitchen is not installed")
    # Asked each time: ComfyUI turns the backend off, for one under a torch built for CUDA 12.
    if not package.registry.is_available("cuda"):
        raise Unsupported("comfy-kitchen's CUDA backend is off")
    constraints = package.registry.get_constraints("cuda", name)
    if constraints is None or divmod(card.target, 10) < (constraints.min_compute_capability or (0, 0)):
        raise Unsupported(f"comfy-kitchen has no {name} for this card")
    function: Callable[..., Any] = getattr(importlib.import_module("comfy_kitchen.backends.cuda"), name)
    return function


def _is_simple(request: Request) -> bool:
    """Whether the layer is of the kind that these kernels were written for: they have no tail handling."""
    weight = request.weight
    return (
        request.card.is_cuda
        and len(weight.shape) == 2
        and not any(size % 16 for size in weight.shape)
        and request.dtype in (torch.bfloat16, torch.float16, torch.float32)
    )


@register_layout_op("decode", ("float8_e4m3fn", "float8_e5m2", "nvfp4"), family="kitchen")
def decode(request: Request) -> DecodePlan | None:
    weight, dtype = request.weight, request.dtype
    if not _is_simple(request) or "pre_quant_scale" in weight.tensors:
        return None
    if weight.format == "nvfp4":
        name, suffixes = "dequantize_nvfp4", ["weight", "weight_scale_2", "weight_scale"]
    elif weight.tensors["weight_scale"].ndim:
        return None
    else:
        name, suffixes = "dequantize_per_tensor_fp8", ["weight", "weight_scale"]
    function = cuda_function(name, request.card)
    return DecodePlan(
        kernel=name,
        scratch_bytes=math.prod(weight.shape) * dtype.itemsize,
        bind=lambda tensors: functools.partial(function, *(tensors[suffix] for suffix in suffixes), dtype),
    )


@register_layout_op("linear", family="kitchen")
def fp8_linear(request: Request) -> LinearPlan | None:
    weight = request.weight
    if (
        not _is_simple(request)
        or not cublas.takes_fp8(request)
        or weight.tensors["weight"].dtype != cublas.INPUT_CODES
    ):
        return None
    quantize = cuda_function("quantize_per_tensor_fp8", request.card)
    one = cublas.unit_scale(request.card.device)

    def bind_product(tensors: Tensors, bias: Tensor | None) -> Linear:
        scale, multiply = tensors.get("input_scale", one), cublas.bind_fp8(tensors, bias, request.dtype, one)
        return lambda x: multiply(quantize(x, scale, cublas.INPUT_CODES), scale)

    return LinearPlan(
        kernel="quantize_per_tensor_fp8, cuBLAS fp8 matmul",
        reason=""
        if "input_scale" in weight.tensors
        else "with no input_scale, the input is clipped at 448 as in stock",
        bind=on_matrices(bind_product, *weight.shape),
    )


@register_layout_op("linear", ("int8_tensorwise", "convrot_w4a4", "asym_w4a8_int8"), family="kitchen")
def integer_linear(request: Request) -> LinearPlan | None:
    weight, dtype, group = request.weight, request.dtype, rotation_of(request.weight)
    if not _is_simple(request):
        return None
    options: dict[str, Any] = {"convrot_groupsize": group} if group else {}
    if weight.format == "int8_tensorwise":
        name, suffixes = "int8_linear", ["weight", "weight_scale"]
        options |= {"convrot": group is not None, "out_dtype": dtype}
    elif group != 256:
        raise Unsupported("comfy-kitchen has no kernel for this rotation")
    elif weight.format == "convrot_w4a4":
        name, suffixes = "convrot_w4a4_linear", ["weight", "weight_scale"]
        options["linear_dtype"] = weight.options["linear_dtype"]
    else:
        name, suffixes = "w4a8_int8_linear", ["weight", "weight_s_rel", "weight_s_channel", "weight_codebook"]
        options |= {"group_size": weight.options["group_size"], "out_dtype": dtype}
    function = cuda_function(name, request.card)

    def bind_product(tensors: Tensors, bias: Tensor | None) -> Linear:
        operands = [tensors.get(suffix) for suffix in suffixes]
        return lambda x: function(x, *operands, bias=bias, **options)

    scratch_bytes = 0 if weight.format == "int8_tensorwise" else math.prod(weight.shape)
    return LinearPlan(kernel=name, scratch_bytes=scratch_bytes, bind=on_matrices(bind_product, *weight.shape))
