"""Turns the host's patches into side branches where they allow it, and into merges where they do not."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import comfy.lora
import torch
from torch import Tensor

from ...runtime import KroneckerBranch, LayerPatch, LowRankBranch

if TYPE_CHECKING:
    from .layers import Paged

log = logging.getLogger("paged_quant")

#: The host's (strength, adapter, strength of the model, slice, function).
HostPatch = tuple[Any, ...]
Branch = LowRankBranch | KroneckerBranch


def unchanged(tensor: Tensor, **_: Any) -> Tensor:
    return tensor


def _factors(adapter: Any) -> Sequence[Any]:
    """Only the host's own adapters are known to keep all that they read in `weights`."""
    return adapter.weights if type(adapter).__module__.startswith("comfy.weight_adapter.") else ()


@dataclass(frozen=True, eq=False)
class HostMerge:
    """What the host would do to this tensor: its patches, then its wrappers."""

    key: str
    patches: Sequence[HostPatch]
    wrappers: Sequence[Callable[[Tensor], Tensor]]
    base: Tensor

    @property
    def nbytes(self) -> int:
        return sum(f.nbytes for patch in self.patches for f in _factors(patch[1]) if isinstance(f, Tensor))

    def __call__(self, tensor: Tensor) -> Tensor:
        originals = {self.key: [(self.base, unchanged)]}
        tensor = comfy.lora.calculate_weight(self.patches, tensor, self.key, original_weights=originals)
        for wrapper in self.wrappers:
            tensor = wrapper(tensor)
        return tensor

    def to(self, device: torch.device) -> HostMerge:
        """Full diffs and merged models are as large as the weight, so they stay in RAM."""
        patches = []
        for strength, adapter, *rest in self.patches:
            if factors := _factors(adapter):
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
    # A LoRA at strength 0 must give the very bits of none. Only padding and "set" act regardless.
    acting = [patch for patch in patches if patch[0] or _branch(patch) is None]
    tensor = base() if acting or wrappers else None
    return None if tensor is None else HostMerge(key, acting, list(wrappers), tensor)


def layer_patch(module: Paged, weight: HostMerge | None, bias: HostMerge | None) -> LayerPatch | None:
    if weight is None and bias is None:
        return None
    bias_varies = bias is not None and bool(bias.wrappers)
    if weight is None:
        return LayerPatch(bias=bias, bias_varies=bias_varies)
    if module.role == "linear" and not weight.wrappers:
        branches = [_branch(patch) for patch in weight.patches]
        if all(branches):
            fitting = tuple(branch for branch in branches if branch and _fits(branch, weight))
            return LayerPatch(fitting, bias=bias, bias_varies=bias_varies)
    return LayerPatch(merge=weight, bias=bias, bias_varies=bias_varies, shape=weight.shape())


def _fits(branch: Branch, weight: HostMerge) -> bool:
    (a, b), (c, d) = branch.left.shape, branch.right.shape
    product = (a * c, b * d) if isinstance(branch, KroneckerBranch) else (a, d) if b == c else None
    rows, columns = weight.base.shape
    target = (len(range(rows)[branch.rows]), len(range(columns)[branch.columns]))
    if product != target:
        log.error(
            "PagedQuant: a LoRA's factors %s and %s do not fit %s %s, so it is left out there. "
            "Was it made for another model?",
            *([a, b], [c, d], weight.key, list(target)),
        )
    return product == target


def _branch(patch: HostPatch) -> Branch | None:
    strength, adapter, model_strength, offset, function, *_ = patch
    factors = _factors(adapter)
    if not factors or model_strength != 1.0 or function is not None:
        return None
    where = {}
    if offset is not None:
        dimension, start, length = offset
        where = {("rows", "columns")[dimension]: slice(start, start + length)}
    if adapter.name == "lora":
        up, down, alpha, *extras = factors  # mid, DoRA's scale, padding
        if all(extra is None for extra in extras) and up.ndim == down.ndim == 2:
            return LowRankBranch(up, down, strength * (1.0 if alpha is None else alpha / len(down)), **where)
    elif adapter.name == "lokr":
        left, right, alpha, left_a, left_b, right_a, right_b, *extras = factors  # Tucker core, DoRA's scale
        matrices = (left, right, left_a, left_b, right_a, right_b)
        if all(extra is None for extra in extras) and all(m is None or m.ndim == 2 for m in matrices):
            rank = len(right_b) if right is None else len(left_b) if left is None else None
            left = left_a.float() @ left_b.float() if left is None else left
            right = right_a.float() @ right_b.float() if right is None else right
            scale = strength * (alpha / rank if alpha is not None and rank else 1.0)
            return KroneckerBranch(left, right, scale, **where)
    return None
