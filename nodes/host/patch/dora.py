"""A DoRA as a side branch and a scale for each row or column. Only the scales need the weight."""

from __future__ import annotations

import copy
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from comfy.weight_adapter import LoRAAdapter
from torch import Tensor

from ....runtime import LayerPatch, LowRankBranch
from .patches import HostMerge, HostPatch, factors_of, lora_of

log = logging.getLogger("paged_quant")

_EPSILON = torch.finfo(torch.float32).eps
_WHOLE = slice(None)
_MAGNITUDE = 4  # its place among a LoRA's factors


@dataclass
class Unpatched:
    shape: Sequence[int]
    #: Gives the weight as a new f32 tensor.
    values: Callable[[], Tensor]

    @functools.cached_property
    def row_lengths(self) -> Tensor:
        """All that most DoRAs need, so that another one, or another strength, reads no weight."""
        lengths: Tensor = self.values().norm(dim=1).cpu()
        return lengths

    def is_needed_for(self, merge: HostMerge) -> bool:
        """Whether `scaled_patch` is likely to ask for the values."""
        is_usual = len(merge.patches) == 1 and not scales_columns(merge) and _measures_rows_first()
        return not (is_usual and "row_lengths" in vars(self))


def is_scalable(merge: HostMerge) -> bool:
    """Whether the patches are LoRAs and DoRAs alone, in shapes that `scaled_patch` takes."""
    shape = merge.base.shape
    is_known = all(lora_of(patch, shape) or _unscaled(patch, shape) for patch in merge.patches)
    return is_known and _measures_rows_first() is not None


def scales_columns(merge: HostMerge) -> bool:
    """For one that `is_scalable`."""
    magnitudes = (factors_of(patch[1])[_MAGNITUDE] for patch in merge.patches)
    return any(each is not None and not _is_by_rows(each) for each in magnitudes)


def scaled_patch(patches: Sequence[HostPatch], weight: Unpatched) -> LayerPatch:
    return _scaled_patch(patches, weight, bool(_measures_rows_first()))


def _scaled_patch(patches: Sequence[HostPatch], weight: Unpatched, rows_first: bool) -> LayerPatch:
    result = LayerPatch()
    for patch in patches:
        if lora := lora_of(patch, weight.shape):
            result = replace(result, branches=(*result.branches, lora))
        elif branch := _unscaled(patch, weight.shape):
            magnitudes = factors_of(patch[1])[_MAGNITUDE]
            by_rows = _is_by_rows(magnitudes)
            lengths = _lengths(weight, result, branch, by_rows, by_rows and rows_first) + _EPSILON
            gains, size = magnitudes.flatten().to(lengths) / lengths, weight.shape[0 if by_rows else 1]
            result = _with_dora(result, branch, gains, by_rows, patch[0], size)
    return result


def _is_by_rows(magnitudes: Tensor) -> bool:
    return len(magnitudes) > 1


def _unscaled(patch: HostPatch, shape: Sequence[int]) -> LowRankBranch | None:
    """A DoRA's LoRA at strength 1. None if its magnitudes are not those of whole rows or whole columns."""
    factors = factors_of(patch[1])
    if not factors or patch[1].name != "lora" or factors[_MAGNITUDE] is None:
        return None
    plain = copy.copy(patch[1])
    plain.weights = (*factors[:_MAGNITUDE], None, *factors[_MAGNITUDE + 1 :])
    branch, magnitudes = lora_of((1.0, plain, *patch[2:]), shape), factors[_MAGNITUDE].shape
    if branch is None or branch.left.ndim != 2 or branch.right.ndim != 2 or len(branch.left) == 1:
        return None
    by_rows = magnitudes == (len(branch.left), 1) and branch.columns == _WHOLE
    by_columns = magnitudes == (1, branch.right.shape[1]) and branch.rows == _WHOLE
    return branch if by_rows or by_columns else None


def _lengths(
    weight: Unpatched, before: LayerPatch, branch: LowRankBranch, by_rows: bool, first: bool
) -> Tensor:
    """Of the rows or the columns that `branch` adds to: `first`, or once it has."""
    if first and not before.changes_weight:
        return weight.row_lengths[branch.rows]
    part = before.apply(weight.values())[branch.rows, branch.columns]
    if not first:
        part.addmm_(branch.up(part.device), branch.down(part.device), alpha=branch.scale)
    lengths: Tensor = part.norm(dim=int(by_rows)).cpu()
    return lengths


def _with_dora(
    before: LayerPatch, branch: LowRankBranch, gains: Tensor, by_rows: bool, strength: float, size: int
) -> LayerPatch:
    """`weight + strength * (gains * (weight + branch) - weight)`, where the weight has `before` in it."""
    kept = torch.ones(size)
    kept[branch.rows if by_rows else branch.columns] = 1 + strength * (gains - 1)

    def scaled(own: Any, by: Tensor) -> Any:
        if by_rows:
            return replace(own, row_gains=by if own.row_gains is None else own.row_gains * by)
        return replace(own, column_gains=by if own.column_gains is None else own.column_gains * by)

    earlier = (scaled(own, kept[own.rows if by_rows else own.columns]) for own in before.branches)
    result = replace(
        before, branches=(*earlier, scaled(replace(branch, scale=branch.scale * strength), gains))
    )
    if by_rows:
        return replace(result, row_scales=kept if before.row_scales is None else kept * before.row_scales)
    return replace(
        result, column_scales=kept if before.column_scales is None else kept * before.column_scales
    )


@functools.cache
def _measures_rows_first() -> bool | None:
    """Hosts differ in whether they take a row's length before the LoRA. None if this one does neither."""
    draw = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0))
    weight = draw(6, 4)
    adapters = (
        LoRAAdapter(set(), (draw(6, 2), draw(2, 4), 1.5, None, magnitudes, None))
        for magnitudes in (draw(6, 1), draw(1, 4), draw(6, 1))
    )
    patches = [(0.7, adapter, 1.0, None, None) for adapter in adapters]
    hosts = HostMerge("a DoRA's trial", patches, (), weight)(weight.clone())
    for rows_first in (True, False):
        ours = _scaled_patch(patches, Unpatched(weight.shape, weight.clone), rows_first)
        if torch.allclose(ours.apply(weight.clone()), hosts, atol=1e-5):
            return rows_first
    log.info("PagedQuant: this ComfyUI computes a DoRA in a new way, so its own code merges those.")
    return None
