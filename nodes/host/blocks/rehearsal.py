"""Finds the kernels of a model's fused blocks as it loads, so that no step stops to compile them one by one.

Our forward runs once for each kind of block, on a miniature on the CPU whose layers ask for their inputs as
the real ones will. A kernel that this misses is compiled at its first call.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ....quant.fusion import Factors, Form, Residual
from ....quant.kernels import builds
from ....quant.kernels.card import describe
from ....quant.ops import foresight, passes
from ....quant.ops.products import finish
from ....runtime import PagedLayer, PagedModel
from ....runtime.shared_input import Input
from ..layers import Paged
from .family import Family, Samples
from .trial import call_block, miniature_of

log = logging.getLogger("paged_quant")


class _SamplesIn(Samples):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def normal(self, *shape: int) -> Tensor:
        return super().normal(*shape).to(self._dtype)

    def rope(self, *shape: int) -> Tensor:
        return super().rope(*shape).float()


class _Understudy(nn.Module):
    """Makes the passes that its layer will make, and multiplies nothing."""

    comfy_force_forward = True

    def __init__(self, module: Any) -> None:
        super().__init__()
        layer: PagedLayer = module.layer
        self.shape = self.out_features, self.in_features = layer.shape
        self.weight = torch.empty(self.shape, device="meta")
        self._form, self._is_checked = _form_of(layer), _is_checked(layer)

    @property
    def layer(self) -> _Understudy:
        return self

    def forward(self, x: Tensor) -> Tensor:
        return x.new_zeros((*x.shape[:-1], self.out_features))

    def takes_floats(self, dtype: torch.dtype) -> bool:
        return self._form is None

    def form(self, x: Input) -> Form | None:
        if self._is_checked:
            self._is_checked = False
            x.sample()
        return self._form

    def multiply(self, x: Input, out: Tensor | None, residual: Residual | None) -> Tensor:
        y = self(x.prepared(self.form(x)).values).to(x.dtype)
        return finish(y, out, None if self._form else residual)  # a matmul of codes adds it by itself


def compile_ahead(
    blocks: Iterable[tuple[nn.Module, Family]], paged: PagedModel, int8_attention: bool
) -> None:
    """It does nothing for a model that the disk cache has seen."""
    card = describe(paged.device)
    if not card.is_cuda or paged.kernels in ("kitchen", "torch"):
        return
    layers = {
        (layer.shape, plan.kernel, plan.form, _is_checked(layer)): layer
        for layer, plan in zip(paged.paged_layers, paged.plans, strict=True)
        if layer.role == "linear"
    }
    if not builds.is_new((paged.name, paged.dtype, int8_attention, *layers), card):
        return
    sources = foresight.sources_of(rehearse(blocks, paged.dtype), card, int8_attention)
    # The host adds LoRAs just before the first step, which would be too late to begin.
    sources += foresight.sources_of_loras(filter(None, map(_form_of, layers.values())), paged.dtype, card)
    for source in sources:
        builds.expect(source, card)


def rehearse(blocks: Iterable[tuple[nn.Module, Family]], dtype: torch.dtype) -> list[passes.Noted]:
    kinds = {(family, *map(_traits, block.modules())): (block, family) for block, family in blocks}
    with passes.noting() as noted, torch.no_grad():
        for block, family in kinds.values():
            draw = _SamplesIn(dtype)
            try:
                miniature = miniature_of(block, draw, _Understudy)
                # A family's first sample is its usual call.
                call_block(family.forward, miniature, next(family.samples(miniature, draw)), set())
            except Exception:  # The block's trial says what is wrong with it.
                log.debug("PagedQuant could not rehearse a %s.", family.host, exc_info=True)
    return noted


def _traits(module: nn.Module) -> object:
    if not isinstance(module, Paged) or module.layer is None or module.layer.role != "linear":
        return type(module)
    return module.layer.shape, _plan_of(module.layer).form, _has_factors(module.layer)


def _plan_of(layer: PagedLayer) -> Any:
    return layer.plan(layer.model.dtype, matmul=True)


def _has_factors(layer: PagedLayer) -> bool:
    return bool(_plan_of(layer).rewrite) or "pre_quant_scale" in layer.weight.tensors


def _is_checked(layer: PagedLayer) -> bool:
    plan = _plan_of(layer)
    return bool(plan.rewrite and plan.arithmetic.allowance)


def _form_of(layer: PagedLayer) -> Form | None:
    form: Form | None = _plan_of(layer).form
    if form is None or not _has_factors(layer):
        return form
    return form._replace(factors=Factors(None, torch.ones(layer.shape[1], device="cpu")))
