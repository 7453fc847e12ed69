"""What an implementation is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..fusion import Form, Prepared, Residual
from ..kernels.card import Card
from ..packed import PackedWeight, Tensors
from .arithmetic import Arithmetic
from .rewrite import Rewrite


class LowRank(NamedTuple):
    """The term (x @ down.T) @ up.T. Contiguous, in the compute dtype, with the rank a multiple of 16."""

    down: Tensor  # [rank, K]
    up: Tensor  # [N, rank]


Linear = Callable[[Tensor], Tensor]
BindLinear = Callable[[Tensors, Tensor | None, LowRank | None], Linear]
#: product(x, out, residual) returns `out`, or a new tensor for None. Each item of `out` is contiguous, and so
#: is all of it where there is a residual, whose x it may be.
Product = Callable[[Prepared, Tensor | None, Residual | None], Tensor]


@dataclass(frozen=True)
class Request:
    """The weight's tensors are on the CPU, or wherever the file left them: only their sizes matter here."""

    weight: PackedWeight
    dtype: torch.dtype
    card: Card
    #: For "linear" only.
    arithmetic: Arithmetic = Arithmetic("stored", "")  # noqa: RUF009 (it is frozen)


@dataclass(frozen=True)
class QuantizeRequest:
    format: str
    card: Card


@dataclass(frozen=True, kw_only=True)
class Plan:
    kernel: str
    reason: str = ""
    #: A CUDA device runs a slow torch twin where a kernel could be had.
    fallback: bool = False
    #: The weight-sized temporaries of one call.
    scratch_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class LinearPlan(Plan):
    #: bind(tensors, bias, low_rank) takes views on the device and reads none of their bytes, which may change
    #: between calls. Its result runs on the current stream, never syncs, and keeps no memory between calls.
    bind: BindLinear
    #: The same layer for an input that is already prepared: in `products.form_of`, or as floats.
    bind_product: Callable[[Tensors, Tensor | None, LowRank | None], Product] | None = None
    form: Form | None = None
    #: Set if the weight is rewritten as int8. Its `Balance` then goes among the tensors that are bound.
    rewrite: Rewrite | None = None
    #: `plan_linear` sets the rest. Without an arithmetic, the weight is decoded and the input left alone.
    arithmetic: Arithmetic | None = None
    #: Plans the next route, for a layer that errs too much on this one.
    next_route: Callable[[], LinearPlan] | None = None
    #: `bind`'s result does not round an input of up to this many values, whatever the arithmetic.
    most_exact_values: int = 0

    @property
    def quantizes_input(self) -> bool:
        """Whether the input is rounded to 8 bits or fewer for the matmul."""
        return self.arithmetic is not None


@dataclass(frozen=True, kw_only=True)
class DecodePlan(Plan):
    #: bind(tensors) gives a function that returns `weight.dequantize(dtype)`.
    bind: Callable[[Tensors], Callable[[], Tensor]]


@dataclass(frozen=True, kw_only=True)
class QuantizePlan(Plan):
    quantize: Callable[[Tensor], PackedWeight]

    def __call__(self, tensor: Tensor) -> PackedWeight:
        """Packs a float tensor from any device on the plan's."""
        return self.quantize(tensor)
