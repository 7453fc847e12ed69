"""Replays the work of each generated token as CUDA graphs, copies included.

A whole text is one step of its model, so no page moves under a graph, and none outlives the text.
"""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..quant.collector import collector_paused
from ..quant.errors import first_line
from .capture import capture, drop
from .few_rows import FewRows, Siblings
from .model import PagedModel

log = logging.getLogger("paged_quant")

Tensors = tuple[Tensor, ...]


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    outputs: Tensors
    #: What its addresses depend on.
    version: Hashable
    streams: bool


class TokenGraphs:
    """Those of one step. Closing it gives the model back its usual ways."""

    def __init__(self, model: PagedModel, obstacle: str | None = None) -> None:
        """With an `obstacle`, the same work runs without graphs."""
        self.model = model
        self.obstacle = obstacle if model.device.type == "cuda" else "it needs a CUDA device"
        self.replays = self.captures = 0
        #: The latest part that streamed from a graph. What is used after it is expected after it again.
        self.last_streamed: TokenPart | None = None
        self._parts: list[TokenPart] = []
        self._is_used = self.wanted_to_capture = False

    def part(
        self,
        function: Callable[..., Tensors],
        state: Sequence[Tensor] = (),
        generator: torch.Generator | None = None,
    ) -> TokenPart:
        """`function` takes tensors of fixed shapes on the device, and may use them up.

        `state` is what it changes otherwise when it runs twice on the same inputs.
        """
        self.model.few_rows = self.model.few_rows or FewRows(self.model.pager.is_resident)
        self._parts.append(TokenPart(self, function, state, generator))
        self._is_used = True
        return self._parts[-1]

    def give_up(self, reason: str) -> None:
        log.warning("PagedQuant: %s generates without replay: %s.", self.model.name, reason)
        self.obstacle, self._is_used = reason, True
        self.forget()

    def forget(self) -> None:
        for part in self._parts:
            part.forget()
        self.last_streamed = None
        self.model.pager.course.end_detour()

    def end_text(self) -> None:
        """No part is used again."""
        self.model.few_rows = None
        self.forget()
        while self._parts:
            self._parts.pop().close()

    def close(self) -> None:
        self.end_text()
        if self._is_used:
            reason = self.obstacle
            if not reason and not self.replays and self.wanted_to_capture:
                reason = "its streamed layers are not all in locked RAM"
            self.model.token_report = {"replays": self.replays, "captures": self.captures, "disabled": reason}


class TokenPart:
    """Runs as it is the first time, and from a graph as soon as one can be recorded."""

    def __init__(
        self,
        graphs: TokenGraphs,
        function: Callable[..., Tensors],
        state: Sequence[Tensor],
        generator: torch.Generator | None,
    ) -> None:
        self._graphs, self._model, self._function = graphs, graphs.model, function
        self._state, self._generator = state, generator
        self._siblings: Siblings = {}
        self._blocks: list[int] = []
        self._following: list[int] = []
        self._like_outputs: Tensors | None = None
        self._recording: _Recording | None = None

    def __call__(self, *inputs: Tensor) -> Tensors:
        graphs = self._graphs
        if self._like_outputs is None:
            return self._observe(inputs)
        if self._recording and self._recording.version != self._version():
            graphs.forget()
        if not self._recording and not graphs.obstacle:
            graphs.wanted_to_capture = True
            if self._model.pager.graphs.can_capture(self._blocks):
                with collector_paused():
                    self._record(inputs, self._like_outputs)
                    if self._recording:
                        return self._replay(self._recording, inputs)
        return self._replay(self._recording, inputs) if self._recording else self._function(*inputs)

    def forget(self) -> None:
        if self._recording:
            drop([self._recording.graph], self._model.device)
        self._recording = None

    def close(self) -> None:
        """Its function's owner holds it. That cycle would keep the text's cache on the card."""
        del self._function, self._state

    def _version(self) -> Hashable:
        return self._model.pager.address_version, self._model.replayer.resets

    def _observe(self, inputs: Tensors) -> Tensors:
        pager, few_rows = self._model.pager, self._model.few_rows
        assert few_rows is not None
        start = len(pager.course.trace)
        with few_rows.observing(self._siblings):
            self._like_outputs = self._function(*inputs)
        self._blocks = list(pager.course.trace[start:])
        return self._like_outputs

    def _replay(self, recording: _Recording, inputs: Tensors) -> Tensors:
        graphs, pager = self._graphs, self._model.pager
        for static, given in zip(recording.inputs, inputs, strict=True):
            static.copy_(given)
        if recording.streams:
            if graphs.last_streamed:
                graphs.last_streamed._following = list(pager.course.trace)
            pager.graphs.replay_part(self._blocks, recording.graph.replay, self._following)
            graphs.last_streamed = self
        else:
            recording.graph.replay()
        graphs.replays += 1
        return tuple(output.clone() for output in recording.outputs)

    def _record(self, inputs: Tensors, like_outputs: Tensors) -> None:
        model, graphs, generator = self._model, self._graphs, self._generator
        assert model.few_rows is not None
        static, outputs = (tuple(map(torch.clone, each)) for each in (inputs, like_outputs))
        streams = not all(map(model.pager.is_resident, self._blocks))
        self._recording = _Recording(torch.cuda.CUDAGraph(), static, outputs, self._version(), streams)
        # What was recorded before a failure has to run once.
        saved, seed = [each.clone() for each in self._state], generator.get_state() if generator else None
        if generator:
            self._recording.graph.register_generator_state(generator)
        graphs.captures, graphs.last_streamed = graphs.captures + 1, None
        recording = self._capture(self._recording.graph)
        try:
            with (
                model.pager.graphs.captured_part(self._blocks, recording),
                model.few_rows.sharing(self._siblings),
            ):
                for output, result in zip(outputs, self._function(*static), strict=True):
                    output.copy_(result)
                del result
        except RuntimeError as error:
            problem = first_line(error)
        else:
            return
        graphs.give_up(f"a token cannot be captured ({problem})")
        for each, before in zip(self._state, saved, strict=True):
            each.copy_(before)
        if generator and seed is not None:
            generator.set_state(seed)

    @contextlib.contextmanager
    def _capture(self, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        device, replayer = self._model.device, self._model.replayer
        main = torch.cuda.current_stream(device)
        stream = _side_stream(device) if main == torch.cuda.default_stream(device) else main
        stream.wait_stream(main)
        try:
            with torch.cuda.stream(stream):
                # cuBLAS makes a workspace at its first call on a stream, and keeps it beyond any graph.
                square = torch.zeros(16, 16, dtype=torch.float32, device=device)
                torch.addmm(square[0], square @ square, square)
                replayer.capturing = True
                with capture(graph):
                    yield
        finally:
            replayer.capturing = False
            main.wait_stream(stream)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured."""
    return torch.cuda.Stream(device)
