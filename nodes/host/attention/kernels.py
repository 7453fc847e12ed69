"""Asks the registry for a call's kernel, where one may stand in for the host's."""

from __future__ import annotations

import logging
from collections.abc import Hashable

from torch import Tensor

from ....quant.attention import AttentionPlan, AttentionRequest, Operands, route_attention
from ....quant.attention.routes import cudnn_is_faster
from ....quant.ops import Unsupported
from ....runtime.attention_check import FEWEST_TOKENS
from ....runtime.out_of_memory import is_out_of_memory

log = logging.getLogger("paged_quant")

# By all that the kernel was asked, so that one prompt's failure cannot change another's kernel.
_failures: set[Hashable] = set()


def choose_int8(request: AttentionRequest, forced: bool) -> AttentionPlan:
    """Raises `Unsupported`."""
    if not forced and cudnn_is_faster(request.form, request.card):
        raise Unsupported("cuDNN is faster at this size")
    return _in_eight_bits("int8", request)


def choose_sparse(request: AttentionRequest) -> AttentionPlan:
    """Raises `Unsupported`."""
    return _in_eight_bits("sparse", request)


def _in_eight_bits(method: str, request: AttentionRequest) -> AttentionPlan:
    form = request.form
    if not form.low_precision:
        raise Unsupported("the model asks for full precision there")
    if min(form.queries, form.keys) < FEWEST_TOKENS:
        raise Unsupported(f"it has fewer than {FEWEST_TOKENS} queries or keys")
    return route_attention(method, request)


def choose_exact(request: AttentionRequest) -> AttentionPlan | None:
    """None where the host's is as fast."""
    try:
        return route_attention("exact", request)
    except Unsupported:
        return None


def try_exact(plan: AttentionPlan, operands: Operands) -> Tensor | None:
    """[items, queries, heads * head], or None if it fails."""
    q, k, v = operands[:3]
    asked = plan.name, q.device, q.dtype, q.shape, k.shape, q.stride(), k.stride(), v.stride()
    if asked in _failures:
        return None
    try:
        return plan.attend(operands)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        _failures.add(asked)
        log.warning(
            "PagedQuant leaves attention of shape %s to ComfyUI: %s failed (%s).",
            *(list(q.shape), plan.name, error),
        )
        return None
