"""A layer's patch on the device. All its LoRAs are stacked into one low-rank term there."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .. import aimdo
from ..aimdo.policy.pages import round_up
from ..quant import LowRank
from .adapters import KroneckerBranch, LayerPatch, LowRankBranch

_RANK_MULTIPLE = 16  # what the tensor cores take in one step
_USUAL_TYPES = (torch.bfloat16, torch.float16, torch.float32)

Write = Callable[[], object]


class Workspace:
    """Where a model's layers stack their paged LoRAs, each for the length of one call."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._space: Tensor | None = None
        #: With the smaller spaces that it has outgrown, which their layers go on using.
        self.nbytes = 0

    def term(self, sizes: Sequence[tuple[int, int]], device: torch.device, dtype: torch.dtype) -> LowRank:
        down, up = (math.prod(size) * dtype.itemsize for size in sizes)
        start = round_up(down, aimdo.ALIGNMENT)
        # What is made in inference mode may be written to only in that mode.
        with torch.inference_mode(False):
            if self._space is None or len(self._space) < start + up:
                self._space = torch.empty(start + up, dtype=torch.uint8, device=device)
                self.nbytes += start + up
            parts = self._space[:down], self._space[start : start + up]
            return LowRank(*(part.view(dtype).view(size) for part, size in zip(parts, sizes, strict=True)))


class StagedPatch:
    """A patch's tensors on the device, ready for every step. `small` are its weight's unpaged ones."""

    def __init__(
        self,
        patch: LayerPatch,
        shape: tuple[int, ...],
        device: torch.device,
        dtype: torch.dtype,
        small: dict[str, Tensor],
        workspace: Workspace,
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
        #: Beside a paged LoRA, the others wait on the device as they are, and all are stacked on each call.
        self._unstacked: list[LowRankBranch] = []
        if patch.merge is not None:
            self.apply = patch.merge.to(device)
        if patch.paged_factors and not patch.needs_dense:
            for lora in patch.loras:
                moved = {name: tensor.to(device) for name, tensor in _unpaged(lora).items()}
                self._unstacked.append(replace(lora, **moved))  # type: ignore[arg-type]
                held += moved.values()
            self._term = functools.cache(
                functools.partial(workspace.term, _sizes(patch.loras, shape), device)
            )
            self._term(dtype)  # Made at the layer's first call, the space would lie among the activations.
        elif patch.loras and not patch.needs_dense:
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
        """A workflow may have the model compute in another type than the one that it was loaded for.

        With paged LoRAs, it has its values only after the `stacking`.
        """
        if self._unstacked:
            return self._term(dtype)
        if self.low_rank is None:
            return None
        down, up = self.low_rank
        if dtype is torch.float16 and down.dtype is not dtype:
            gains = _gains(down.float())
            down, up = down / gains.unsqueeze(1), up * gains
        return LowRank(down.to(dtype), up.to(dtype))

    def stacking(self, factors: Sequence[Tensor], dtype: torch.dtype) -> list[Write]:
        """What must run before each use of the term. `factors` are the paged ones, in an acquired block."""
        loras, term, paged = self._unstacked, self._term(dtype), iter(factors)
        covered = sum(lora.left.numel() + lora.right.numel() for lora in loras)
        writes: list[Write] = [half.zero_ for half in term] if covered < sum(map(Tensor.numel, term)) else []
        for lora, ranks in zip(loras, _ranks(loras), strict=True):
            placed = replace(lora, left=next(paged), right=next(paged)) if lora.is_paged else lora
            if _is_read_as_it_lies(placed):
                writes += _writes(term, ranks, placed, placed.left.flatten(1), placed.right.flatten(1))
            else:
                writes.append(functools.partial(_write, term, ranks, placed))
        return writes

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


def _unpaged(lora: LowRankBranch) -> dict[str, Tensor]:
    names = ("row_gains", "column_gains", *(() if lora.is_paged else ("left", "right")))
    return {name: tensor for name in names if (tensor := getattr(lora, name)) is not None}


def _is_read_as_it_lies(lora: LowRankBranch) -> bool:
    """Otherwise each call makes f32 copies of its factors first."""
    has_gains = lora.row_gains is not None or lora.column_gains is not None
    return not has_gains and all(
        half.dtype in _USUAL_TYPES and not half.requires_grad for half in (lora.left, lora.right)
    )


def _same_but_for_strengths(first: LayerPatch, second: LayerPatch) -> bool:
    def identity(patch: LayerPatch) -> list[tuple[object, ...]]:
        return [
            (*map(id, (lora.left, lora.right, lora.row_gains, lora.column_gains)), lora.rows, lora.columns)
            for lora in patch.loras
        ]

    only_loras = all(
        patch.is_low_rank and patch.bias is None and not patch.paged_factors for patch in (first, second)
    )
    return only_loras and first.weight is second.weight and identity(first) == identity(second)


def _ranks(loras: list[LowRankBranch]) -> list[slice]:
    """Each LoRA's place in the branch that they share."""
    starts = [0, *itertools.accumulate(len(lora.right) for lora in loras)]
    return [slice(start, stop) for start, stop in itertools.pairwise(starts)]


def _sizes(loras: list[LowRankBranch], shape: tuple[int, ...]) -> list[tuple[int, int]]:
    rank = round_up(_ranks(loras)[-1].stop, _RANK_MULTIPLE)
    return [(rank, math.prod(shape[1:])), (shape[0], rank)]


def _gains(projection: Tensor) -> Tensor:
    """For each row, a power of two that is at least the factor by which it can magnify an input."""
    return torch.exp2(torch.frexp(projection.abs().sum(dim=1)).exponent.float())


def _writes(
    term: LowRank, ranks: slice, lora: LowRankBranch, left: Tensor | None, right: Tensor
) -> list[Write]:
    """Each product is in f32 and is rounded once, whatever the types of the factors."""
    down, up = term.down[ranks, lora.columns], term.up[lora.rows, ranks]
    if down.dtype is torch.float16:
        assert left is not None
        # Trainers share a LoRA's size between its halves in any way. So shared, no hidden value can overflow.
        gains = _gains(right.float())
        return [
            functools.partial(torch.div, right, gains.unsqueeze(1), out=down),
            functools.partial(torch.mul, left, gains * lora.scale, out=up),
        ]
    # With a plain number, torch would first round the product to the factor's own type.
    is_plain = right.dtype in (down.dtype, torch.float32)
    scale = lora.scale if is_plain else right.new_full((1,), lora.scale, dtype=torch.float32)
    # The strength goes here: it is usually the smaller half, and all that a new strength has to copy.
    scaled = functools.partial(torch.mul, right, scale, out=down)
    return [scaled] if left is None else [scaled, functools.partial(up.copy_, left)]


def _write(term: LowRank, ranks: slice, lora: LowRankBranch, only_strength: bool = False) -> None:
    device, is_up_current = term.up.device, only_strength and term.up.dtype is not torch.float16
    with torch.no_grad():
        for write in _writes(
            term, ranks, lora, None if is_up_current else lora.up(device), lora.down(device)
        ):
            write()


def _stack(
    loras: list[LowRankBranch], shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> LowRank:
    """One branch for all, so that the activations are read and written once."""
    term = LowRank(*(torch.zeros(size, device=device, dtype=dtype) for size in _sizes(loras, shape)))
    for lora, ranks in zip(loras, _ranks(loras), strict=True):
        _write(term, ranks, lora)
    return term
