"""Attention inside a fused block: noted when the block calls it, and served when its plan runs.

Only the host's own functions are put off. Another node's may do anything, so it runs at once.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import comfy.ldm.modules.attention as host
import torch
from torch import Tensor

from ....quant.attention import CallForm, Codes, Heads, Int8Attention, Operands, Sparsity, sampled_tokens
from ....quant.ops import Unsupported, passes
from ....runtime.attention_check import ExactInPieces
from ....runtime.fusing import products
from ....runtime.fusing.attention import Projected, Work
from ....runtime.fusing.recorder import thread
from .calls import Call, form_of, is_exact, is_the_hosts
from .checks import Pieces
from .wishes import Caller

# Two halves and their codes take as much as the whole.
_FEWEST_PIECES = 3
# From torch's function up to the host's that called it, through its wrapper and ours.
_MOST_FRAMES = 6
_NOBODY = Caller("")


class Server(Protocol):
    """The step's `Override`."""

    def caller_without_options(self) -> Caller | None: ...

    def serve(self, caller: Caller, call: Call) -> Tensor: ...

    def attend_directly(
        self, caller: Caller, form: CallForm, options: Mapping[str, Any], operands: Operands, parts: Projected
    ) -> Tensor | None: ...

    def attend_in_pieces(
        self, caller: Caller, form: CallForm, options: Mapping[str, Any], pieces: Pieces
    ) -> Tensor | None: ...

    def exact_in_pieces(
        self, caller: Caller, form: CallForm, options: Mapping[str, Any]
    ) -> Callable[[Call], Tensor] | None: ...


def at_once(cause: object) -> contextlib.AbstractContextManager[None]:
    return thread.recorder.paused(cause) if thread.recorder else contextlib.nullcontext()


def record(call: Call, server: Server | None = None, caller: Caller = _NOBODY) -> Tensor | None:
    """The call's placeholder, or None outside a fused block."""
    operands, call.waiting = call.waiting, None
    if thread.recorder is None or operands is None:
        return None
    settings = call.settings() | {"transformer_options": dict(call.options)}
    result = thread.recorder.attention(_Attending(call.function, settings, server, caller), *operands[:4])
    if result is None:
        return None
    call.release()
    return call.shaped(result)


def pass_on(function: Callable[..., Tensor], /, *args: Any, **keywords: Any) -> Tensor:
    """The override of a step whose attention is left to the host. It lets that be one entry of the trace."""
    if not torch.compiler.is_compiling() and thread.recorder and is_the_hosts(function):
        with contextlib.suppress(Unsupported):
            if (result := record(Call(function, args, keywords))) is not None:
                return result
    return function(*args, **keywords)


def record_sdpa(
    server: Server | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **settings: Any,
) -> Tensor | None:
    """For torch's own function, where a model that gives the host no options ends up."""
    # Whoever goes to torch directly may have chosen its kernel, in a way that would not last until later.
    if (frame := _hosts_frame()) is None:
        return None
    keywords, outer = frame.f_locals.get("kwargs", {}), frame.f_back
    while outer.f_globals is vars(host):
        outer = outer.f_back
    if not outer.f_globals.get("__name__", "").startswith("comfy."):
        server = None  # A pack that leaves the options out may want exact attention.
    if dropout_p or is_causal or query.ndim != 4 or (attn_mask is not None and attn_mask.ndim != 4):
        return None
    if "low_precision_attention" in keywords:
        settings["low_precision_attention"] = keywords["low_precision_attention"]
    settings |= {"skip_reshape": True, "skip_output_reshape": True, "_inside_attn_wrapper": True}
    try:
        call = Call(host.attention_pytorch, (query, key, value, query.shape[1], attn_mask), settings)
    except Unsupported:
        return None
    caller = server.caller_without_options() if server else None
    result = record(call, server, caller) if caller else record(call)
    # Torch's result is laid out as its queries are, and some models rely on that.
    return result.contiguous() if result is not None and query.is_contiguous() else result


def _hosts_frame() -> Any:
    """That of the host's `attention_pytorch`, if it is the caller."""
    frame: Any = sys._getframe(2)
    for _ in range(_MOST_FRAMES):
        if frame and frame.f_globals is vars(host) and frame.f_code.co_name == "attention_pytorch":
            return frame
        frame = frame and frame.f_back
    return None


@dataclass
class _Attending:
    function: Callable[..., Tensor]
    settings: dict[str, Any]
    server: Server | None
    caller: Caller

    def __call__(self, work: Work) -> Tensor:
        """A long clip's peak is here, so its int8 codes or its exact queries go in pieces."""
        settings, server, caller = self.settings, self.server, self.caller
        (items, tokens, heads, head), (_, keys, shared, _) = work.q_shape, work.k_shape
        form = form_of(
            work.q_shape, (items, keys, shared * work.repeats, head), work.dtype, work.mask, settings
        )
        options, scale = settings["transformer_options"], settings.get("scale")
        # Twice a row's result, so that the pieces are small beside the codes that they become.
        runs = products.runs_of_tokens(tokens, 2 * heads * head * work.dtype.itemsize)
        is_long = len(runs) >= _FEWEST_PIECES and work.row_bytes > 0 and scale is None
        if (
            is_long
            and server
            and (result := server.attend_in_pieces(caller, form, options, _Pieces(work))) is not None
        ):
            return result

        parts = work.whole()
        if is_long and (exact := self._exact_in_pieces(form)):
            return self._by_queries(parts, work, runs, exact)
        # The pass that makes the codes applies a rope only together with a norm.
        if server and all(each.norm or not each.rope for each in (*parts.queries, *parts.keys)):
            operands = Operands(*parts[:3], work.mask, scale)
            if (result := server.attend_directly(caller, form, options, operands, parts)) is not None:
                return result
        parts.turn()
        call = self._call(*_by_heads(parts, work.repeats), work)
        return server.serve(caller, call) if server else call.on_host()

    def _exact_in_pieces(self, form: CallForm) -> Callable[[Call], Tensor] | None:
        """A sparse kernel needs the queries' places, and an 8-bit one would round k and v for each piece."""
        if self.server:
            return self.server.exact_in_pieces(self.caller, form, self.settings["transformer_options"])
        return Call.on_host if is_exact(self.function) else None

    def _by_queries(
        self, parts: Projected, work: Work, runs: list[slice], exact: Callable[[Call], Tensor]
    ) -> Tensor:
        """Each piece's result takes the place of its queries."""
        parts.turn()
        (q, k, v), result = _by_heads(parts, work.repeats), parts.q.flatten(2)
        for rows in runs:
            result[:, rows] = exact(self._call(q[:, :, rows], k, v, work))
        return result

    def _call(self, q: Tensor, k: Tensor, v: Tensor, work: Work) -> Call:
        keywords = self.settings | {"mask": work.mask, "skip_reshape": True}
        return Call(self.function, (q, k, v, q.shape[1]), keywords, work.repeats)


def _by_heads(parts: Projected, repeats: int) -> tuple[Tensor, Tensor, Tensor]:
    """As [items, heads, tokens, head], with the heads of k and v repeated as the block had them."""
    q, k, v = parts[:3]
    if repeats > 1:
        k, v = (_repeated(each, repeats) for each in (k, v))
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _widened(values: Tensor) -> Tensor:
    """Torch copies strided heads an element at a time, so the elements are made as wide as they can be."""
    steps = (values.storage_offset(), values.shape[3], *values.stride()[:3])
    is_aligned = values.stride(3) == 1 and not any(step * values.itemsize % 16 for step in steps)
    return values.view(torch.complex128) if is_aligned else values


def _repeated(values: Tensor, repeats: int) -> Tensor:
    wide = _widened(values)
    return wide.unsqueeze(3).expand(-1, -1, -1, repeats, -1).contiguous().flatten(2, 3).view(values.dtype)


class _Pieces(NamedTuple):
    """Int8 attention in which only v is ever whole in floats, until its ranges are known."""

    work: Work

    def in_int8(self, plan: Int8Attention, sparsity: Sparsity | None, rows: Tensor) -> tuple[Tensor, Tensor]:
        exact = self._begin_exact(rows)
        return self._codes(plan, sparsity, exact).attend(), exact.rows

    def exact(self, rows: Tensor) -> Tensor:
        exact = self._begin_exact(rows)
        for run in self._runs():
            k, v = self.work.piece(run)[1:]
            exact.add(_turned(k), v[0])
            del k, v  # or the next piece would be made beside them
        return exact.rows

    def _begin_exact(self, rows: Tensor) -> ExactInPieces:
        return ExactInPieces(_turned(self.work.piece(rows.to(self.work.device))[0]))

    def _codes(self, plan: Int8Attention, sparsity: Sparsity | None, exact: ExactInPieces) -> Codes:
        work, tokens = self.work, self.work.q_shape[1]
        codes = plan.start(*work.piece(sampled_tokens(tokens))[:2], tokens, tokens, sparsity=sparsity)
        values = torch.empty(work.k_shape, dtype=work.dtype, device=work.device)
        for run in self._runs():
            q, k, v = work.piece(run)
            v = _widened(v)
            values.view(v.dtype)[:, run] = v
            codes.add_queries(q, run.start)
            codes.add_keys(k, run.start)
            exact.add(k.values[0], values[0, run])
            del q, k, v  # or the next piece would be made beside them
        codes.add_values(values)
        return codes

    def _runs(self) -> list[slice]:
        return products.runs_of_tokens(self.work.q_shape[1], self.work.row_bytes)


def _turned(part: Heads) -> Tensor:
    """[tokens, heads, head], after the norm and the rope, which are applied in place."""
    passes.turn_into(part, part.values)
    return part.values[0]
