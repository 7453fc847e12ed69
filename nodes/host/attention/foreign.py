"""Runs another node's override inside a fused block, without cutting the block where it need not be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ....runtime.fusing.placeholder import NO_ADDRESS
from ....runtime.fusing.recorder import thread
from .deferred import at_once

_READS = frozenset((Tensor.__getitem__, Tensor.__float__, Tensor.__int__, Tensor.item, Tensor.tolist))


class _ReadingSettings(TorchFunctionMode):
    """A sparse node reads the sigma to tell a dense step. As a break, that would make q, k and v whole.

    A tensor that waiting work uses is of another class, so a plain one can be read past the recorder.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _READS and type(args[0]) is Tensor and all(type(each) is int for each in args[1:]):
            with torch._C.DisableTorchFunction():
                return func(*args)
        return func(*args, **kwargs or {})


class Foreign:
    """For one try at a step."""

    def __init__(self, override: Callable[..., Tensor]) -> None:
        self._override, self._needs_memory = override, False

    def __call__(self, *args: Any, **keywords: Any) -> Tensor:
        if thread.recorder and not self._needs_memory:
            try:
                with _ReadingSettings():
                    return self._override(*args, **keywords)
            except RuntimeError as error:
                if NO_ADDRESS not in str(error):
                    raise
            # Its kernel has asked for an address without telling torch, before it could do anything.
            self._needs_memory = True
        with at_once(self._override):
            return self._override(*args, **keywords)
