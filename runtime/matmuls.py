"""Binds a layer's matmul, with its patch, to the route that it takes in this run."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import quant
from ..quant.balance import BALANCE, Balance
from ..quant.fusion import Form
from ..quant.kernels import gemv
from ..quant.ops import Unsupported, products
from ..quant.ops.compose import add_low_rank
from ..quant.ops.rewrite import SCALES_OF_CODES
from ..quant.packed import Tensors
from . import kept_codes
from .branches import with_kroneckers, with_scales
from .layer_state import Bound, LayerState
from .rewrites import joint_balance
from .shared_input import Input

Made = TypeVar("Made")
#: A plan, the tensors to bind it to, and the balance among them if it rewrites the weight.
Route = tuple[quant.LinearPlan, Tensors, Balance | None]

# Below this many rows a matmul's time is that of reading the weight.
_MEMORY_BOUND_ROWS = 64
# Beyond these, the tensor cores win, even where a weight must first be written out for them.
_FEW_ROWS, _FEW_ROWS_OF_FLOATS = 16, 4


def bind_linear(layer: LayerState, tensors: Tensors, dtype: torch.dtype, x: Tensor) -> Bound:
    _note_work(layer, math.prod(x.shape[:-1]))
    plan = layer.plan(dtype, matmul=True)
    if plan.rewrite is None:
        return layer.on_stored(_linear(layer, plan, tensors, dtype), tensors)
    few = layer.on_stored(_linear(layer, plan, _with_balance(layer, tensors), dtype), tensors)
    most = plan.most_exact_values
    routed = _routed(layer, tensors, dtype, lambda route: _linear(layer, *route[:2], dtype))
    return lambda x: (few if x.numel() <= most else routed(x))(x)


def are_few(layer: LayerState, x: Tensor) -> bool:
    most = _FEW_ROWS_OF_FLOATS if layer.weight_in_use.is_float else _FEW_ROWS
    return 0 < x.numel() <= most * x.shape[-1] and not layer.has_branches_beside_loras


def bind_few_rows(layer: LayerState, tensors: Tensors, dtype: torch.dtype, arguments: Any) -> Bound:
    """Its result takes x, and a list to leave the launch in or None."""
    _note_work(layer, 1)
    if layer.guard and layer.guard.codes:  # or each prompt and its answer would have the pages filled anew
        layer.guard.codes.give_up()
    if layer.few_rows_plan(dtype, gemv.tokens_for(math.prod(arguments[0].shape[:-1]))) is None:
        usual = bind_linear(layer, tensors, dtype, arguments[0])
        return lambda arguments: usual(arguments[0])
    bias, low_rank = layer.bias_and_low_rank(dtype)
    bound = functools.cache(lambda tokens: layer.few_rows_plan(dtype, tokens)(tensors, bias, low_rank))

    def run(arguments: tuple[Tensor, list[gemv.Pending] | None]) -> Tensor:
        x, later = arguments
        product: gemv.Pending = bound(gemv.tokens_for(x.numel() // x.shape[-1]))(x)
        if later is None:
            gemv.launch((product,))
        else:
            later.append(product)
        return product.result

    return run


def bind_product(layer: LayerState, tensors: Tensors, dtype: torch.dtype, arguments: Any) -> Bound:
    """Its result takes an `Input`, the tensor for the result and the residual."""
    if layer.merges_patch:
        raise Unsupported(f"a patch is merged into {layer.name} on each call")
    _note_work(layer, arguments[0].rows)

    def bind(route: Route) -> Bound:
        (plan, placed, _), form = route, _form(layer, route)
        if form is None and (plan.form or layer.has_branches_beside_loras):
            product = products.around(_linear(layer, plan, placed, dtype))
        else:
            product = products.bind_product(plan, placed, *layer.bias_and_low_rank(dtype))
        return lambda arguments: product(arguments[0].prepared(form), arguments[1], arguments[2])

    plan = layer.plan(dtype, matmul=True)
    if plan.rewrite is None:
        return layer.on_stored(bind((plan, tensors, None)), tensors)
    routed = _routed(layer, tensors, dtype, bind)
    return lambda arguments: routed(arguments[0])(arguments)


def _routed(
    layer: LayerState, tensors: Tensors, dtype: torch.dtype, make: Callable[[Route], Made]
) -> Callable[[Tensor | Input], Made]:
    """From an input to what `make` gives for this run's route. The first input of a run decides that."""
    plan, guard, rewrites = layer.plan(dtype, matmul=True), layer.guard, layer.model.rewrites
    assert guard is not None
    model, block, codes, address = layer.model, layer.index, guard.codes, tensors["weight"].data_ptr()
    verdicts, balanced, rewrite = rewrites.verdicts, _with_balance(layer, tensors), plan.rewrite
    made = dict[tuple[Balance | None, bool], Made]()
    # A fused block may hand on a last piece so short that the plan reads the stored values for it.
    most_exact_rows = plan.most_exact_values // layer.weight.shape[1]

    def route_of(balance: Balance | None, is_kept: bool = False) -> Route:
        if balance is None:
            return layer.next_plan(dtype), tensors, None
        scales = {SCALES_OF_CODES: codes.stage(model.device)} if codes and is_kept else {}
        return plan, {**balanced, **scales}, balance

    def to_judge() -> Tensors:
        if codes and codes.are_in(model, block, address) and plan.arithmetic.allowance:
            layer.wait_for_ram()
            return {**balanced, "weight": kept_codes.checked_rows(layer.weight_in_use, model.device)}
        return balanced

    def routed(x: Tensor | Input) -> Made:
        if (verdict := verdicts.get(guard)) is None:
            verdict = guard.judge(layer.weight_in_use, plan, to_judge(), x, _offers(layer, x, dtype))
            rewrites.record(guard, verdict, layer.name, route_of(verdict.balance)[0].kernel)
        balance, is_kept = verdict.balance, False
        if codes and (balance is None or (isinstance(x, Input) and x.rows <= most_exact_rows)):
            kept_codes.put_back(model, block, address, codes)
        elif codes:
            is_kept = codes.write(model, block, rewrite, balanced)
            if codes.is_unsaved:
                rewrites.unsaved.append(codes)
        if (balance, is_kept) not in made:
            with model.surroundings.lasting_allocations():
                made[balance, is_kept] = make(route_of(balance, is_kept))
        return made[balance, is_kept]

    return routed


def _offers(layer: LayerState, x: Tensor | Input, dtype: torch.dtype) -> list[Balance]:
    """The balances with which the layer would share a pass over its input with its siblings."""
    if not isinstance(x, Input) or len(x.readers) < 2 or not _may_share(layer, dtype):
        return []
    siblings = [each for each in x.readers if isinstance(each, LayerState) and _may_share(each, dtype)]
    joints, key = layer.model.rewrites.joints, tuple(each.guard for each in siblings)
    if key not in joints:
        for each in siblings:
            each.wait_for_ram()
        joints[key] = joint_balance([each.weight_in_use for each in siblings], layer.model.device)
    return [*joints[key], *x.balances()]


def _may_share(layer: LayerState, dtype: torch.dtype) -> bool:
    return (
        bool(layer.plan(dtype, matmul=True).rewrite) and "pre_quant_scale" not in layer.weight_in_use.tensors
    )


def _with_balance(layer: LayerState, tensors: Tensors) -> Tensors:
    assert layer.guard is not None
    return {**tensors, BALANCE: layer.guard.stage(layer.model.device)}


def _linear(layer: LayerState, plan: quant.LinearPlan, tensors: Tensors, dtype: torch.dtype) -> Bound:
    staged, (bias, low_rank) = layer.staged, layer.bias_and_low_rank(dtype)
    if staged and layer.patch and layer.patch.has_scales:
        scaled = with_scales(plan.bind(tensors, None, None), staged.row_scales, staged.column_scales, bias)
        run = add_low_rank(scaled, low_rank)
    else:
        run = plan.bind(tensors, bias, low_rank)
    return with_kroneckers(run, staged.kroneckers) if staged and staged.kroneckers else run


def _form(layer: LayerState, route: Route) -> Form | None:
    plan, tensors, balance = route
    smoothing, columns = layer.weight_in_use.tensors.get("pre_quant_scale"), layer.weight.shape[1]
    form = products.form_of(plan, tensors, columns, balance if smoothing is None else None)
    if form is None or layer.has_branches_beside_loras:
        return None
    if form.factors and layer.patch and layer.patch.loras:
        balance = balance or Balance.flat(columns)
        suits = balance.suits_low_rank if smoothing is None else balance.suits_low_rank_with(smoothing)
        return form if suits else None
    return form


def _note_work(layer: LayerState, rows: int) -> None:
    work = math.prod(layer.weight.shape) * max(rows, _MEMORY_BOUND_ROWS) // _MEMORY_BOUND_ROWS
    layer.model.pager.blocks[layer.index].work = work
