"""Chooses how each layer runs the host's patches, and keeps what had to be computed for that."""

from __future__ import annotations

import functools
import logging
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, replace
from enum import Enum, auto

import comfy.model_management
from torch import Tensor

from ....runtime import LayerPatch, LowRankBranch, PagedLayer, PagedModel, merged, merged_store, size_text
from ....runtime.sweep import sweep, with_room
from ..layers import Paged
from . import dora
from .patches import Branch, HostMerge, branch_of, lora_of, tensors_of

log = logging.getLogger("paged_quant")

#: What the host would do to a layer's weight, and to its bias.
Merges = tuple[HostMerge | None, HostMerge | None]
_NONE: Merges = (None, None)
# Below this share of a model, merging on each call costs less than filling every page again.
_WORTH_MERGING = 0.01
# Adapters that together take more pages than this are kept off the device. Smaller ones run faster if they
# wait there, and can be changed without filling any page again.
_MOST_PAGES_OF_ADAPTERS = 32


class _Way(Enum):
    """How a layer runs the head of its patches."""

    SCALED = auto()
    MERGED_ONCE = auto()
    ON_EACH_CALL = auto()


@dataclass(frozen=True)
class _Computed:
    head: HostMerge
    way: _Way
    patch: LayerPatch


class Binding:
    def __init__(self, paged: PagedModel, modules: dict[str, Paged]) -> None:
        self._paged, self._modules = paged, modules
        self._bound: dict[str, tuple[Merges, _Way]] = {}
        #: It outlasts an unloading, which on a small card comes with every prompt.
        self._computed: dict[str, _Computed] = {}
        self._unpatched: dict[str, dora.Unpatched] = {}
        #: Whether the adapters are too large to wait on the device, and the ids of those that do even so.
        self._has_large_adapters, self._hooks = False, frozenset[int]()
        self._told_of_ram = False
        #: The prompt that the layers were last bound for.
        self._prompt: Hashable = None
        #: The device memory that the host wants left free for the coming work. A merge's pages leave it too.
        self.spared_bytes = 0

    @property
    def has_idle_ram(self) -> bool:
        """Whether merged weights are in RAM, and the host will load the model again before it uses them."""
        prompt = self._paged.surroundings.prompt()
        if self._paged.stepping or (self._bound if prompt is None else prompt == self._prompt):
            return False
        weights = (known.patch.weight for known in self._computed.values() if known.way is _Way.MERGED_ONCE)
        return any(weight is not None and weight.source is None for weight in weights)

    def drop_merges(self) -> None:
        """Frees the weights that were merged once. Until the next `bind`, their patches run on each call."""
        names = [name for name, known in self._computed.items() if known.way is _Way.MERGED_ONCE]
        if not names or self._paged.stepping or not self._paged.paged_layers:
            return
        for name in names:
            del self._computed[name]
            if name in self._bound:
                pair = self._bound[name][0]
                self._modules[name].set_patch(self._patch(name, *pair))
                self._bound[name] = pair, _Way.ON_EACH_CALL
        self._paged.retire_sources()  # until then the pager holds them

    def unbind(self) -> None:
        for name in list(self._bound):
            self._clear(name)

    def bind(self, merges: dict[str, Merges], hooks: Set[int], bypasses: Set[int]) -> None:
        """By their ids: `hooks` may change from one step to the next, and neither kind is merged for good."""
        unmerged = hooks | bypasses
        heads = {
            name: head
            for name, (weight, _) in merges.items()
            if weight and (head := _head(self._modules[name], weight, unmerged)).patches
        }
        ways = self._choose(heads)
        self._prompt = self._paged.surroundings.prompt()
        if _Way.MERGED_ONCE in ways.values():
            merged_store.note_use(self)
        wanted = {name: (pair, ways.get(name, _Way.ON_EACH_CALL)) for name, pair in merges.items()}
        are_large = self._are_large(merges, heads, ways, hooks)
        kept = wanted if are_large == self._has_large_adapters else {}
        for name in [name for name in self._bound if name not in kept]:
            self._clear(name)
        self._has_large_adapters, self._hooks = are_large, frozenset(hooks)
        self._forget_all_but(heads, ways)
        if missing := {name: heads[name] for name in ways if name not in self._computed}:
            # Until their patches are set, the pages of layers that were merged earlier would count as stale.
            self._set({name: wanted[name] for name in self._computed})
            self._compute(missing, ways)
        self._set(wanted)
        if not self._paged.stepping:
            self._paged.follow_sources()

    def _set(self, wanted: dict[str, tuple[Merges, _Way]]) -> None:
        for name, (pair, way) in wanted.items():
            old, old_way = self._bound.get(name, (_NONE, way))
            if way != old_way or not all(map(_is_same, old, pair)):
                self._modules[name].set_patch(self._patch(name, *pair))
                self._bound[name] = pair, way

    def _clear(self, name: str) -> None:
        if self._bound.pop(name, None):
            self._modules[name].set_patch(None)

    def _layer(self, name: str) -> PagedLayer:
        layer = self._modules[name].layer
        assert layer is not None
        return layer

    def _choose(self, heads: dict[str, HostMerge]) -> dict[str, _Way]:
        """By the file, the patches and the machine's RAM alone. Those left out run on each call."""
        layers = {name: self._layer(name) for name in heads if not self._modules[name].is_rewritten("weight")}
        ways = {
            name: _Way.SCALED
            for name, layer in layers.items()
            if layer.role == "linear" and dora.is_scalable(heads[name])
        }
        # Floats lose nothing by a merge, and have no scales that a DoRA's could join for free.
        # Scales for the columns would cost a fused block a pass of their own in each layer.
        sizes = {
            name: size
            for name, layer in layers.items()
            if (name not in ways or layer.weight.is_float or dora.scales_columns(heads[name]))
            and heads[name].shape() == layer.weight.shape
            and (size := merged.merged_bytes(layer))
        }
        needed, paged = sum(sizes.values()), self._paged
        if paged.matmul == "exact" or needed < _WORTH_MERGING * self._file_bytes():
            return ways
        if needed <= merged_store.room_for_merged():
            return ways | dict.fromkeys(sizes, _Way.MERGED_ONCE)
        if not self._told_of_ram:
            self._told_of_ram = True
            log.warning(
                "PagedQuant: with its patches merged, %s would take %s of RAM, which is too much here. "
                "They run on each call, which is slower. To avoid that, save it with SaveQuantizedModel.",
                *(paged.name, size_text(needed)),
            )
        return ways

    def _are_large(
        self, merges: dict[str, Merges], heads: dict[str, HostMerge], ways: dict[str, _Way], hooks: Set[int]
    ) -> bool:
        """Hooks do not count, since the pages would be filled again whenever one came or went."""
        once = (heads[name] for name, way in ways.items() if way is _Way.MERGED_ONCE)
        apart, paged = hooks | {id(patch) for head in once for patch in head.patches}, self._paged
        patches = (patch for weight, _ in merges.values() if weight for patch in weight.patches)
        values = sum(
            each.numel() for patch in patches if id(patch) not in apart for each in tensors_of(patch)
        )
        # Many files are in f32. On the device they wait in the model's type, but would be paged as they are.
        return values * paged.dtype.itemsize > _MOST_PAGES_OF_ADAPTERS * paged.page_size

    def _file_bytes(self) -> int:
        return sum(layer.weight.nbytes for layer in self._paged.paged_layers)

    def _forget_all_but(self, heads: dict[str, HostMerge], ways: dict[str, _Way]) -> None:
        """Before anything new is computed, so that two merged models are never in RAM together."""
        for name, known in list(self._computed.items()):
            if ways.get(name) != known.way or not known.head.is_same(heads[name]):
                del self._computed[name]
                self._clear(name)

    def _compute(self, heads: dict[str, HostMerge], ways: dict[str, _Way]) -> None:
        paged, budget = self._paged, self._paged.surroundings.lock_budget
        names = {self._layer(name): name for name in heads}
        to_merge = [layer for layer, name in names.items() if ways[name] is _Way.MERGED_ONCE]
        size = sum(merged.merged_bytes(layer) or 0 for layer in to_merge)
        to_read = [
            layer
            for layer, name in names.items()
            if ways[name] is _Way.MERGED_ONCE or self._weight(name).is_needed_for(heads[name])
        ]
        if not paged.stepping:
            if size:
                log.info("PagedQuant: merging patches into %s.", paged.name)
            for name in heads:
                self._clear(name)
            if to_read:  # Otherwise paged LoRAs would leave their pages only to come back.
                paged.follow_sources()
            merged_store.make_room(budget, size, self)

        def visit(layer: PagedLayer) -> None:
            comfy.model_management.throw_exception_if_processing_interrupted()
            name = names[layer]
            head, way = heads[name], ways[name]
            if way is _Way.MERGED_ONCE:
                patch = LayerPatch(weight=merged.merge_once(layer, head, store))
            else:
                patch = merged.fold_scales(layer.weight, dora.scaled_patch(head.patches, self._weight(name)))
            self._computed[name] = _Computed(head, way, patch)

        with merged_store.Store(budget, size) as store:
            if to_read and not paged.stepping:
                sweep(paged, to_read, visit, max([self.spared_bytes, *map(merged.working_bytes, to_merge)]))
            for layer in [layer for layer, name in names.items() if name not in self._computed]:
                with_room(paged, functools.partial(visit, layer))

    def _weight(self, name: str) -> dora.Unpatched:
        layer = self._layer(name)
        return self._unpatched.setdefault(name, dora.Unpatched(layer.weight.shape, layer.file_values))

    def _patch(self, name: str, weight: HostMerge | None, bias: HostMerge | None) -> LayerPatch | None:
        if weight is None and bias is None:
            return None
        module = self._modules[name]
        result = LayerPatch(bias=bias, bias_varies=bias is not None and bool(bias.wrappers))
        if weight is None:
            return result
        known, shape = self._computed.get(name), weight.base.shape
        rest = replace(weight, patches=weight.patches[len(known.head.patches) :]) if known else weight
        branches = [branch_of(patch, shape) for patch in rest.patches]
        is_cheap = not rest.wrappers and all(branches) and (module.takes_branches or not branches)
        if known and (is_cheap or known.way is _Way.MERGED_ONCE):
            result = replace(known.patch, bias=bias, bias_varies=result.bias_varies, origin=weight)
        else:
            rest = weight
        if is_cheap:
            own = (self._placed(name, branch, is_hook=False) for branch in result.branches)
            pairs = zip(filter(None, branches), rest.patches, strict=True)
            added = (self._placed(name, branch, id(patch) in self._hooks) for branch, patch in pairs)
            return replace(result, branches=(*own, *added))
        merge = replace(rest, waits_in_ram=self._has_large_adapters)
        idle = self._factors_without_hooks(name, weight, bias)
        return replace(result, merge=merge, shape=weight.shape(), idle_factors=idle)

    def _factors_without_hooks(
        self, name: str, weight: HostMerge, bias: HostMerge | None
    ) -> Sequence[Tensor]:
        steady = [patch for patch in weight.patches if id(patch) not in self._hooks]
        if not self._has_large_adapters or len(steady) == len(weight.patches):
            return ()
        patch = self._patch(name, replace(weight, patches=steady), bias)
        return patch.paged_factors if patch else ()

    def _placed(self, name: str, branch: Branch, is_hook: bool) -> Branch:
        may_be_paged = self._has_large_adapters and not is_hook and self._layer(name).index >= 0
        return branch.paged() if may_be_paged and isinstance(branch, LowRankBranch) else branch


def _head(module: Paged, merge: HostMerge, hooks: Set[int]) -> HostMerge:
    """Without what can change while nothing is computed again: wrappers, hooks and the last plain LoRAs."""
    patches = [patch for patch in merge.patches if id(patch) not in hooks]
    while patches and module.takes_branches and lora_of(patches[-1], merge.base.shape):
        patches.pop()
    return replace(merge, patches=patches, wrappers=())


def _is_same(first: HostMerge | None, second: HostMerge | None) -> bool:
    return first is second or bool(first and second and first.is_same(second))
