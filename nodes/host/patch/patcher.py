"""The host's ModelPatcher, with the paged layers taken out of its hands."""

from __future__ import annotations

import logging
import math
import uuid
import weakref
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch
from torch import Tensor

from ....runtime import Limits, PagedModel, arbiter_of
from ..attention.override import HOOK
from ..attention.wishes import Backend
from ..kinds import VAE, ModelKind
from ..layers import Paged
from ..memory import adopt_entry, has_company
from ..options import LIMITS, REPLAY
from ..step import safe_point, steps
from . import export
from .binding import Binding
from .bypass import BYPASS, take_loras
from .patches import HostMerge, merge_of, unchanged

log = logging.getLogger("paged_quant")

# Norms and the like are small enough that offloading them would cost more than it frees.
_ALWAYS_RESIDENT = 256 << 20
_UNLIMITED = 1e32
# What a 4 GiB card can give. It joins the two prompts of a megapixel picture, which already fill a card.
_BATCH_BUDGET = 3328 << 20


@dataclass
class Paging:
    """What all clones of a model share. It lives on the host's model."""

    kind: ModelKind
    paged: PagedModel
    modules: dict[str, Paged]
    metadata: dict[str, str]
    #: The weights that stay with the host.
    unpaged_bytes: int
    #: The clone whose patches the layers hold, and those patches.
    bound: weakref.ref[Any] | None = None
    binding: Binding = field(init=False)
    host_was_patched: bool = False
    #: The modules whose weights the host loads, as of the latest load.
    host_modules: weakref.WeakSet[torch.nn.Module] = field(default_factory=weakref.WeakSet)
    #: The paths at which one of those has taken a paged layer's place.
    replaced: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.binding = Binding(self.paged, self.modules)

    def owner(self, key: str) -> Paged | None:
        path = key.rpartition(".")[0]
        return None if path in self.replaced else self.modules.get(path)

    def note_modules(self, model: torch.nn.Module) -> bool:
        """Says whether another pack has put in a module with weights since the last time."""
        hosts = {
            path: module
            for path, module in model.named_modules()
            if module._parameters and not isinstance(module, Paged)
        }
        has_new = not self.host_modules.issuperset(hosts.values())
        self.host_modules, self.replaced = weakref.WeakSet(hosts.values()), hosts.keys() & self.modules.keys()
        return has_new


class _WithoutPagedLayers:
    """A model, for the host's list of what to load. Sizing up paged layers would take most of its time."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def named_modules(self, *args: Any, **kwargs: Any) -> list[tuple[str, torch.nn.Module]]:
        return [item for item in self._model.named_modules(*args, **kwargs) if not isinstance(item[1], Paged)]


class PagedPatcher(comfy.model_patcher.ModelPatcher):
    """Adds no state of its own: the host makes clones through a constructor that keeps changing."""

    model: Any

    @property
    def paging(self) -> Paging:
        paging: Paging = self.model.paging
        return paging

    @property
    def paged(self) -> PagedModel:
        return self.paging.paged

    def model_size(self) -> int:
        """What the host must find room for. Pages make their own, and take no more than they can use."""
        return self.paging.unpaged_bytes + self.paged.held_bytes

    def loaded_size(self) -> int:
        return int(min(super().loaded_size(), self.paging.unpaged_bytes)) + self.paged.held_bytes

    def get_free_memory(self, device: torch.device) -> int:
        """The sampler batches by this, and batching changes the bits. So it is the same on every card.

        Only a card with less to give says so, since finishing matters more. Inside a step it is the model
        that asks, to place a cache, and the pages are pinned: they would give way only after a failure.
        """
        if self.paging.kind is VAE:  # No room was made yet. Its step does that.
            return _BATCH_BUDGET
        free = int(super().get_free_memory(device))
        if self.paged.stepping:
            return free
        held = sum(model.held_bytes - model.staging.nbytes for model in arbiter_of(device).lowest_first())
        return min(free + held, _BATCH_BUDGET)

    def set_model_optimized_attention(self, optimized_attention: Any) -> None:
        self.model_options["transformer_options"][HOOK] = Backend(optimized_attention)

    def _load_list(self, *args: Any, **kwargs: Any) -> list[Any]:
        # The host lists every module that has a parameter, and takes no filter.
        model, self.model = self.model, _WithoutPagedLayers(self.model)
        try:
            items = super()._load_list(*args, **kwargs)
        finally:
            self.model = model
        # A later host may find the modules in another way.
        return [item for item in items if not isinstance(item[-2], Paged)]

    def partially_load(
        self, device_to: torch.device, extra_memory: float = 0, *args: Any, **kwargs: Any
    ) -> int:
        """The host calls this before every use, having taken the model off its list of loaded ones."""
        before = self.loaded_size()
        try:
            self._load(device_to, extra_memory, *args, **kwargs)
        except BaseException:
            self.detach()  # off that list, nothing could ask for the pages any more
            raise
        return self.loaded_size() - before

    @safe_point.working()
    def _load(self, device_to: torch.device, extra_memory: float, *args: Any, **kwargs: Any) -> None:
        paging, paged = self.paging, self.paged
        paged.check_files()
        if device_to != paged.device:
            paged.move_to(device_to)
            for module in paging.modules.values():
                module.publish(paged)
        # Our own activations are budgeted at each step, but a ControlNet runs before it.
        if extra_memory < 0 and has_company(paged.device):
            self._shed(-extra_memory)
        unoffered = comfy.model_management.get_free_memory(device_to) - extra_memory
        paging.binding.spared_bytes = max(0, int(unoffered) - paged.surroundings.headroom(device_to))

        host_is_patched = self._patches_the_host()
        host_is_loaded = self.model.current_weight_patches_uuid is not None
        if host_is_loaded and not host_is_patched and not paging.host_was_patched:
            self.model.current_weight_patches_uuid = self.patches_uuid  # its weights need no reloading
        if host_is_loaded and paging.replaced and not self._is_bound():
            self.model.current_weight_patches_uuid = uuid.uuid4()  # or it would restore them to our layers
        paging.host_was_patched = host_is_patched
        budget = _UNLIMITED if paging.unpaged_bytes <= _ALWAYS_RESIDENT else extra_memory
        super().partially_load(device_to, budget, *args, **kwargs)
        if paging.note_modules(self.model):
            # The host takes a loaded model as it is, and would leave their weights unpatched and in RAM.
            self.model.current_weight_patches_uuid = uuid.uuid4()
            super().partially_load(device_to, budget, *args, **kwargs)
        self._bind()
        paged.prioritize()

    def _patches_the_host(self) -> bool:
        return any(not self.paging.owner(key) for key in (*self.patches, *self.weight_wrapper_patches))

    def load(self, *args: Any, **kwargs: Any) -> None:
        self.paged.forget_graphs()  # the host is about to move its weights
        self.paging.note_modules(self.model)
        super().load(*args, **kwargs)
        self.paging.host_was_patched = self._patches_the_host()
        self._bind()

    def partially_unload(
        self, device_to: torch.device, memory_to_free: float = 0, *args: Any, **kwargs: Any
    ) -> int:
        freed = self._shed(memory_to_free)
        if (
            freed < memory_to_free
            and self.paging.unpaged_bytes > _ALWAYS_RESIDENT
            and not self.paged.stepping
        ):
            self.paged.forget_graphs()
            freed += super().partially_unload(device_to, memory_to_free - freed, *args, **kwargs)
        return freed

    def _shed(self, size: float) -> int:
        """Whichever of our models the host asks, the lowest in rank gives way."""
        paged = self.paged
        up_to_ours = [model for model in paged.arbiter.lowest_first() if model.rank <= paged.rank]
        return paged.arbiter.evict(up_to_ours, math.ceil(size), "ComfyUI needed the memory", staging_too=True)

    def detach(self, unpatch_all: bool = True, *args: Any, **kwargs: Any) -> Any:
        """Without `unpatch_all`, a clone is merely being swapped or collected."""
        if unpatch_all:
            self.paged.release("ComfyUI unloaded the model")
            if self.paged.stepping:  # a model patch asked from inside the step, which needs the rest
                return self.model
            self.paging.bound = None
            self.paging.binding.unbind()
        return super().detach(unpatch_all, *args, **kwargs)

    def pre_run(self, *args: Any, **kwargs: Any) -> None:
        other = getattr(self.model, "current_patcher", None)
        if other is not None and other.patches_uuid != self.patches_uuid:
            log.warning(
                "PagedQuant: one sampler uses two clones of %s with different LoRAs, and only one set can "
                "apply, as with the stock loader. Load the file with a second loader node.",
                self.paged.name,
            )
        adopt_entry(self.model)
        super().pre_run(*args, **kwargs)

    def cleanup(self, *args: Any, **kwargs: Any) -> None:
        """The host calls this after sampling."""
        self.paged.wait_for_timings()
        if self._reads_foreign_tensors():
            self.paged.forget_graphs()
        super().cleanup(*args, **kwargs)

    def _reads_foreign_tensors(self) -> bool:
        """Whether a step may read tensors that the host moves between prompts, under a graph's feet."""
        options = self.model_options["transformer_options"]
        patched = options.get("patches") or options.get("patches_replace") or any(self.wrappers.values())
        return bool(patched) or any(
            layer.patch and layer.patch.needs_dense for layer in self.paged.paged_layers
        )

    def patch_hook_weight_to_device(self, *args: Any, **kwargs: Any) -> None:
        if not self.paging.owner(kwargs["key"] if "key" in kwargs else args[2]):
            super().patch_hook_weight_to_device(*args, **kwargs)

    def patch_hooks(self, *args: Any, **kwargs: Any) -> None:
        # The host unpatches on its way; binding that state too would stage every adapter twice.
        was_bound = self._is_bound()
        bound, self.paging.bound = self.paging.bound, None
        try:
            super().patch_hooks(*args, **kwargs)
        finally:
            self.paging.bound = bound
        if was_bound or self.current_hooks is not None:
            self._bind()

    def unpatch_hooks(self, *args: Any, **kwargs: Any) -> None:
        had_hooks = self.current_hooks is not None
        super().unpatch_hooks(*args, **kwargs)
        if had_hooks and self._is_bound():
            self._bind()

    def patch_weight_to_device(self, key: str, device_to: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not self.paging.owner(key):
            return super().patch_weight_to_device(key, device_to, *args, **kwargs)
        return export.patched_tensor(self, key).to(device_to or self.offload_device)

    def get_key_patches(self, filter_prefix: str | None = None) -> dict[str, list[Any]]:
        """For merges and hooks: each weight, decoded and unpatched, then its patches."""
        keys = (key for key in export.weight_keys(self.model) if key.startswith(filter_prefix or ""))
        bases = {key: export.base_tensor(self, key) for key in keys}
        return {
            key: [(base, unchanged), *self.patches.get(key, ())]
            for key, base in bases.items()
            if base.is_floating_point()
        }

    def model_state_dict_for_saving(self, model: Any = None, prefix: str = "") -> dict[str, Tensor]:
        return export.stock_state_dict(self, self.model if model is None else model, prefix)

    def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> Any:
        weights = self.model_state_dict_for_saving(self.model.diffusion_model, "diffusion_model.")
        return self.model.state_dict_for_saving(weights, *args, **kwargs)

    def set_injections(self, key: str, injections: list[Any]) -> None:
        if key == BYPASS:
            self.set_attachments(BYPASS, take_loras(injections, self.paging.modules))
        super().set_injections(key, injections)

    def remove_injections(self, key: str) -> None:
        if key == BYPASS:
            self.remove_attachments(BYPASS)
        super().remove_injections(key)

    def _is_bound(self) -> bool:
        return self.paging.bound is not None and self.paging.bound() is self

    def _bind(self) -> None:
        """Gives the layers this clone's settings, patches and hooks. No page moves."""
        paging = self.paging
        if not self._is_bound():
            paging.bound = weakref.ref(self)
            self.paged.set_replay(bool(self.attachments.get(REPLAY)))
        self.paged.set_limits(self.attachments.get(LIMITS) or Limits())
        hooked = self.get_combined_hook_patches(self.current_hooks)
        hooks = {id(patch) for patches in hooked.values() for patch in patches}
        # A bypass acts last, and is no part of the weight, so like a hook it is never merged for good.
        bypasses = self.attachments.get(BYPASS, {})
        hooked |= {key: [*hooked.get(key, ()), own] for key, own in bypasses.items()}

        def merge(key: str, base: Any) -> HostMerge | None:
            patches = [*self.patches.get(key, ()), *hooked.get(key, ())]
            wrappers = self.weight_wrapper_patches.get(key, ())
            for wrapper in wrappers:
                if hasattr(wrapper, "move_to"):  # the training nodes' wrappers are made on the CPU
                    wrapper.move_to(device=self.paged.device)
            return merge_of(key, patches, wrappers, base)

        names = {key.rpartition(".")[0] for key in (*self.patches, *hooked, *self.weight_wrapper_patches)}
        merges = {
            name: (merge(f"{name}.weight", module.base_weight), merge(f"{name}.bias", module.base_bias))
            for name in sorted(names)
            if (module := paging.modules.get(name)) is not None
        }
        paging.binding.bind(merges, hooks, set(map(id, bypasses.values())))


def install(patcher: Any, paging: Paging) -> None:
    """Turns the stock patcher of a model built from our layers into ours."""
    model = patcher.model
    model.paging = paging
    # The host's loaders name their patcher's class themselves. Its clones follow `__class__`.
    patcher.__class__ = PagedPatcher
    # The layers and their model refer to each other, and the card should not wait for the collector.
    weakref.finalize(model, paging.paged.close).atexit = False
    steps.wrap(patcher)
