"""The second half of an opened linear layer: a prepared input times the weight, into the caller's tensor."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..fusion import Form, Prepared, Residual
from ..packed import Tensors
from .compose import fold_in_fp16, with_factors
from .passes import write
from .plans import Linear, LinearPlan, LowRank, Product


def bind_product(
    plan: LinearPlan, tensors: Tensors, bias: Tensor | None, low_rank: LowRank | None
) -> Product:
    """It takes its input in `form_of`. Any plan has one, though not every one fuses the residual."""
    if plan.bind_product is None:
        return around(plan.bind(tensors, bias, low_rank))
    return plan.bind_product(tensors, bias, low_rank)


def form_of(plan: LinearPlan, tensors: Tensors, columns: int, origin: object = None) -> Form | None:
    """How the product takes its input. Layers whose factors have one `origin` can share it."""
    return plan.form and with_factors(plan.form, tensors, columns, origin)


def around(linear: Linear) -> Product:
    """For a layer that takes floats and makes its own result."""

    def product(x: Prepared, out: Tensor | None, residual: Residual | None) -> Tensor:
        return finish(linear(x.values), out, residual)

    return product


def finish(y: Tensor, out: Tensor | None, residual: Residual | None) -> Tensor:
    """The epilogue as a pass of its own. `y` is used up."""
    if residual is None:
        return y if out is None else out.copy_(y)
    y = y.contiguous()
    out = y if out is None else out
    if residual.gate is None and residual.x.is_contiguous():
        # Torch's kernel rounds the same sum once too, and takes less to launch.
        return torch.add(y, residual.x, out=out)
    write(residual.around(y), out)
    return out


def float_product(decode: Callable[[], Tensor], bias: Tensor | None, low_rank: LowRank | None) -> Product:
    decode, low_rank = fold_in_fp16(decode, low_rank)

    def product(x: Prepared, out: Tensor | None, residual: Residual | None) -> Tensor:
        values, weight = x.values, decode()
        (items, tokens, _), columns = values.shape, weight.shape[0]
        if low_rank is None and (out is None or residual is not None) and values.is_contiguous():
            # The same matmul as below, with fewer views to make.
            y = functional.linear(values.flatten(0, 1), weight, bias)
            return finish(y.view(items, tokens, columns), out, residual)
        weight = weight.t()
        direct = out is not None and residual is None
        y = out if out is not None and direct else values.new_empty((items, tokens, columns))
        dense = items == 1 or (y.is_contiguous() and values.is_contiguous())
        for rows, result in (
            [(values.flatten(0, 1), y.flatten(0, 1))] if dense else zip(values, y, strict=True)
        ):
            if bias is None:
                torch.mm(rows, weight, out=result)
            else:
                torch.addmm(bias, rows, weight, out=result)
            if low_rank is not None:
                result.addmm_(torch.mm(rows, low_rank.down.t()), low_rank.up.t())
        return y if direct else finish(y, out, residual)

    return product
