"""The three questions that the rest of the pack asks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..balance import with_balance
from ..kernels.card import describe
from ..kernels.errors import Unsupported
from ..kernels.gemv import Gemv
from ..packed import PackedWeight, Tensors
from . import block_scaled, kitchen, native, twins  # noqa: F401 (importing them registers them)
from .arithmetic import Arithmetic, choose_arithmetic
from .compose import add_low_rank, fold_in_fp16, fuse_low_rank
from .plans import DecodePlan, Linear, LinearPlan, LowRank, Plan, QuantizePlan, QuantizeRequest, Request
from .products import float_product
from .registry import first_plan

Device = torch.device | str | int
AnyPlan = TypeVar("AnyPlan", bound=Plan)

# The fused kernel decodes the weight once for each row of x. Up to this many rows that beats a matmul
# which reads the weight as it is, or one which must first write it out.
_FEW_ROWS, _FEW_ROWS_AGAINST_SCRATCH = 1, 3


def plan_decode(
    weight: PackedWeight, dtype: torch.dtype, device: Device, kernels: str = "auto"
) -> DecodePlan:
    return _plan_decode(Request(weight, dtype, describe(device)), kernels, [])


def plan_quantize(format: str, device: Device, kernels: str = "auto") -> QuantizePlan:
    refusals: list[str] = []
    plan: QuantizePlan = first_plan(
        "quantize", format, QuantizeRequest(format, describe(device)), kernels, refusals
    )
    return _explained(plan, kernels, refusals)


def plan_linear(
    weight: PackedWeight,
    dtype: torch.dtype,
    device: Device,
    matmul: str = "auto",
    kernels: str = "auto",
    *,
    capability: tuple[int, int] | None = None,
    round_floats: bool = False,
) -> LinearPlan:
    """Plans x @ weight.T + bias. With `capability`, the device computes as that older or other card would.

    `round_floats` lets `fast` take a float weight through int8. `roundable_floats` says which layers bear it.
    """
    if len(weight.shape) != 2:
        raise ValueError(f"A linear layer's weight is a matrix, not {list(weight.shape)}.")
    request = Request(weight, dtype, describe(device, capability))
    ways, why_decoded = choose_arithmetic(weight, request.card.generation, matmul, round_floats)
    return plan_first_of(ways, request, kernels, why_decoded)


def plan_first_of(
    ways: Sequence[Arithmetic], request: Request, kernels: str = "auto", why_decoded: str = ""
) -> LinearPlan:
    """The layer in the first of `ways` that something implements, and else with its weight decoded."""
    weight = request.weight
    refusals: list[str] = []
    for place, arithmetic in enumerate(ways, 1):
        plan = first_plan("linear", weight.format, replace(request, arithmetic=arithmetic), kernels, refusals)
        if plan is not None:
            rest = functools.partial(plan_first_of, ways[place:], request, kernels)
            plan = replace(plan, arithmetic=arithmetic, next_route=rest)
            plan = _explained(plan, kernels, [arithmetic.reason, *refusals])
            break
    else:
        plan = _decoded_linear(_plan_decode(request, kernels, refusals or [why_decoded]))
        if weight.is_plain and weight.tensors["weight"].dtype == request.dtype:
            return plan
    plan = _with_few_rows(plan, request, kernels)
    return _with_any_balance(plan, weight) if plan.rewrite else plan


def _with_any_balance(plan: LinearPlan, weight: PackedWeight) -> LinearPlan:
    def balanced(bind: Callable[..., Any]) -> Callable[..., Any]:
        return lambda tensors, *more: bind(with_balance(weight, tensors), *more)

    product = plan.bind_product and balanced(plan.bind_product)
    return replace(plan, bind=balanced(plan.bind), bind_product=product)


def _plan_decode(request: Request, kernels: str, notes: list[str]) -> DecodePlan:
    plan: DecodePlan = first_plan("decode", request.weight.format, request, kernels, notes)
    return _explained(plan, kernels, notes)


def _explained(plan: AnyPlan, kernels: str, notes: list[str]) -> AnyPlan:
    choice = "" if kernels == "auto" else f"kernels is {kernels}"
    parts = dict.fromkeys(part for part in (*notes, choice, plan.reason) if part)
    return replace(plan, reason="; ".join(parts))


def _decoded_linear(decoder: DecodePlan) -> LinearPlan:
    def bind(tensors: Tensors, bias: Tensor | None, low_rank: LowRank | None) -> Linear:
        (decode, rest), linear = fold_in_fp16(decoder.bind(tensors), low_rank), torch.nn.functional.linear
        return add_low_rank(lambda x: linear(x, decode(), bias), rest)

    return LinearPlan(
        kernel=f"{decoder.kernel}, float matmul",
        reason=decoder.reason,
        fallback=decoder.fallback,
        scratch_bytes=decoder.scratch_bytes,
        bind=bind,
        bind_product=lambda tensors, bias, low_rank: float_product(decoder.bind(tensors), bias, low_rank),
    )


def _with_few_rows(plan: LinearPlan, request: Request, kernels: str) -> LinearPlan:
    """Sends very few rows, as modulation layers have, to one fused kernel, and no rows to none."""
    n, k = request.weight.shape
    gemv = _gemv(request) if kernels in ("auto", "native") and request.card.is_cuda else None
    limit = 0 if gemv is None else k * (_FEW_ROWS_AGAINST_SCRATCH if plan.scratch_bytes else _FEW_ROWS)

    def bind(tensors: Tensors, bias: Tensor | None, low_rank: LowRank | None) -> Linear:
        few = many = plan.bind(tensors, bias, low_rank)
        if gemv is not None:
            fused = gemv.bind(tensors, bias, low_rank.up if low_rank else None)
            few = fuse_low_rank(fused, low_rank, request.card)

        # The kernels hold only addresses, so this holds their tensors.
        def linear(x: Tensor, _alive: object = (tensors, bias, low_rank)) -> Tensor:
            size = x.numel()
            if size > limit:
                return many(x)
            return few(x) if size else x.new_zeros((*x.shape[:-1], n))

        return linear

    return replace(plan, bind=bind, most_exact_values=limit)


def _gemv(request: Request) -> Gemv | None:
    try:
        return Gemv(request.weight, request.dtype, request.card)
    except Unsupported:
        return None
