"""Changes to a layer that leave its pages alone: side branches, or a merge into a decoded copy."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from ..quant import LowRank

_RANK_MULTIPLE = 16  # what the tensor cores take in one step


@dataclass(frozen=True, eq=False)
class _Branch:
    """Adds `scale` times a product of two factors to the weight's `rows` and `columns`."""

    left: Tensor
    right: Tensor
    scale: float
    rows: slice = field(default_factory=lambda: slice(None))
    columns: slice = field(default_factory=lambda: slice(None))


class LowRankBranch(_Branch):
    """A LoRA: `left @ right`, its up and down projections."""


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
    """The change to the weight is either `branches` or, taking their place, `merge`."""

    branches: tuple[LowRankBranch | KroneckerBranch, ...] = ()
    merge: Merge | None = None
    bias: Merge | None = None
    #: The bias is changed afresh on every call, rather than once.
    bias_varies: bool = False
    #: The merged weight's shape, if the merge pads it.
    shape: tuple[int, ...] | None = None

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
        """The patched f32 weight. May change its argument."""
        if self.merge is not None:
            return self.merge(weight)
        for branch in self.branches:
            product = torch.mm if isinstance(branch, LowRankBranch) else torch.kron
            delta = product(branch.left.to(weight).contiguous(), branch.right.to(weight).contiguous())
            weight[branch.rows, branch.columns].add_(delta, alpha=branch.scale)
        return weight


class StagedPatch:
    """A patch's tensors on the device, ready for every step."""

    def __init__(
        self, patch: LayerPatch, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
    ) -> None:
        self._patch = patch
        self.apply: Callable[[Tensor], Tensor] = patch.apply
        self.low_rank: LowRank | None = None
        self.kroneckers: list[KroneckerBranch] = []
        self.nbytes = 0
        if patch.needs_dense:
            if patch.merge is not None:
                self.apply, self.nbytes = patch.merge.to(device), patch.merge.nbytes
            return
        if patch.loras:
            self.low_rank = _stack(patch.loras, shape, device, dtype)
            self.nbytes += sum(factor.nbytes for factor in self.low_rank)
        for branch in patch.branches:
            if isinstance(branch, KroneckerBranch):
                left = (branch.left.to(device).float() * branch.scale).to(dtype)
                right = branch.right.to(device, dtype)
                self.kroneckers.append(KroneckerBranch(left, right, 1.0, branch.rows, branch.columns))
                self.nbytes += left.nbytes + right.nbytes

    def rescale(self, patch: LayerPatch) -> bool:
        """Becomes `patch` in place, if only the LoRAs' strengths differ. Bound kernels then stay valid."""
        if self.low_rank is None or not _same_but_for_strengths(patch, self._patch):
            return False
        loras = patch.loras
        # The tensors may have been made in inference mode, which alone may then write to them.
        with torch.inference_mode():
            for lora, old, ranks in zip(loras, self._patch.loras, _ranks(loras), strict=True):
                if lora.scale != old.scale:
                    _write_down(self.low_rank.down, ranks, lora)
        self._patch, self.apply = patch, patch.apply
        return True


def _same_but_for_strengths(first: LayerPatch, second: LayerPatch) -> bool:
    def only_loras(patch: LayerPatch) -> bool:
        return not patch.needs_dense and patch.bias is None and len(patch.loras) == len(patch.branches)

    def identity(patch: LayerPatch) -> list[tuple[int, int, slice, slice]]:
        return [(id(lora.left), id(lora.right), lora.rows, lora.columns) for lora in patch.branches]

    return only_loras(first) and only_loras(second) and identity(first) == identity(second)


def _ranks(loras: list[LowRankBranch]) -> list[slice]:
    """Each LoRA's place in the branch that they share."""
    starts = [0, *itertools.accumulate(len(lora.right) for lora in loras)]
    return [slice(start, stop) for start, stop in itertools.pairwise(starts)]


def _write_down(down: Tensor, ranks: slice, lora: LowRankBranch) -> None:
    """The strength goes here: it is usually the smaller half, and all that a new strength has to copy."""
    down[ranks, lora.columns] = lora.right.to(down.device).float() * lora.scale


def _stack(
    loras: list[LowRankBranch], shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> LowRank:
    """One branch for all, so that the activations are read and written once."""
    places = _ranks(loras)
    rank = places[-1].stop + -places[-1].stop % _RANK_MULTIPLE
    down = torch.zeros(rank, shape[1], device=device, dtype=dtype)
    up = torch.zeros(shape[0], rank, device=device, dtype=dtype)
    for lora, ranks in zip(loras, places, strict=True):
        _write_down(down, ranks, lora)
        up[lora.rows, ranks] = lora.left.to(device)
    return LowRank(down, up)


def with_kroneckers(
    base: Callable[[Tensor], Tensor], branches: list[KroneckerBranch]
) -> Callable[[Tensor], Tensor]:
    def run(x: Tensor) -> Tensor:
        y = base(x)
        for branch in branches:
            groups = x[..., branch.columns].unflatten(-1, (branch.left.shape[1], branch.right.shape[1]))
            mixed = branch.left.to(x.dtype) @ torch.nn.functional.linear(groups, branch.right.to(x.dtype))
            y[..., branch.rows].add_(mixed.flatten(-2))
        return y

    return run
