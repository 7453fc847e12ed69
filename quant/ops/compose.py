"""Steps that several implementations put around their own matmul."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..balance import input_factors
from ..fusion import Factors, Form
from ..kernels.card import Card
from ..kernels.project import bind_projection
from ..packed import Tensors
from .plans import BindLinear, Linear, LowRank


def with_factors(form: Form, tensors: Tensors, columns: int, origin: object = None) -> Form:
    """With the layer's balance or its pre_quant_scale, if it has either."""
    values = input_factors(tensors, columns)
    return form if values is None else form._replace(factors=Factors(origin or values.data_ptr(), values))


def add_low_rank(base: Linear, low_rank: LowRank | None) -> Linear:
    """For matmuls that cannot take the term into their epilogue. It costs one more pass over y."""
    if low_rank is None:
        return base
    down, up = low_rank.down.t(), low_rank.up.t()
    k, n = down.shape[0], up.shape[1]

    def linear(x: Tensor) -> Tensor:
        hidden = torch.mm(x.reshape(-1, k), down)
        y = base(x).contiguous()
        y.view(-1, n).addmm_(hidden, up)
        return y

    return linear


def folded(weight: Tensor, low_rank: LowRank) -> Tensor:
    """A float weight plus the term, as a new tensor."""
    rows = weight.flatten(1)
    # Autocast leaves a call with `out` alone, so this has the bits of a fold in place.
    return torch.addmm(rows, low_rank.up, low_rank.down, out=torch.empty_like(rows)).view(weight.shape)


def fold_in_fp16(
    decode: Callable[[], Tensor], low_rank: LowRank | None
) -> tuple[Callable[[], Tensor], LowRank | None]:
    """A float matmul's weight, and the term that is left to add to its result.

    In fp16 the weight's own result may overflow where the patched weight's does not. That type is also fine
    enough to hold the sum, which bf16 is not.
    """
    if low_rank is None or low_rank.up.dtype is not torch.float16:
        return decode, low_rank
    return lambda: folded(decode(), low_rank), None


def fuse_low_rank(base: Callable[..., Tensor], low_rank: LowRank | None, card: Card) -> Linear:
    """For kernels that hold `up`, and take x @ down.T as a second argument."""
    if low_rank is None:
        return base
    project = bind_projection(low_rank.down, card)
    return lambda x: base(x, project(x))


def on_matrices(bind_product: Callable[[Tensors, Tensor | None], Linear], n: int, k: int) -> BindLinear:
    """Makes a whole layer of a product that takes a contiguous matrix and knows only weight and bias."""

    def bind(tensors: Tensors, bias: Tensor | None, low_rank: LowRank | None) -> Linear:
        product, smoothing = bind_product(tensors, bias), tensors.get("pre_quant_scale")

        def linear(x: Tensor) -> Tensor:
            matrix = x.reshape(-1, k)
            if smoothing is not None:
                matrix = (matrix * smoothing).to(x.dtype)
            matrix = matrix.contiguous()
            if matrix.data_ptr() % 16:
                matrix = matrix.clone()  # Other people's kernels assume an aligned start.
            return product(matrix).reshape(*x.shape[:-1], n)

        return add_low_rank(linear, low_rank)

    return bind
