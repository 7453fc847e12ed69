"""What a paged layer holds between calls: its weight, its patch, their device tensors and its plans."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, cast

import torch
from torch import Tensor

from .. import aimdo, quant
from ..quant.ops.few_rows import plan_few_rows
from . import in_place, kept_codes
from .adapters import LayerPatch
from .lazy import moved_to
from .out_of_memory import is_out_of_memory
from .owner import Owner
from .rewrites import Guard
from .staged_patch import StagedPatch, Workspace

Role = Literal["linear", "table", "other"]
Bound = Callable[[Any], Tensor]

# A scale this small stays on the device: a copy of its own would take longer to queue than to run.
_LARGEST_CONSTANT = 256 << 10


class LayerState:
    model: Owner
    #: Negative for a layer that is not among its model's paged ones, and is always read from RAM.
    index = -1
    #: Whether `matmul=fast` may take a float weight through int8.
    round_floats = False

    def __init__(self, name: str, weight: quant.PackedWeight, bias: Tensor | None, role: Role) -> None:
        self.name = name
        self.weight = weight
        self.bias = bias
        self.role = role
        self.patch: LayerPatch | None = None
        self.staged: StagedPatch | None = None
        #: The small tensors and the bias on the device, while the model is staged.
        self.constants: dict[str, Tensor] = {}
        #: Whether the pages are for another weight or other LoRAs than those in use, until the next step.
        self.is_displaced = False
        self._in_pages: list[Tensor] = []
        self._factors_in_pages: Sequence[Tensor] = ()
        self._patch_number = 0
        self._staged_bias: Tensor | None = None
        self._plans: dict[tuple[object, torch.dtype], Any] = {}
        #: Those for the layer's own weight, which each change of a merged patch goes back to.
        self._own_plans = self._plans
        #: For each weight that a plan has rewritten, so that a verdict outlasts an unloading in mid-run.
        self._guards: weakref.WeakKeyDictionary[quant.PackedWeight, Guard] = weakref.WeakKeyDictionary()
        #: Kernels by the address, the kind of use and the type that they were bound for.
        self._bound: dict[tuple[int, object, torch.dtype], Bound] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.patch and self.patch.shape) or self.weight.shape

    @property
    def weight_in_use(self) -> quant.PackedWeight:
        return (self.patch and self.patch.weight) or self.weight

    @property
    def merged_bytes(self) -> int:
        """The RAM of a weight that was merged once."""
        weight = self.weight_in_use
        return 0 if weight.tensors["weight"] is self.weight.tensors["weight"] else weight.nbytes

    @property
    def is_own_weight_paged(self) -> bool:
        is_held = self.index >= 0 and not self.is_displaced and bool(self.model.pager.blocks)
        return is_held and self._is_in_pages(self.weight)

    @property
    def merges_patch(self) -> bool:
        """Whether the weight is decoded and patched on each call, so that `multiply` cannot serve."""
        return (self.patch is not None and self.patch.needs_dense) or (
            self.is_displaced and self.model.stepping
        )

    @property
    def has_branches_beside_loras(self) -> bool:
        """Or scales: anything that needs the input as floats."""
        return self.patch is not None and not self.patch.is_low_rank

    @property
    def guard(self) -> Guard | None:
        return self._guards.get(self.weight_in_use)

    @property
    def paged_factors(self) -> Sequence[Tensor]:
        return self.patch.paged_factors if self.patch else ()

    def small_tensors(self) -> dict[str, Tensor]:
        """Those of the layer's own weight. A patch's weight brings its own."""
        small = _split(self.weight)[1]
        return small if self.bias is None else {**small, "bias": self.bias}

    def block(self) -> aimdo.Block:
        """What a new pager is to hold for this layer."""
        self.enter_pages(self.weight_in_use, self.paged_factors)
        return self.block_of(self.weight_in_use, self.paged_factors)

    def block_of(self, weight: quant.PackedWeight, factors: Sequence[Tensor] = ()) -> aimdo.Block:
        extents = []
        for tensor in paged_tensors(weight).values():
            offset = weight.source.offset_of(tensor) if weight.source else None
            in_file = () if offset is None else (weight.source, offset)
            extents.append(aimdo.Extent(tensor.data_ptr(), tensor.nbytes, tensor, *in_file))
        extents += (aimdo.Extent(half.data_ptr(), half.nbytes, half, is_borrowed=True) for half in factors)
        # The few rows that a step reads of an absent table are fetched alone.
        by_rows = self.role == "table" and weight.layout.row_granule(weight) == 1
        return aimdo.Block(self.name, extents, streamable=not by_rows)

    def enter_pages(self, weight: quant.PackedWeight, factors: Sequence[Tensor] = ()) -> None:
        """The pager holds the block of this weight and these factors."""
        self._in_pages, self._factors_in_pages = list(paged_tensors(weight).values()), factors
        self._note_displacement()

    def wait_for_ram(self) -> None:
        """Before a merged weight is read from RAM, where it may not have arrived yet."""
        for block in self.model.pager.blocks[self.index : self.index + 1]:
            block.wait()

    def leave_pages(self) -> None:
        """No pager holds the layer, until one takes its `block`."""
        self._in_pages, self._factors_in_pages, self.is_displaced = [], (), True

    def plan(self, dtype: torch.dtype, matmul: bool | None = None) -> Any:
        """The kernel for the layer's matmul or for decoding it; by default, the one that its role uses."""
        matmul = self.role == "linear" if matmul is None else matmul
        if (matmul, dtype) not in self._plans:
            model, weight = self.model, self._weight_to_plan(dtype)
            self._plans[matmul, dtype] = (
                quant.plan_linear(
                    weight, dtype, model.device, model.matmul, model.kernels, round_floats=self.round_floats
                )
                if matmul
                else quant.plan_decode(weight, dtype, model.device, model.kernels)
            )
            if matmul and self._plans[matmul, dtype].rewrite and self.guard is None:
                self._guards[self.weight_in_use] = Guard(weight)
        return self._plans[matmul, dtype]

    def few_rows_plan(self, dtype: torch.dtype, tokens: int) -> Any:
        """What `plan_few_rows` gives."""
        if (("few", tokens), dtype) not in self._plans:
            model, weight = self.model, self._weight_to_plan(dtype)
            self._plans[("few", tokens), dtype] = plan_few_rows(
                weight, dtype, model.device, model.kernels, tokens
            )
        return self._plans[("few", tokens), dtype]

    def next_plan(self, dtype: torch.dtype) -> Any:
        """The matmul of a layer that has erred too much on its first."""
        if ("next", dtype) not in self._plans:
            self._plans["next", dtype] = self.plan(dtype, matmul=True).next_route()
        return self._plans["next", dtype]

    def set_patch(self, patch: LayerPatch | None) -> None:
        if patch is self.patch:
            return
        staged, bound, weight = self.staged, self._bound, self.weight_in_use
        self.patch, self.staged, self._bound, self._staged_bias = patch, None, {}, None
        self._patch_number += 1
        if self.weight_in_use is not weight:
            self._plans = self._own_plans if self.weight_in_use is self.weight else {}
        self._note_displacement()
        self.model.note_patch_change()
        try:
            if staged and patch and staged.rescale(patch):
                # A kernel bound for another dtype reads a converted copy, which is now out of date.
                # So is a float weight that has the old strength in it.
                if not weight.is_float:
                    self._bound = {key: run for key, run in bound.items() if key[2] == self.model.dtype}
                self.staged = staged
        except RuntimeError as error:
            if not is_out_of_memory(error):  # otherwise the next step makes room, and stages it afresh
                raise

    def unstaged_bytes(self) -> int:
        """What `stage_patch` would add to the device."""
        if self.patch is None or self.staged is not None:
            return 0
        return self.patch.device_bytes(self.model.dtype) + sum(
            t.nbytes for t in self._small_of_patch().values()
        )

    def stage_patch(self, workspace: Workspace) -> None:
        device, dtype = self.model.device, self.model.dtype
        if self.patch is not None and self.staged is None:
            small = self._small_of_patch()
            self.staged = StagedPatch(self.patch, self.weight.shape, device, dtype, small, workspace)
        # Made at the layer's first call, it would lie among the activations and fragment their memory.
        if self._staged_bias is None and not (self.patch and self.patch.needs_dense):
            self._staged_bias = self.decoded_bias(device, dtype)
        if self.guard is not None:
            self.guard.stage(device)

    def on_stored(self, run: Bound, tensors: Mapping[str, Tensor]) -> Bound:
        """For a kernel that reads the stored values, in whose place a page may hold int8."""
        if not tensors or not kept_codes.has_room_for_codes(self.weight_in_use):
            return run
        codes = self.guard.codes if self.guard else None
        return kept_codes.on_stored(run, self.model, self.index, tensors["weight"].data_ptr(), codes)

    def unbind(self) -> None:
        self._bound.clear()

    def unstage(self, forget_plans: bool = False) -> None:
        self.staged, self.constants, self._staged_bias = None, {}, None
        self.unbind()
        for guard in list(self._guards.values()):
            guard.unstage()
        if forget_plans:
            self._plans.clear()
            self._own_plans.clear()

    def file_weight_on_device(self) -> quant.PackedWeight:
        """A copy of the layer's own weight. It takes no step, and moves no page."""
        weight, device, pager = self.weight, self.model.device, self.model.pager
        if weight.source is not None:
            weight.source.check_unchanged()
        if not self.is_own_weight_paged:
            return moved_to(weight, device, copy=True)
        # The pager reads on several threads into RAM that it uses again, which is several times as fast.
        space = torch.empty(pager.blocks[self.index].size, dtype=torch.uint8, device=device)
        with pager.meter.paused():  # no layer is streamed by this
            pager.fetch(self.index, space.data_ptr())
        small = moved_to(weight.with_tensors(_split(weight)[1]), device).tensors
        return weight.with_tensors({**small, **self._views_in(space)[0]})

    def decoded_bias(self, device: torch.device, dtype: torch.dtype) -> Tensor | None:
        return None if self.bias is None else self._decoded_bias(self.patch, device, dtype)

    def bias_and_low_rank(self, dtype: torch.dtype) -> tuple[Tensor | None, quant.LowRank | None]:
        """The term is the one that is not in the weight yet."""
        staged, bias = None if self._folds_in_place(dtype) else self.staged, self._staged_bias
        if bias is None or bias.dtype is not dtype:
            bias = self.decoded_bias(self.model.device, dtype)
        return bias, staged.low_rank_in(dtype) if staged else None

    def _decoded_bias(self, patch: LayerPatch | None, device: torch.device, dtype: torch.dtype) -> Tensor:
        bias = cast(Tensor, self.constants.get("bias", self.bias))
        if patch is not None and patch.bias is not None:
            bias = patch.bias(bias.to(device, torch.float32, copy=True))
        return bias.to(device, dtype)

    def _is_in_pages(self, weight: quant.PackedWeight) -> bool:
        return _are_same(_split(weight)[0].values(), self._in_pages)

    def _note_displacement(self) -> None:
        has_factors = _are_same(self.paged_factors, self._factors_in_pages)
        self.is_displaced = self.index >= 0 and not (has_factors and self._is_in_pages(self.weight_in_use))

    def _small_of_patch(self) -> dict[str, Tensor]:
        return {} if self.weight_in_use is self.weight else _split(self.weight_in_use)[1]

    def _views_in(self, space: Tensor) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The weight's paged tensors and the paged factors, in the bytes of a copy of the layer's block."""
        own = paged_tensors(self.weight_in_use)
        parts = self.model.pager.blocks[self.index].parts
        views = [
            space[offset : offset + extent.size].view(like.dtype).view(like.shape)
            for (offset, extent), like in zip(parts, (*own.values(), *self._factors_in_pages), strict=True)
        ]
        return dict(zip(own, views, strict=False)), views[len(own) :]

    def _is_rewritable(self) -> bool:
        is_rounded = self.round_floats and self.model.matmul == "fast"
        return self.role != "table" and not is_rounded and in_place.is_rewritable(self.weight_in_use)

    def _weight_to_plan(self, dtype: torch.dtype) -> quant.PackedWeight:
        weight = self.weight_in_use
        return in_place.as_cast(weight, dtype) if self._casts_in_place(dtype) else weight

    def _casts_in_place(self, dtype: torch.dtype) -> bool:
        return dtype.itemsize == 2 and self._is_rewritable()

    def _folds_in_place(self, dtype: torch.dtype) -> bool:
        """A fold on each call gives the same bits, and is cheaper while the patch keeps changing."""
        is_steady = self.patch is not None and self.patch.is_low_rank and not self.model.patches_vary
        return is_steady and dtype is torch.float16 and self._is_rewritable()


def paged_tensors(weight: quant.PackedWeight) -> dict[str, Tensor]:
    return _split(weight)[0]


def _are_same(first: Iterable[Tensor], second: Iterable[Tensor]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _split(weight: quant.PackedWeight) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The tensors that are paged, and those that stay on the device."""
    tensors = weight.tensors.items()
    paged = {name: part for name, part in tensors if name == "weight" or part.nbytes > _LARGEST_CONSTANT}
    return paged, {name: part for name, part in tensors if name not in paged}
