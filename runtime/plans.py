"""Which kernel each layer of a model gets. It is chosen at load, while kernels may still be compiling."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from ..quant.kernels.launcher import Promises, promising
from .layer import PagedLayer

Result = TypeVar("Result")


class Plans:
    """One for each layer. `make_room` frees a little device memory."""

    def __init__(
        self, layers: Sequence[PagedLayer], dtype: torch.dtype, make_room: Callable[[], None]
    ) -> None:
        self._layers, self._dtype, self._make_room = layers, dtype, make_room
        self._plans: list[Any] = []
        #: The kernels that the plans count on, until they have been waited for.
        self._promises: Promises | None = None
        self._are_current = False
        #: The most that any layer's kernel needs beside its input and output.
        self.scratch_bytes = 0

    def __iter__(self) -> Iterator[Any]:
        return iter(self._plans)

    def make(self) -> None:
        """Waits for no compiler."""
        with promising() as promises:
            self._with_room(self._plan)
        self._are_current, self._promises = True, promises if promises.kernels else None

    def note_change(self) -> None:
        """Some layer has another weight now."""
        self._are_current = False

    def refresh(self) -> None:
        if not self._are_current:
            self.wait_for_kernels()
            self.make()

    def wait_for_kernels(self) -> None:
        """Before the plans are first used. Those that counted on a kernel that has failed are made again."""
        if self._promises is None:
            return
        if not self._with_room(self._promises.keep):
            for layer in self._layers:
                layer.unstage(forget_plans=True)
            self._with_room(self._plan)
        self._promises = None

    def clear(self) -> None:
        self._plans = []

    def _plan(self) -> None:
        self._plans = [layer.plan(self._dtype) for layer in self._layers]
        self.scratch_bytes = max((plan.scratch_bytes for plan in self._plans), default=0)

    def _with_room(self, load: Callable[[], Result]) -> Result:
        """Loading a kernel takes device memory, of which other models may have left none."""
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            return load()
        self._make_room()
        return load()
