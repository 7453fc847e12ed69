"""The tokens of one text: the host's own forward, made the same for each, and checked on the first."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ....quant.errors import first_line
from ....quant.ops import Unsupported
from ....runtime.out_of_memory import is_out_of_memory
from ....runtime.token_graphs import TokenGraphs
from .caches import Caches, mixers_of, recurrent_state
from .shadows import shadowed

#: The host's arguments, by name.
Call = dict[str, Any]
# Gemma 4's is gigabytes, so its rows are fetched outside the graph, from wherever they lie.
_TABLE = "embed_tokens_per_layer"
_CHANGING = {"embeds", "position_ids", "input_ids", "attention_mask", "past_key_values"}


class Tokens:
    def __init__(self, model: Any, forward: Callable[..., Any], graphs: TokenGraphs, first: Call) -> None:
        """Raises `Unsupported` before it has changed anything."""
        self._model, self._forward, self._first = model, forward, first
        self._mixers, self._state = mixers_of(model), recurrent_state(model, first["past_key_values"])
        self._graphs, self._norms = graphs, _ready_norms(model, first["embeds"])
        self._part = graphs.part(self._step, self._state)
        self._caches: Caches | None = None
        self._shapes: list[torch.Size] = []

    def first(self) -> tuple[Any, str | None]:
        """The host's result for the first token, and why the others cannot take our way, if so.

        Each block's attention is held against the host's, whose result goes on to the next block. So a deep
        model's rounding does not add up, and a small difference shows.
        """
        call, expected, pairs = self._first, list[Tensor](), list[tuple[Tensor, Tensor]]()
        inputs = tuple(map(torch.clone, self._inputs(call)))
        before = [each.clone() for each in self._state]

        def noted(y: Tensor) -> Tensor:
            expected.append(y.clone())
            return y

        def compared(y: Tensor) -> Tensor:
            pairs.append((y, expected[len(pairs)]))
            return pairs[-1][1]

        with self._after_each_mixer(noted):
            result = self._forward(**call)
        after = [each.clone() for each in self._state]
        try:
            self._caches = Caches(self._model, result[2], call.get("attention_mask"))
            self._shapes = [each.shape for each in inputs]
            _restore(self._state, before)
            with self._after_each_mixer(compared):
                self._part(*inputs)
            _check(pairs, len(expected))
        except (Unsupported, RuntimeError, TypeError, ValueError, AttributeError, LookupError) as error:
            if is_out_of_memory(error):
                raise
            return result, first_line(error).rstrip(".") or type(error).__name__
        finally:
            _restore(self._state, after)
        return result, None

    def next(self, call: Call) -> Any:
        """None if the call does not go on from the last."""
        assert self._caches is not None
        # A graph would go on with the first token's value of any other argument.
        others = (call.keys() | self._first.keys()) - _CHANGING
        if any(call.get(name) is not self._first.get(name) for name in others):
            return None
        if not self._caches.follow(call["past_key_values"]):
            return None
        inputs = self._inputs(call)
        if [each.shape for each in inputs] != self._shapes:
            return None
        past = self._caches.advance(call.get("attention_mask"))
        return *self._part(*inputs), None, past

    def _inputs(self, call: Call) -> tuple[Tensor, ...]:
        embeds, positions, ids = call["embeds"], call.get("position_ids"), call.get("input_ids")
        if positions is None:
            length = self._model.get_past_len(call["past_key_values"])
            positions = embeds.new_full((1, 1), length, dtype=torch.int64)
        table = self._model._modules.get(_TABLE)
        return (embeds, positions) if table is None or ids is None else (embeds, positions, table(ids))

    def _step(self, embeds: Tensor, positions: Tensor, rows: Tensor | None = None) -> tuple[Tensor]:
        assert self._caches is not None
        with contextlib.ExitStack() as stack:
            if rows is not None:
                stack.enter_context(shadowed(self._model, **{_TABLE: lambda _: rows}))
            for norm, weight in self._norms:
                stack.enter_context(shadowed(norm, weight=weight, add=False))
            past = stack.enter_context(self._caches.serving())
            own = {
                "embeds": embeds,
                "position_ids": positions,
                "attention_mask": None,
                "past_key_values": past,
            }
            return (self._forward(**self._first | own)[0],)

    @contextlib.contextmanager
    def _after_each_mixer(self, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
        def changed(forward: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
            y, *rest = forward(*args, **keywords)
            return change(y), *rest

        with contextlib.ExitStack() as stack:
            for mixer in self._mixers:
                stack.enter_context(shadowed(mixer, forward=functools.partial(changed, mixer.forward)))
            yield


def _ready_norms(model: Any, like: Tensor) -> list[tuple[Any, Tensor]]:
    """The weights that the host's norms would otherwise cast, or add one to, for every token."""
    norms = (each for each in model.modules() if isinstance(getattr(each, "add", None), bool))
    return [
        (norm, (norm.weight + 1.0 if norm.add else norm.weight).to(like))
        for norm in norms
        if norm.add or (norm.weight.dtype, norm.weight.device) != (like.dtype, like.device)
    ]


def _restore(state: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(state, values, strict=True):
        tensor.copy_(value)


def _check(pairs: list[tuple[Tensor, Tensor]], blocks: int) -> None:
    """The limit is the root of the type's step, since the host's attention rounds its logits."""
    ours, hosts = (torch.stack(side).flatten(1).float() for side in zip(*pairs, strict=True))
    limit = torch.finfo(pairs[0][0].dtype).eps ** 0.5
    if len(pairs) != blocks or not ((ours - hosts).norm(dim=1) <= limit * hosts.norm(dim=1)).all():
        raise Unsupported("a token with fixed shapes differs from ComfyUI's")
