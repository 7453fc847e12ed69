"""The forms in which the host's models call attention."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import comfy.ldm.modules.attention as host
import torch
from torch import Tensor

from ....quant.attention import CallForm, Operands
from ....quant.ops import Unsupported
from ....runtime.fusing.placeholder import Placeholder

_POSITIONS = ("q", "k", "v", "heads", "mask", "attn_precision", "skip_reshape", "skip_output_reshape")
_PASSED_ON = ("attn_precision", "scale", "enable_gqa", "low_precision_attention", "transformer_options")
# A layer's own preference is found by its name, since the host drops it before it calls an override.
_KNOWN = frozenset((*_POSITIONS, *_PASSED_ON, "_inside_attn_wrapper", "preferred_attention"))
_OF_TENSORS = frozenset(_POSITIONS) - {"attn_precision"}
INT8, SOL = "comfy_kitchen_int8", "comfy_kitchen_sol"
_HOSTS_TAU, _LARGEST_TAU = 1.0, 1e6
_EXACT = ("pytorch", "flash", "xformers", "split", "sub_quad", "basic")


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", "attention")).removeprefix("attention_")


def is_exact(function: Callable[..., Any]) -> bool:
    return name_of(function) in _EXACT


def is_the_hosts(function: Callable[..., Any]) -> bool:
    return getattr(function, "__globals__", None) is vars(host)


def is_int8(function: Callable[..., Any]) -> bool:
    """The host's way to ask for int8. Sage's is a kernel of its own, which may be the faster."""
    return is_the_hosts(function) and name_of(function) == INT8


def tau_of(function: Callable[..., Any]) -> float | None:
    """If it is the host's way to ask for sparse attention, which comes with its settings bound."""
    plain = getattr(function, "func", function)
    return (
        tau_in(getattr(function, "keywords", {})) if is_the_hosts(plain) and name_of(plain) == SOL else None
    )


def tau_in(settings: Mapping[str, Any]) -> float | None:
    """None for settings of the host's sparse kernel that ours would not honour."""
    tau = settings.get("tau", _HOSTS_TAU)
    is_usable = type(tau) in (int, float) and abs(tau) <= _LARGEST_TAU
    return float(tau) if is_usable and settings.keys() <= {"attention", "tau"} else None


def is_the_hosts_default(function: Callable[..., Any]) -> bool:
    """Without a flag, the host takes an exact one of its own. Any other is someone's choice."""
    return is_the_hosts(function) and is_exact(function)


def form_of(
    q: Sequence[int], k: Sequence[int], dtype: torch.dtype, mask: Tensor | None, keywords: dict[str, Any]
) -> CallForm:
    """From the shapes [items, tokens, heads, head] and a mask from `full_mask`. Raises `Unsupported`."""
    if unknown := keywords.keys() - _KNOWN:
        raise Unsupported(f"the model gives it {min(unknown)}")
    if dtype is not torch.float32 and host.get_attn_precision(keywords.get("attn_precision"), dtype):
        raise Unsupported("its attention is upcast to f32")
    if 0 in (*q, *k) or q[0] != k[0] or q[3] != k[3] or q[2] % k[2]:
        raise Unsupported("its q, k and v are of unusual shapes")
    if mask is not None:
        fits = all(size in (1, full) for size, full in zip(mask.shape, (q[0], q[2], q[1]), strict=False))
        if not fits or mask.shape[3] != k[1]:
            raise Unsupported("its mask is of an unusual kind")
    kind = None if mask is None else "keys" if mask.shape[1:3] == (1, 1) else "dense"
    return CallForm(
        q[1], q[2], q[3], k[1], k[2], dtype, kind, keywords.get("low_precision_attention") is not False
    )


def full_mask(mask: Any) -> Tensor | None:
    """[items, heads, queries, keys], with 1 for each axis along which it only repeats."""
    if mask is None:
        return None
    usable = isinstance(mask, Tensor) and (mask.dtype is torch.bool or mask.is_floating_point())
    if not usable or not 2 <= mask.ndim <= 4 or mask.requires_grad:
        raise Unsupported("its mask is of an unusual kind")
    full: Tensor = mask[None, None] if mask.ndim == 2 else mask[:, None] if mask.ndim == 3 else mask
    return full[tuple(slice(None if stride else 1) for stride in full.stride()[:3])]


def out_of_containers(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """For code that takes tensors alone."""
    return *(each if isinstance(each, Tensor) else each.take() for each in args[:3]), *args[3:]


class Call:
    """One call, with q, k and v as tensors or in the host's containers. Raises `Unsupported`."""

    def __init__(
        self,
        function: Callable[..., Tensor],
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        repeats: int = 1,
    ) -> None:
        self.function, self._args, self._keywords, self._repeats = function, args, keywords, repeats
        named = self._named = dict(zip(_POSITIONS, args, strict=False), **keywords)
        if len(named) != len(args) + len(keywords) or not named.keys() >= set(_POSITIONS[:4]):
            raise Unsupported("the model calls it with other arguments")
        q, k, v, mask, *_ = operands = self.operands()
        # A placeholder holds no memory, and each of its views costs a call of the recorder.
        self.waiting = operands if type(q) is Placeholder else None
        if k.shape != v.shape or q.shape[2] != named["heads"]:
            raise Unsupported("its q, k and v are of unusual shapes")
        if not q.dtype == k.dtype == v.dtype or len({t.device for t in (q, k, v, mask) if t is not None}) > 1:
            raise Unsupported("its q, k and v differ in type or device")
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            raise Unsupported("it needs gradients")
        self.items, self.device = len(q), q.device
        self.options: dict[str, Any] = named.get("transformer_options") or {}
        self.form = form_of(q.shape, k.shape, q.dtype, mask, named)

    def operands(self) -> Operands:
        """Views, which are not kept here, so that the host's containers stay the only owners."""
        named = self._named
        q, k, v = (each if isinstance(each, Tensor) else each.peek() for each in map(named.get, "qkv"))  # type: ignore[union-attr]
        if {q.ndim, k.ndim, v.ndim} != {4 if named.get("skip_reshape") else 3}:
            raise Unsupported("its q, k and v are of unusual shapes")
        if q.ndim == 4:
            q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        else:
            head = q.shape[2] // named["heads"]
            if not head or any(each.shape[2] % head for each in (q, k, v)):
                raise Unsupported("its q, k and v are of unusual shapes")
            q, k, v = (torch.unflatten(each, 2, (-1, head)) for each in (q, k, v))
        return Operands(q, k, v, full_mask(named.get("mask")), named.get("scale"))

    def release(self) -> None:
        """Empties the host's containers, which the model may hold for a while yet."""
        for each in map(self._named.get, "qkv"):
            if not isinstance(each, Tensor):
                each.take()  # type: ignore[union-attr]

    def unrepeated(self, operands: Operands) -> Operands:
        """With one of each head of k and v, as a fused block gives them to the int8 kernel by itself."""
        return operands._replace(k=operands.k[:, :, :: self._repeats], v=operands.v[:, :, :: self._repeats])

    def settings(self) -> dict[str, Any]:
        """Its keywords, but for those that describe its tensors."""
        return {name: value for name, value in self._named.items() if name not in _OF_TENSORS}

    def on_host(self) -> Tensor:
        return self.function(*self._args, **self._keywords)

    def items_on_host(self, items: slice) -> Tensor:
        """[items, queries, heads * head]"""
        q, k, v, mask, *_ = self.operands().of_items(items)
        more = {name: value for name, value in self._named.items() if name in _PASSED_ON or name[0] == "_"}
        by_heads = (each.transpose(1, 2) for each in (q, k, v))
        return self.function(*by_heads, self.form.heads, mask=mask, skip_reshape=True, **more)

    def shaped(self, result: Tensor) -> Tensor:
        """From [items, queries, heads * head] to what the model asked for."""
        if self._named.get("skip_output_reshape"):
            return result.unflatten(2, (self.form.heads, -1)).transpose(1, 2)
        return result
