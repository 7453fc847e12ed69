"""Finds the tokens among the calls of an encoder's language models. The host's loop and sampler stay."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import comfy.cli_args
import torch
from comfy.ops import run_every_op
from torch import Tensor, nn

from ....quant.ops import Unsupported
from ....runtime import PagedModel
from ....runtime.token_graphs import TokenGraphs, TokenPart
from ..layers import Paged
from ..step.repeats import foreign_code, is_known
from .shadows import shadowed
from .tokens import Call, Tokens

# A host that takes tokens back, or goes through several at once, would have each new start checked.
_MOST_STARTS = 4
_VOCABULARIES = "embed_tokens", "lm_head"


def language_models(encoder: nn.Module) -> list[Any]:
    return [each for each in encoder.modules() if hasattr(type(each), "get_past_len") and each is not encoder]


@contextlib.contextmanager
def generating(encoder: Any, models: list[Any], paged: PagedModel) -> Iterator[None]:
    """Around a step of the encoder, which may or may not generate."""
    models = [model for model in models if not isinstance(getattr(model.forward, "__self__", None), _Writer)]
    is_off = getattr(comfy.cli_args.args, "disable_cuda_graphs", False)
    with contextlib.ExitStack() as stack:
        if models:
            graphs = TokenGraphs(paged, "ComfyUI was started with --disable-cuda-graphs" if is_off else None)
            stack.callback(graphs.close)
        for model in models:
            # The host's own graphs and prefetching serve only its own layers.
            switches = {"graph_dynamic_vbar_blocks": False, "prefetch_dynamic_vbars": False}
            writer = _Writer(model, graphs)
            stack.enter_context(shadowed(model, forward=writer.forward, **switches))
            if hasattr(encoder, "_depth_codes"):
                codes = functools.partial(writer.depth_codes, encoder._depth_codes)
                stack.enter_context(shadowed(encoder, _depth_codes=codes))
        yield


class _Writer:
    """One language model, for the length of a step."""

    def __init__(self, model: Any, graphs: TokenGraphs) -> None:
        self._model, self._forward, self._graphs = model, model.forward, graphs
        self._tokens: Tokens | None = None
        self._depths: dict[Hashable, TokenPart] = {}
        self._starts = 0

    @functools.cached_property
    def _names(self) -> list[str]:
        return list(inspect.signature(self._forward).parameters)

    @functools.cached_property
    def _may_replay(self) -> bool:
        """A graph would pass over another pack's code. The vocabulary is outside it."""
        parts = [part for name, part in self._model.named_children() if not name.startswith(_VOCABULARIES)]
        foreign = foreign_code(parts)
        if foreign or not is_known(self._forward):
            self._graphs.give_up(foreign or "another pack has changed its forward")
            return False
        # Some patches wait for the GPU. In a capture that fails, and the host would go on without them.
        layers = (each for part in parts for each in part.modules() if isinstance(each, Paged) and each.layer)
        if patched := next(
            (each for each in layers if each._layer().merges_patch or not each._is_ours()), None
        ):
            self._graphs.give_up(f"{patched._layer().name} is patched or cast on every call")
        return True

    def forward(self, *args: Any, **keywords: Any) -> Any:
        if keywords.get("past_key_values") is None or not self._may_replay:
            return self._forward(*args, **keywords)
        call = dict(zip(self._names, args, strict=False)) | keywords
        if not len(call["past_key_values"]) or not self._model.get_past_len(call["past_key_values"]):
            self._end_text()  # This is a prompt.
            self._starts = 0
            return self._forward(*args, **keywords)
        run_every_op()  # it raises for an interrupt, and a replayed token calls no layer
        if self._tokens and self._is_a_token(call) and (result := self._tokens.next(call)):
            return result
        return self._start(call)

    def depth_codes(self, codes: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """MiniMax Music's second model, which samples seven more codes for each frame."""
        count = next((place for place, each in enumerate(args) if not isinstance(each, Tensor)), len(args))
        inputs, rest = args[:count], args[count:]
        if keywords or not self._may_replay or any(isinstance(each, Tensor) for each in rest):
            return codes(*args, **keywords)
        if rest not in self._depths:
            generator = next((each for each in rest if isinstance(each, torch.Generator)), None)
            self._depths[rest] = self._graphs.part(lambda *own: codes(*own, *rest), generator=generator)
        return self._depths[rest](*inputs)

    def _is_a_token(self, call: Call) -> bool:
        embeds = call.get("embeds")
        return (
            embeds is not None
            and embeds.shape[1] == 1
            and not embeds.requires_grad
            and embeds.device == self._graphs.model.device
            and call.get("intermediate_output") is None
            and call.get("deepstack_embeds") is None
        )

    def _start(self, call: Call) -> Any:
        if self._tokens:
            self._end_text()
        self._starts += 1
        if self._starts > _MOST_STARTS:
            self._step_aside("its tokens do not follow each other in the usual way")
        if not self._may_replay or not self._is_a_token(call):
            return self._forward(**call)
        try:
            tokens = Tokens(self._model, self._forward, self._graphs, call)
        except Unsupported as refusal:
            self._step_aside(str(refusal))
            return self._forward(**call)
        result, problem = tokens.first()
        if problem:
            self._step_aside(problem)
        else:
            self._tokens = tokens
        return result

    def _step_aside(self, reason: str) -> None:
        self._may_replay = False
        self._graphs.give_up(reason)

    def _end_text(self) -> None:
        self._tokens = None
        self._depths.clear()
        self._graphs.end_text()
