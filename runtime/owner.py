"""What a layer knows of the model that it belongs to."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol

import torch

from .. import aimdo
from .budget import Surroundings
from .few_rows import FewRows
from .rewrites import Rewrites


class Owner(Protocol):
    """`PagedModel` is one, and describes each of these."""

    device: torch.device
    dtype: torch.dtype
    matmul: str
    kernels: str
    pager: aimdo.Pager
    surroundings: Surroundings
    rewrites: Rewrites
    few_rows: FewRows | None
    loaded: bool
    patches_vary: bool

    @property
    def stepping(self) -> bool: ...

    @property
    def capturing(self) -> bool: ...

    def forget_graphs(self) -> None: ...

    def step(self, *, estimate: int = 0, whole: bool) -> AbstractContextManager[None]: ...

    def stage(self) -> None: ...

    def expect_loops(self) -> None: ...

    def note_patch_change(self) -> None: ...

    def may_retry_layer(self, error: RuntimeError) -> bool: ...

    def relieve(self) -> None: ...
