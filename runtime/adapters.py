"""Changes to a layer: side branches and scales, another weight in its place, or a merge on each call."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from ..quant import LowRank, PackedWeight

_RANK_MULTIPLE = 16  # what the tensor cores take in one step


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

    @property
    def needs_dense(self) -> bool:
        return self.bias_varies or self.merge is not None

    def device_bytes(self, dtype: torch.dtype) -> int:
        if self.merge is not None:
            return self.merge.nbytes
        return sum(branch.left.numel() + branch.right.numel() for branch in self.branches) * dtype.itemsize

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


class StagedPatch:
    """A patch's tensors on the device, ready for every step. `small` are its weight's unpaged ones."""

    def __init__(
        self,
        patch: LayerPatch,
        shape: tuple[int, ...],
        device: torch.device,
        dtype: torch.dtype,
        small: dict[str, Tensor],
    ) -> None:
        self._patch = patch
        self.apply: Callable[[Tensor], Tensor] = patch.apply
        self.small = {name: tensor.to(device) for name, tensor in small.items()}
        self.low_rank: LowRank | None = None
        self.kroneckers: list[KroneckerBranch] = []
        self.row_scales, self.column_scales = (
            None if scales is None else scales.to(device)
            for scales in (patch.row_scales, patch.column_scales)
        )
        held = [*self.small.values(), self.row_scales, self.column_scales]
        if patch.merge is not None:
            self.apply = patch.merge.to(device)
        if patch.loras and not patch.needs_dense:
            self.low_rank = _stack(patch.loras, shape, device, dtype)
            held += self.low_rank
        for branch in () if patch.needs_dense else patch.branches:
            if isinstance(branch, KroneckerBranch):
                right = branch.right.to(device).float()
                gain = _gains(right).max()  # for fp16, which a workflow may ask of any model
                left, right = (branch.left.to(device).float() * branch.scale * gain).to(dtype), right / gain
                self.kroneckers.append(
                    KroneckerBranch(left, right.to(dtype), 1.0, branch.rows, branch.columns)
                )
                held += left, self.kroneckers[-1].right
        self.nbytes = sum(tensor.nbytes for tensor in held if tensor is not None)
        self.nbytes += 0 if patch.merge is None else patch.merge.nbytes

    def low_rank_in(self, dtype: torch.dtype) -> LowRank | None:
        """A workflow may have the model compute in another type than the one that it was loaded for."""
        if self.low_rank is None:
            return None
        down, up = self.low_rank
        if dtype is torch.float16 and down.dtype is not dtype:
            gains = _gains(down.float())
            down, up = down / gains.unsqueeze(1), up * gains
        return LowRank(down.to(dtype), up.to(dtype))

    def rescale(self, patch: LayerPatch) -> bool:
        """Becomes `patch` in place, if only the LoRAs' strengths differ. Bound kernels then stay valid."""
        if self.low_rank is None or not _same_but_for_strengths(patch, self._patch):
            return False
        loras = patch.loras
        # The tensors may have been made in inference mode, which alone may then write to them.
        with torch.inference_mode():
            for lora, old, ranks in zip(loras, self._patch.loras, _ranks(loras), strict=True):
                if lora.scale != old.scale:
                    _write(self.low_rank, ranks, lora, only_strength=True)
        self._patch, self.apply = patch, patch.apply
        return True


def _same_but_for_strengths(first: LayerPatch, second: LayerPatch) -> bool:
    def identity(patch: LayerPatch) -> list[tuple[object, ...]]:
        return [
            (*map(id, (lora.left, lora.right, lora.row_gains, lora.column_gains)), lora.rows, lora.columns)
            for lora in patch.loras
        ]

    only_loras = all(patch.is_low_rank and patch.bias is None for patch in (first, second))
    return only_loras and first.weight is second.weight and identity(first) == identity(second)


def _ranks(loras: list[LowRankBranch]) -> list[slice]:
    """Each LoRA's place in the branch that they share."""
    starts = [0, *itertools.accumulate(len(lora.right) for lora in loras)]
    return [slice(start, stop) for start, stop in itertools.pairwise(starts)]


def _gains(projection: Tensor) -> Tensor:
    """For each row, a power of two that is at least the factor by which it can magnify an input."""
    return torch.exp2(torch.frexp(projection.abs().sum(dim=1)).exponent.float())


def _write(low_rank: LowRank, ranks: slice, lora: LowRankBranch, only_strength: bool = False) -> None:
    down, up = low_rank
    right = lora.down(down.device)
    if down.dtype is torch.float16:
        # Trainers share a LoRA's size between its halves in any way. So shared, no hidden value can overflow.
        gains = _gains(right)
        down[ranks, lora.columns] = right / gains.unsqueeze(1)
        up[lora.rows, ranks] = lora.up(up.device) * (gains * lora.scale)
        return
    # The strength goes here: it is usually the smaller half, and all that a new strength has to copy.
    down[ranks, lora.columns] = right * lora.scale
    if not only_strength:
        up[lora.rows, ranks] = lora.up(up.device)


def _stack(
    loras: list[LowRankBranch], shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> LowRank:
    """One branch for all, so that the activations are read and written once."""
    places = _ranks(loras)
    rank = places[-1].stop + -places[-1].stop % _RANK_MULTIPLE
    sizes = (rank, math.prod(shape[1:])), (shape[0], rank)
    low_rank = LowRank(*(torch.zeros(size, device=device, dtype=dtype) for size in sizes))
    for lora, ranks in zip(loras, places, strict=True):
        _write(low_rank, ranks, lora)
    return low_rank
