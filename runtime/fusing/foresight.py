"""Compiles a plan's kernels side by side, so that its first run does not stop for each in turn."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...quant.errors import first_line
from ...quant.fusion import GATED_SUM, SUM, Form
from ...quant.kernels import builds, compiler
from ...quant.kernels.card import Card, describe
from ...quant.kernels.errors import Unsupported
from ...quant.kernels.passes import PrepareKind
from ...quant.ops import foresight
from ..attention_check import FEWEST_TOKENS
from . import heads
from .attention import Attention
from .frames.convolution import Convolution
from .frames.steps import FramePass, Statistics
from .operands import Source
from .products import Product
from .steps import Assemble, Pass, Step


@functools.cache
def obstacle(device: torch.device) -> str | None:
    """Why no pass can be compiled for this device."""
    card = describe(device)
    try:
        if card.is_cuda:
            compiler.require_target(card.target)
    except Unsupported as refusal:
        return first_line(refusal)
    return None


def compile_ahead(
    device: torch.device, int8_attention: bool, steps: Sequence[Step], given: Sequence[Any]
) -> None:
    card = describe(device)
    for source in sources_of(steps, given, card, int8_attention):
        builds.start(source, card)


def sources_of(
    steps: Sequence[Step], given: Sequence[Any], card: Card, int8_attention: bool
) -> Iterator[compiler.Source]:
    """In the order of their first use. A layer that fails its check takes a route that is not among them."""
    for step in steps:
        with contextlib.suppress(Unsupported):
            if isinstance(step, Product | Attention) and step.feeder:
                yield from _of_product(step.feeder, given, card)
            if isinstance(step, Product):
                yield from _of_product(step, given, card)
            elif isinstance(step, Pass):
                yield _kind_of(step.source).source()
            elif isinstance(step, Assemble):
                yield from (
                    heads.kind_of(values, turning).source() for _, values, turning in step.parts if turning
                )
            elif isinstance(step, Attention):
                yield from _of_attention(step, card, int8_attention)
            elif isinstance(step, Convolution):
                yield from step.kernels(given[step.layer.place])
            elif isinstance(step, FramePass | Statistics):
                yield from step.kernels()


def _kind_of(source: Source) -> PrepareKind:
    columns, lead = source.x.shape[2], source.lead.shape[2] if source.lead else 0
    operands = [(source.x.ref.node.dtype, 1, True)]
    for view, entries in source.others:
        _, rows, width = view.shape
        operands.append(
            (view.ref.node.dtype, columns // width, not entries and rows > 1 and width == columns)
        )
    return PrepareKind(source.formula, tuple(operands), source.cast or operands[0][0], columns + lead, lead)


def _of_product(step: Product, given: Sequence[Any], card: Card) -> Iterator[compiler.Source]:
    kind, layers = _kind_of(step.source), [given[node.detail.place] for node in step.linears]
    has_floats = not step.source.is_plain
    for layer in layers:
        plan = layer.plan(kind.dtype, matmul=True)
        # A rewritten layer is checked on some of its rows in floats.
        if has_floats and (layer.takes_floats(kind.dtype) or plan.rewrite):
            yield kind.source()
        if not layer.takes_floats(kind.dtype):
            form = Form(plan.form.codes, plan.form.group)
            both = has_floats and layer is layers[0] and any(each.takes_floats(kind.dtype) for each in layers)
            has_factors = bool(plan.rewrite) or "pre_quant_scale" in layer.weight.tensors
            yield kind._replace(form=form, floats=both, factors=has_factors).source()
            if layer.patch and layer.patch.loras:
                yield from foresight.sources_of_loras([plan.form], kind.dtype, card)
    if step.residual and layers[0].takes_floats(kind.dtype):
        result, (x, gate) = step.linears[0], step.residual
        if not gate and x.ref.layout.is_contiguous:  # Torch adds it.
            return
        operands = (result.dtype, 1, True), (result.dtype, 1, True)
        if gate:
            operands += ((result.dtype, 1, not gate.entries and gate.view.shape[1] > 1),)  # type: ignore[assignment]
        yield PrepareKind(GATED_SUM if gate else SUM, operands, result.dtype, result.shape[-1]).source()


def _of_attention(step: Attention, card: Card, in_int8: bool) -> Iterator[compiler.Source]:
    sides = [[heads.kind_of(side.values, turning) for turning in side.turnings] for side in (step.q, step.k)]
    yield from (kind.source() for side in sides for kind in side if kind.norm_span or kind.pairs)
    if in_int8 and step.q.values.shape[1] >= FEWEST_TOKENS <= step.k.values.shape[1]:
        yield from foresight.sources_of_int8_attention(sides[0][0], sides[1][0], card)
