"""The kernels that can stand in for the host's attention: our int8, comfy-kitchen's int8, and cuDNN."""

from __future__ import annotations

import logging
import math
import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ....quant.attention import Int8Attention, plan_attention
from ....quant.kernels.card import HOPPER, describe
from ....quant.ops import Unsupported
from ....runtime.attention_check import FEWEST_TOKENS, Operands
from ....runtime.out_of_memory import is_out_of_memory
from .calls import CallForm, full_mask

log = logging.getLogger("paged_quant")

#: A longer q or k goes a few heads at a time, so that a long clip's codes take little beside its floats.
WHOLE_BYTES = 256 << 20
#: cuDNN builds a kernel for each new shape, and a prompt of another length is one. An item with fewer
#: operations than this would not earn that back in a short run.
CUDNN_OPERATIONS = 10**11
#: The fewest queries and keys for cuDNN. Wan pads every prompt to this length, so one kernel serves them all.
CUDNN_TOKENS = 512

_KEYS_TO_BEAT_CUDNN = 8192
_SIXTEEN_BITS = (torch.bfloat16, torch.float16)
# By all that cuDNN was asked, so that one prompt's failure cannot change another's kernel.
_cudnn_failures: set[Hashable] = set()


def key_bias(mask: Tensor | None) -> Tensor | None:
    """A mask that is the same for every query and head, as our plans take it."""
    if (mask := full_mask(mask)) is None:
        return None
    keys = mask.reshape(len(mask), -1)
    return (
        torch.where(keys, 0.0, -math.inf).float() if keys.dtype is torch.bool else keys.float().contiguous()
    )


class Int8:
    """A plan of ours."""

    def __init__(self, plan: Int8Attention) -> None:
        self.plan: Int8Attention | None = plan
        self.name = plan.kernel

    def attend(self, operands: Operands) -> Tensor:
        assert self.plan is not None
        return self.plan(*operands[:3], operands.scale, key_bias(operands.mask))

    def run(self, operands: Operands) -> Tensor:
        """[items, queries, heads * head]"""
        if any(each.stride(3) != 1 for each in operands[:3]):
            q, k, v = (each.contiguous() for each in operands[:3])
            operands = operands._replace(q=q, k=k, v=v)
        return self._by_heads(operands) if goes_by_heads(operands) else self.attend(operands)

    def _by_heads(self, operands: Operands) -> Tensor:
        q, shared = operands.q, operands.k.shape[2]
        step = max(shared * WHOLE_BYTES // (3 * _item_bytes(operands)), 1)
        result = q.new_empty(q.shape).flatten(2)
        width = result.shape[2] // shared
        for start in range(0, shared, step):
            part = operands.of_heads(start, start + step)
            result[..., start * width : (start + step) * width] = self.attend(part)
        return result


def goes_by_heads(operands: Operands) -> bool:
    return _item_bytes(operands) > WHOLE_BYTES


def _item_bytes(operands: Operands) -> int:
    return max(operands.q[0].nbytes, operands.k[0].nbytes)


class KitchenInt8(Int8):
    def __init__(self, package: Any) -> None:
        self.plan, self.name, self._package = None, "int8 comfy-kitchen", package

    def attend(self, operands: Operands) -> Tensor:
        by_heads = (each.transpose(1, 2) for each in operands[:3])
        codes = self._package.prequantize_int8_attention(
            *by_heads, scale=operands.scale, attn_mask=operands.mask
        )
        result: Tensor = self._package.int8_attention_from_prequantized(codes)
        return result.transpose(1, 2).flatten(2)


def choose_int8(form: CallForm, device: torch.device, kernels: str) -> Int8:
    """Raises `Unsupported`, with our own kernel's reason."""
    if not form.low_precision:
        raise Unsupported("the model asks for full precision there")
    if min(form.queries, form.keys) < FEWEST_TOKENS:
        raise Unsupported(f"it has fewer than {FEWEST_TOKENS} queries or keys")
    if kernels == "kitchen" and (theirs := _kitchens(form, device)):
        return theirs
    try:
        if form.mask == "dense":
            raise Unsupported("its mask differs between queries or heads")
        return Int8(plan_attention(form.head, form.dtype, device, "torch" if kernels == "torch" else "auto"))
    except Unsupported:
        # Where cuDNN serves, it is the faster of the two as well as exact.
        if kernels != "torch" and not cudnn_gains(form, device) and (theirs := _kitchens(form, device)):
            return theirs
        raise


def _kitchens(form: CallForm, device: torch.device) -> Int8 | None:
    package: Any = sys.modules.get("comfy_kitchen")  # the host has imported it, if it works
    # It pads a head to one of these sizes, and much padding takes the gain away.
    fills_a_head = any(0.75 * size <= form.head <= size for size in (64, 128, 256))
    if not fills_a_head or form.dtype not in _SIXTEEN_BITS or not describe(device).is_cuda:
        return None
    is_there = hasattr(package, "prequantize_int8_attention") and package.registry.is_available("cuda")
    return KitchenInt8(package) if is_there and package.int8_attention_is_available(device) else None


def has_cudnn(device: torch.device) -> bool:
    """Only on Hopper does it beat the kernel that the host takes."""
    return describe(device).generation == HOPPER


def cudnn_gains(form: CallForm, device: torch.device) -> bool:
    """Given a mask, the host comes to cuDNN by itself."""
    is_long = min(form.queries, form.keys) >= CUDNN_TOKENS
    is_large = 4 * form.queries * form.keys * form.heads * form.head >= CUDNN_OPERATIONS
    is_plain = form.mask is None and form.dtype in _SIXTEEN_BITS and form.head in (64, 128)
    return is_long and is_large and is_plain and has_cudnn(device)


def cudnn_is_faster(form: CallForm, device: torch.device) -> bool:
    """Than int8, which on Hopper is bound by its softmax and gains only with wide heads and many keys."""
    return cudnn_gains(form, device) and (form.head < 128 or form.keys < _KEYS_TO_BEAT_CUDNN)


def cudnn(operands: Operands) -> Tensor | None:
    """[items, queries, heads * head], or None if it fails."""
    q, k, v = (each.transpose(1, 2) for each in operands[:3])
    asked = q.device, q.dtype, q.shape, k.shape, q.stride(), k.stride(), v.stride()
    if asked in _cudnn_failures:
        return None
    try:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            result = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, scale=operands.scale, enable_gqa=q.shape[1] != k.shape[1]
            )
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        _cudnn_failures.add(asked)
        log.warning(
            "PagedQuant leaves attention of shape %s to ComfyUI: cuDNN failed (%s).", list(q.shape), error
        )
        return None
    return result.transpose(1, 2).flatten(2)
