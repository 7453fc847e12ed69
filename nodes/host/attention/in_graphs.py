"""Attention as one operation in a graph of torch.compile's, which the step's override then serves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import comfy.ldm.modules.attention as host
import torch
from torch import Tensor

from ....runtime.graph_ops import UNCAPTURED, owner_of, step, traced
from .callers import latest

# ComfyUI's node has torch check nothing in the options, so no part of them may be compiled in.
_options: ContextVar[dict[str, Any] | None] = ContextVar("options", default=None)


@contextlib.contextmanager
def serving(options: dict[str, Any]) -> Iterator[None]:
    token, was_serving = _options.set(options), step.serves_attention
    step.serves_attention = True
    try:
        yield
    finally:
        _options.reset(token)
        step.serves_attention = was_serving


def trace(function: Callable[..., Tensor], /, *args: Any, **keywords: Any) -> Tensor | None:
    """None for any but a plain call of the host's usual function. It is to be compiled as it is."""
    is_usual = function is host.optimized_attention or function is getattr(
        host.optimized_attention, "__wrapped__", None
    )
    return _plain_call(*args, **keywords) if is_usual else None


def _plain_call(
    q: Any,
    k: Any,
    v: Any,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: Any = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    transformer_options: Any = None,
    preferred_attention: Any = None,
    _inside_attn_wrapper: bool = True,
    **others: Any,
) -> Tensor | None:
    if others or attn_precision is not None:
        return None
    q, k, v = (each if isinstance(each, Tensor) else each.take() for each in (q, k, v))
    result: Tensor = _attention(q, k, v, mask, heads, skip_reshape, traced.key)
    return result.unflatten(2, (heads, -1)).transpose(1, 2) if skip_output_reshape else result


@torch.library.custom_op("paged_quant::attention", mutates_args=(), **UNCAPTURED)  # type: ignore[call-overload, untyped-decorator]
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    heads: int,
    by_heads: bool,
    key: Tensor,
) -> Tensor:
    keywords = {"mask": mask, "skip_reshape": by_heads, "transformer_options": _options.get() or {}}
    # The compiler may have reordered the layers, so the one that the code had before this is named.
    latest.name = getattr(owner_of(key), "part", "")
    result: Tensor = host.optimized_attention(q, k, v, heads, **keywords)
    return result.contiguous()


@_attention.register_fake  # type: ignore[untyped-decorator]
def _(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, heads: int, by_heads: bool, _: Tensor) -> Tensor:
    return q.new_empty((len(q), q.shape[2], heads * q.shape[3]) if by_heads else q.shape)
