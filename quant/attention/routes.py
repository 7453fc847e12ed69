"""The kernels of attention, in the registry that matmuls use. A method takes the place of a format there.

The methods are "int8", "sparse" and "exact". Where none of the last accepts, the caller has the host's.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..kernels import sparse_attention
from ..kernels.card import AMPERE, HOPPER, Card
from ..kernels.errors import Unsupported
from ..ops.registry import first_plan, register_layout_op
from .plan import NOT_SPARSE, Int8Attention, plan_for_card
from .request import AttentionPlan, AttentionRequest, CallForm, Operands

#: A longer q or k goes a few heads at a time, so that a long clip's codes take little beside its floats.
WHOLE_BYTES = 256 << 20
#: cuDNN builds a kernel for each new shape, and a prompt of another length is one. An item with fewer
#: operations than this would not earn that back in a short run.
CUDNN_OPERATIONS = 10**11
#: The fewest queries and keys for cuDNN. Wan pads every prompt to this length, so one kernel serves them all.
CUDNN_TOKENS = 512

_KEYS_TO_BEAT_CUDNN = 8192
_SIXTEEN_BITS = (torch.bfloat16, torch.float16)

Attend = Callable[[Operands], Tensor]


def route_attention(method: str, request: AttentionRequest) -> AttentionPlan:
    """Raises `Unsupported`, with the reason of the first kernel that has one."""
    refusals: list[str] = []
    plan: AttentionPlan | None = first_plan("attention", method, request, request.kernels, refusals)
    # Plain torch is no fallback here, as it is for a matmul, so a preferred family gives way to the others.
    if plan is None and request.kernels == "kitchen":
        plan = first_plan("attention", method, request, "native", refusals)
    if plan is None:
        raise Unsupported(refusals[0] if refusals else f"there is no {method} attention for it")
    return plan


@register_layout_op("attention", "int8", goes_first=lambda _: True)
def _ours(request: AttentionRequest) -> AttentionPlan | None:
    return None if request.card.device.type == "cpu" else _of_codes(request, "auto")


@register_layout_op("attention", "int8", family="torch")
def _twin(request: AttentionRequest) -> AttentionPlan | None:
    """On a GPU it is slower than exact attention, and runs only if it is asked for."""
    is_taken = request.card.device.type == "cpu" or request.kernels == "torch"
    return _of_codes(request, "torch") if is_taken else None


@register_layout_op("attention", "sparse", goes_first=lambda _: True)
def _ours_sparse(request: AttentionRequest) -> AttentionPlan | None:
    if plan := _as_sparse(request.form, _ours(request)):
        # If they cannot be built, the call is refused here, and so stays dense.
        sparse_attention.load(request.form.head, request.form.dtype, request.card)
    return plan


@register_layout_op("attention", "sparse", family="torch")
def _twin_sparse(request: AttentionRequest) -> AttentionPlan | None:
    return _as_sparse(request.form, _twin(request))


def _as_sparse(form: CallForm, plan: AttentionPlan | None) -> AttentionPlan | None:
    """The codes are the same. What makes a call sparse is the `sparsity` of its operands."""
    if plan is None:
        return None
    if form.mask or form.queries != form.keys:
        raise Unsupported(NOT_SPARSE)
    name = plan.name.replace("int8", "sparse")
    return dataclasses.replace(plan, kernel=name, name=name)


def _of_codes(request: AttentionRequest, kernels: str) -> AttentionPlan:
    if request.form.mask == "dense":
        raise Unsupported("its mask differs between queries or heads")
    codes = plan_for_card(request.form.head, request.form.dtype, request.card, kernels)
    attend = functools.partial(_in_parts, functools.partial(_attend_in_codes, codes))
    return AttentionPlan(kernel=codes.kernel, name=codes.kernel, attend=attend, codes=codes)


def _attend_in_codes(codes: Int8Attention, operands: Operands) -> Tensor:
    return codes(*operands[:3], operands.scale, key_bias(operands.mask), operands.sparsity)


def key_bias(mask: Tensor | None) -> Tensor | None:
    """A mask of four axes that is the same for every query and head, as our kernels take it."""
    if mask is None:
        return None
    keys = mask[:, 0, 0] if mask.stride(0) else mask[:1, 0, 0]
    return (
        torch.where(keys, 0.0, -math.inf).float() if keys.dtype is torch.bool else keys.float().contiguous()
    )


@register_layout_op("attention", "int8", family="kitchen")
def _kitchens(request: AttentionRequest) -> AttentionPlan | None:
    form, card = request.form, request.card
    package: Any = sys.modules.get("comfy_kitchen")  # the host has imported it, if it works
    # It pads a head to one of these sizes, and much padding takes the gain away.
    fills_a_head = any(0.75 * size <= form.head <= size for size in (64, 128, 256))
    # Its result has bf16's precision. An RTX 20 is in f32 for lack of that type, a later card by choice.
    takes_f32 = card.generation < AMPERE or request.is_wanted
    has_the_type = form.dtype in _SIXTEEN_BITS or (form.dtype is torch.float32 and takes_f32)
    # Where cuDNN serves, it is the faster of the two as well as exact.
    is_outrun = request.kernels != "kitchen" and _cudnn_gains(form, card)
    if not (card.is_cuda and fills_a_head and has_the_type) or is_outrun:
        return None
    is_there = hasattr(package, "prequantize_int8_attention") and package.registry.is_available("cuda")
    if not is_there or not package.int8_attention_is_available(card.device):
        return None

    def attend(operands: Operands) -> Tensor:
        by_heads = (each.transpose(1, 2) for each in operands[:3])
        codes = package.prequantize_int8_attention(*by_heads, scale=operands.scale, attn_mask=operands.mask)
        result: Tensor = package.int8_attention_from_prequantized(codes)
        return result.transpose(1, 2).flatten(2)

    name = "int8 comfy-kitchen"
    return AttentionPlan(kernel=name, name=name, attend=functools.partial(_in_parts, attend))


def _in_parts(attend: Attend, operands: Operands) -> Tensor:
    if any(each.stride(3) != 1 for each in operands[:3]):
        q, k, v = (each.contiguous() for each in operands[:3])
        operands = operands._replace(q=q, k=k, v=v)
    if not goes_by_heads(operands):
        return attend(operands)
    q, shared = operands.q, operands.k.shape[2]
    step = max(shared * WHOLE_BYTES // (3 * _item_bytes(operands)), 1)
    result = q.new_empty(q.shape).flatten(2)
    width = result.shape[2] // shared
    for start in range(0, shared, step):
        result[..., start * width : (start + step) * width] = attend(operands.of_heads(start, start + step))
    return result


def goes_by_heads(operands: Operands) -> bool:
    return _item_bytes(operands) > WHOLE_BYTES


def _item_bytes(operands: Operands) -> int:
    return max(operands.q[0].nbytes, operands.k[0].nbytes)


@register_layout_op("attention", "exact", family="torch")
def _cudnn(request: AttentionRequest) -> AttentionPlan | None:
    def attend(operands: Operands) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in operands[:3])
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            result = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, scale=operands.scale, enable_gqa=q.shape[1] != k.shape[1]
            )
        return result.transpose(1, 2).flatten(2)

    gains = _cudnn_gains(request.form, request.card)
    return AttentionPlan(kernel="cuDNN", name="cuDNN", attend=attend) if gains else None


def has_cudnn(card: Card) -> bool:
    """Only on Hopper does it beat the kernel that the host takes."""
    return card.generation == HOPPER


def _cudnn_gains(form: CallForm, card: Card) -> bool:
    """Given a mask, the host comes to cuDNN by itself."""
    is_long = min(form.queries, form.keys) >= CUDNN_TOKENS
    is_large = 4 * form.queries * form.keys * form.heads * form.head >= CUDNN_OPERATIONS
    is_plain = form.mask is None and form.dtype in _SIXTEEN_BITS and form.head in (64, 128)
    return is_long and is_large and is_plain and has_cudnn(card)


def cudnn_is_faster(form: CallForm, card: Card) -> bool:
    """Than int8, which on Hopper is bound by its softmax and gains only with wide heads and many keys."""
    return _cudnn_gains(form, card) and (form.head < 128 or form.keys < _KEYS_TO_BEAT_CUDNN)
