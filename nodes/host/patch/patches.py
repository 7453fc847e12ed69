"""Reads the host's patches: as side branches where they allow it, and as a merge by its own code."""

from __future__ import annotations

import contextlib
import copy
import logging
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import comfy.lora
import torch
from torch import Tensor

from ....runtime import KroneckerBranch, LowRankBranch
from ....runtime.out_of_memory import is_out_of_memory

log = logging.getLogger("paged_quant")

#: The host's (strength, adapter, strength of the model, slice, function).
HostPatch = tuple[Any, ...]
Branch = LowRankBranch | KroneckerBranch
AnyBranch = TypeVar("AnyBranch", LowRankBranch, KroneckerBranch)


def unchanged(tensor: Tensor, **_: Any) -> Tensor:
    return tensor


def factors_of(adapter: Any) -> Sequence[Any]:
    """Only the host's own adapters are known to keep all that they read in `weights`."""
    return adapter.weights if type(adapter).__module__.startswith("comfy.weight_adapter.") else ()


def tensors_of(patch: HostPatch) -> list[Tensor]:
    return [factor for factor in factors_of(patch[1]) if isinstance(factor, Tensor)]


@contextlib.contextmanager
def _shortages_raised() -> Iterator[None]:
    """The host's adapters log any error and leave the weight unpatched. A lack of memory must not end so.

    Their `except` calls nothing but the root logger. So a filter there raises the error again, for this
    thread alone.
    """
    thread = threading.get_ident()

    def check(_record: logging.LogRecord) -> bool:
        error = sys.exc_info()[1] if thread == threading.get_ident() else None
        if error is not None and error is not earlier and is_out_of_memory(error):
            raise error
        return True

    earlier = sys.exc_info()[1]
    logging.root.addFilter(check)
    try:
        yield
    finally:
        logging.root.removeFilter(check)


@dataclass(frozen=True, eq=False)
class HostMerge:
    """What the host would do to this tensor: its patches, then its wrappers."""

    key: str
    patches: Sequence[HostPatch]
    wrappers: Sequence[Callable[[Tensor], Tensor]]
    base: Tensor
    #: The host's code then copies the factors to the device on each call.
    waits_in_ram: bool = False

    @property
    def nbytes(self) -> int:
        return 0 if self.waits_in_ram else sum(f.nbytes for patch in self.patches for f in tensors_of(patch))

    def __call__(self, tensor: Tensor) -> Tensor:
        originals = {self.key: [(self.base, unchanged)]}
        with _shortages_raised():
            tensor = comfy.lora.calculate_weight(self.patches, tensor, self.key, original_weights=originals)
        for wrapper in self.wrappers:
            tensor = wrapper(tensor)
        return tensor

    def to(self, device: torch.device) -> HostMerge:
        """Full diffs and merged models are as large as the weight, so they stay in RAM."""
        if self.waits_in_ram:
            return self
        patches = []
        for strength, adapter, *rest in self.patches:
            if factors := factors_of(adapter):
                adapter = copy.copy(adapter)
                adapter.weights = tuple(f.to(device) if isinstance(f, Tensor) else f for f in factors)
            patches.append((strength, adapter, *rest))
        return replace(self, patches=patches)

    def is_same(self, other: HostMerge) -> bool:
        def identity(merge: HostMerge) -> list[Any]:
            patches = [(strength, id(adapter), *rest) for strength, adapter, *rest in merge.patches]
            return [patches, list(map(id, merge.wrappers))]

        return identity(self) == identity(other)

    def shape(self) -> tuple[int, ...]:
        return tuple(comfy.lora.calculate_shape(self.patches, self.base, self.key))


def merge_of(
    key: str, patches: Sequence[HostPatch], wrappers: Sequence[Any], base: Callable[[], Tensor | None]
) -> HostMerge | None:
    acting = [patch for patch in patches if not _is_idle(key, patch)]
    tensor = base() if acting or wrappers else None
    return None if tensor is None else _without_misfits(HostMerge(key, acting, list(wrappers), tensor))


def branch_of(patch: HostPatch, shape: Sequence[int]) -> Branch | None:
    """The patch as a side branch of a weight of this shape, if it is one."""
    return lora_of(patch, shape) or _fitting(_lokr(patch) if len(shape) == 2 else None, shape)


def lora_of(patch: HostPatch, shape: Sequence[int]) -> LowRankBranch | None:
    return _fitting(_lora(patch) if len(shape) == 2 or patch[3] is None else None, shape)


def _is_idle(key: str, patch: HostPatch) -> bool:
    """A patch at strength 0 must give the very bits of none. Only padding and "set" act regardless."""
    strength, adapter, model_strength, _, function, *_ = patch
    if strength or model_strength != 1.0 or function is not None:
        return False
    if factors_of(adapter):
        return adapter.calculate_shape(key) is None
    is_diff = type(adapter) is tuple and len(adapter) == 2 and adapter[0] == "diff" and len(adapter[1]) == 1
    return is_diff or isinstance(adapter, list)


def _without_misfits(merge: HostMerge) -> HostMerge:
    """Leaves out the LoRAs that were made for another shape, as the host would on each call."""
    shape = merge.base.shape
    if len(shape) != 2 or all(lora_of(patch, shape) or not _lora(patch) for patch in merge.patches):
        return merge
    if merge.shape() != shape:  # they may fit the padded weight
        return merge
    return replace(
        merge, patches=[patch for patch in merge.patches if not _is_misfit(merge.key, patch, shape)]
    )


def _is_misfit(key: str, patch: HostPatch, shape: Sequence[int]) -> bool:
    branch = _lora(patch)
    if branch is None or _fitting(branch, shape):
        return False
    log.error(
        "PagedQuant: a LoRA's factors %s and %s do not fit %s %s, so it is left out there. "
        "Was it made for another model?",
        *(list(branch.left.shape), list(branch.right.shape), key, list(shape)),
    )
    return True


def _fitting(branch: AnyBranch | None, shape: Sequence[int]) -> AnyBranch | None:
    if branch is None:
        return None
    (a, b), (c, d) = ((len(factor), math.prod(factor.shape[1:])) for factor in (branch.left, branch.right))
    product = (a * c, b * d) if isinstance(branch, KroneckerBranch) else (a, d) if b == c else None
    target = len(range(shape[0])[branch.rows]), len(range(math.prod(shape[1:]))[branch.columns])
    return branch if product == target else None


def _place(patch: HostPatch, name: str) -> dict[str, Any] | None:
    """The rows or columns that it adds to. None unless it is the host's adapter `name`, and only adds."""
    _, adapter, model_strength, offset, function, *_ = patch
    if not factors_of(adapter) or adapter.name != name or model_strength != 1.0 or function is not None:
        return None
    if offset is None:
        return {}
    dimension, start, length = offset
    return {("rows", "columns")[dimension]: slice(start, start + length)}


def _lora(patch: HostPatch) -> LowRankBranch | None:
    if (where := _place(patch, "lora")) is None:
        return None
    up, down, alpha, *extras = factors_of(patch[1])  # mid, DoRA's scale, padding
    if any(extra is not None for extra in extras) or min(up.ndim, down.ndim) < 2:
        return None
    return LowRankBranch(up, down, patch[0] * (1.0 if alpha is None else alpha / len(down)), **where)


def _lokr(patch: HostPatch) -> KroneckerBranch | None:
    if (where := _place(patch, "lokr")) is None:
        return None
    left, right, alpha, left_a, left_b, right_a, right_b, *extras = factors_of(patch[1])  # core, DoRA's scale
    matrices = (left, right, left_a, left_b, right_a, right_b)
    if any(extra is not None for extra in extras) or any(m is not None and m.ndim != 2 for m in matrices):
        return None
    rank = len(right_b) if right is None else len(left_b) if left is None else None
    left = left_a.float() @ left_b.float() if left is None else left
    right = right_a.float() @ right_b.float() if right is None else right
    return KroneckerBranch(
        left, right, patch[0] * (alpha / rank if alpha is not None and rank else 1.0), **where
    )
