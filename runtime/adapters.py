"""Changes to a layer: side branches and scales, another weight in its place, or a merge on each call."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from ..quant import PackedWeight


@dataclass(frozen=True, eq=False)
class _Branch:
    """Adds `scale` times a product of two factors to the weight's `rows` and `columns`."""

    left: Tensor
    right: Tensor
    scale: float
    rows: slice = field(default_factory=lambda: slice(None))
    columns: slice = field(default_factory=lambda: slice(None))


@dataclass(frozen=True, eq=False)
class LowRankBranch(_Branch):
    """A LoRA: `left @ right`, its up and down projections. A convolution's are flattened to matrices."""

    #: A DoRA's f32 factors for the product's rows and columns. They are multiplied in on the device.
    row_gains: Tensor | None = None
    column_gains: Tensor | None = None
    #: The factors come and go with the layer's weight, and do not wait on the device. The bits are the same.
    is_paged: bool = False

    def paged(self) -> LowRankBranch:
        """The same, but paged, if its bytes can go to the device as they lie in RAM."""
        halves = self.left, self.right
        can_be = all(type(half) is Tensor and half.is_cpu and half.is_contiguous() for half in halves)
        return replace(self, is_paged=can_be)

    def up(self, device: torch.device) -> Tensor:
        """`left` with its gains, as an f32 matrix. `down` is the same for `right`."""
        left = self.left.to(device).flatten(1).float()
        return left if self.row_gains is None else left * self.row_gains.to(device).unsqueeze(1)

    def down(self, device: torch.device) -> Tensor:
        right = self.right.to(device).flatten(1).float()
        return right if self.column_gains is None else right * self.column_gains.to(device)


class KroneckerBranch(_Branch):
    """A LoKr: `kron(left, right)`, applied without ever being formed."""


class Merge(Protocol):
    """Any change to a float weight or bias."""

    @property
    def nbytes(self) -> int:
        """What `to` puts on a device."""

    def __call__(self, tensor: Tensor) -> Tensor:
        """May change its argument, which is f32."""

    def to(self, device: torch.device) -> Merge: ...


@dataclass(frozen=True, eq=False)
class LayerPatch:
    """The weight becomes `row_scales * weight * column_scales + branches`, or what `merge` makes of it."""

    branches: tuple[LowRankBranch | KroneckerBranch, ...] = ()
    merge: Merge | None = None
    bias: Merge | None = None
    #: The bias is changed afresh on every call, rather than once.
    bias_varies: bool = False
    #: The merged weight's shape, if the merge pads it.
    shape: tuple[int, ...] | None = None
    #: In the place of the layer's own. Those of its large tensors that are new are paged like a file's.
    weight: PackedWeight | None = None
    #: f32 vectors, for a linear layer.
    row_scales: Tensor | None = None
    column_scales: Tensor | None = None
    #: The same change for any other weight, if `weight` or the scales were computed from the layer's own.
    origin: Merge | None = None
    #: They stay paged, unused, beside a `merge` that comes and goes. Then no page has to move for it.
    idle_factors: Sequence[Tensor] = ()

    @property
    def changes_weight(self) -> bool:
        return bool(self.branches or self.merge or self.weight) or self.has_scales

    @property
    def has_scales(self) -> bool:
        return self.row_scales is not None or self.column_scales is not None

    @functools.cached_property
    def is_low_rank(self) -> bool:
        """Whether all that it adds to a matmul is one low-rank term, which every kernel takes."""
        return not self.needs_dense and not self.has_scales and len(self.loras) == len(self.branches)

    @property
    def loras(self) -> list[LowRankBranch]:
        return [branch for branch in self.branches if isinstance(branch, LowRankBranch)]

    @functools.cached_property
    def paged_factors(self) -> Sequence[Tensor]:
        """Both of each LoRA that is paged."""
        if self.needs_dense:
            return self.idle_factors
        return [half for lora in self.loras if lora.is_paged for half in (lora.left, lora.right)]

    @property
    def needs_dense(self) -> bool:
        return self.bias_varies or self.merge is not None

    def device_bytes(self, dtype: torch.dtype) -> int:
        if self.merge is not None:
            return self.merge.nbytes
        values = sum(branch.left.numel() + branch.right.numel() for branch in self.branches)
        return (values - sum(map(Tensor.numel, self.paged_factors))) * dtype.itemsize

    def apply(self, weight: Tensor) -> Tensor:
        """The patched f32 weight, from the values of `self.weight` if it is set. May change its argument."""
        if self.merge is not None:
            return self.merge(weight)
        if self.row_scales is not None:
            weight.mul_(self.row_scales.to(weight).unsqueeze(1))
        if self.column_scales is not None:
            weight.mul_(self.column_scales.to(weight))
        for branch in self.branches:
            part = weight.view(len(weight), -1)[branch.rows, branch.columns]
            if isinstance(branch, LowRankBranch):
                up, down = branch.up(weight.device).contiguous(), branch.down(weight.device).contiguous()
                part.addmm_(up, down, alpha=branch.scale)
            else:
                left, right = (
                    each.to(weight).flatten(1).contiguous() for each in (branch.left, branch.right)
                )
                part.add_(torch.kron(left, right), alpha=branch.scale)
        return weight
