"""Replays a step as a CUDA graph, copies included. It can, because a VBAR's addresses never change."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from .. import aimdo
from ..quant.collector import collector_paused
from ..quant.errors import first_line
from .budget import Surroundings
from .capture import capture, drop
from .rewrites import Rewrites

log = logging.getLogger("paged_quant")

# A positive and a negative prompt of different lengths need a graph each. There is room for two such pairs.
_MOST_GRAPHS = 4
_MOST_IDLE_CAPTURES = 8


class _Stepper(Protocol):
    """The model whose steps are replayed."""

    name: str
    device: torch.device
    pager: aimdo.Pager
    surroundings: Surroundings
    rewrites: Rewrites

    @property
    def has_foreign_activations(self) -> bool: ...


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    #: The captured call's arguments. Holding them also keeps the ids in the key from being reused.
    leaves: list[Any]
    output: Tensor

    def replay(self, leaves: list[Any]) -> Tensor:
        for static, leaf in zip(self.leaves, leaves, strict=True):
            if _on_gpu(leaf):
                static.copy_(leaf)
        self.graph.replay()
        return self.output.clone()


def _on_gpu(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_cuda


def _fingerprint(leaf: Any) -> Hashable:
    """A graph can be fed new tensors on the GPU. Everything else was read when it was captured."""
    if _on_gpu(leaf):
        return leaf.shape, leaf.stride(), leaf.dtype
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    if leaf is None or isinstance(leaf, str | int | float | torch.dtype | torch.device):
        return repr(leaf)
    return id(leaf)


class Replayer:
    def __init__(self, model: _Stepper) -> None:
        self._model = model
        self.enabled = False
        self.capturing = False
        self.resets = 0
        self.graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()
        self._address_version = -1
        self._stream: torch.cuda.Stream | None = None
        self._launched: Any = None
        self._refusal: str | None = None
        self._replays = 0
        self._captures = 0
        self._idle_captures = 0

    def enable(self, enabled: bool) -> None:
        """Also gives a step that could not be captured another chance."""
        self.reset()
        self.enabled, self._refusal, self._idle_captures = enabled, None, 0

    def reset(self) -> None:
        """Forgets every graph. Call it when anything that a step reads has moved or changed."""
        self._seen.clear()
        self.resets += 1
        if self.graphs:
            drop((captured.graph for captured in self.graphs.values()), self._model.device)
            self.graphs.clear()
            torch.cuda.empty_cache()

    def reserve(self, activations: int) -> int:
        """The memory to leave for a graph, which has activations of its own."""
        return activations * 3 // 2 if self.enabled and not self._refusal else 0

    def describe(self) -> dict[str, Any] | None:
        if not self.enabled:
            return None
        return {"replays": self._replays, "captures": self._captures, "disabled": self._refusal}

    def call(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """In a step: `function(*args, **kwargs)`, from a graph once the same call has come twice."""
        pager = self._model.pager
        if self.enabled and not self._refusal:
            if self._model.device.type != "cuda":
                self._refuse("it needs a CUDA device")
            elif self._model.has_foreign_activations:
                self._refuse(
                    "ComfyUI records this model's allocations; start it with --disable-comfy-compiler"
                )
        if not self.enabled or self._refusal:
            return function(*args, **kwargs)
        if self._address_version != pager.address_version:
            self._address_version = pager.address_version
            if self.graphs:
                self.reset()

        leaves, structure = tree_flatten((args, kwargs))
        verdicts = self._model.rewrites.state
        key = (str(structure), verdicts, *map(_fingerprint, leaves))
        if key in self.graphs:
            self._replays, self._idle_captures = self._replays + 1, 0
            with pager.graphs.replayed():
                output = self.graphs[key].replay(leaves)
            self._keep_pace()
            return output
        if key not in self._seen or not pager.graphs.can_capture():
            if len(self._seen) > 16 * _MOST_GRAPHS:
                self._seen.clear()
            output = function(*args, **kwargs)
            if self._model.rewrites.state == verdicts:  # a graph would leave out the checks
                self._seen.add(key)
            return output

        def call_with(values: list[Any]) -> Tensor:
            own_args, own_kwargs = tree_unflatten(values, structure)
            return function(*own_args, **own_kwargs)

        if len(self.graphs) >= _MOST_GRAPHS:
            self.reset()
        return self._capture_and_check(key, call_with, leaves)

    def _keep_pace(self) -> None:
        """Stays at most one step ahead of the GPU, or progress would lie and an interrupt would wait."""
        previous = self._launched
        self._launched = torch.cuda.current_stream(self._model.device).record_event()
        if previous is not None:
            previous.synchronize()

    def _capture_and_check(
        self, key: Hashable, call: Callable[[list[Any]], Tensor], leaves: list[Any]
    ) -> Tensor:
        pager, main = self._model.pager, torch.cuda.current_stream(self._model.device)
        static = [leaf.clone() if _on_gpu(leaf) else leaf for leaf in leaves]
        side = self._stream = self._stream or torch.cuda.Stream(self._model.device)
        # The eager step runs on the capture's stream too, so that libraries set up their workspaces for it
        # now, outside the graph.
        side.wait_stream(main)
        torch.cuda.empty_cache()
        try:
            with torch.cuda.stream(side):
                expected = call(static)
                self._captures, self._idle_captures = self._captures + 1, self._idle_captures + 1
                captured = _Graph(torch.cuda.CUDAGraph(), static, torch.empty_like(expected))
                with pager.graphs.replayed(), collector_paused():
                    problem = self._record(captured, call)
                    if not problem and not torch.equal(captured.replay(leaves), expected):
                        problem = "a replayed step differed from the eager one"
        finally:
            main.wait_stream(side)
        self.graphs[key] = captured
        if problem or self._idle_captures >= _MOST_IDLE_CAPTURES:
            self._refuse(problem or "the steps keep changing")
        return expected

    def _record(self, captured: _Graph, call: Callable[[list[Any]], Tensor]) -> str | None:
        """Says what went wrong, if anything did."""
        # Graphs run one after another and keep nothing, so they can share their memory.
        pool = next((other.graph.pool() for other in self.graphs.values()), None)
        self.capturing = True
        try:
            with capture(captured.graph, pool), self._model.pager.graphs.captured():
                captured.output.copy_(call(captured.leaves))
        except RuntimeError as error:
            self._model.surroundings.before_retry()
            return f"the step cannot be captured ({first_line(error)})"
        finally:
            self.capturing = False
        return None

    def _refuse(self, reason: str) -> None:
        log.warning("PagedQuant: %s runs without replay: %s.", self._model.name, reason)
        self._refusal = reason
        self.reset()
