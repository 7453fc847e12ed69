"""A set of paged layers that share one VBAR, one ring and one budget."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from .. import aimdo, quant
from . import registry, stats
from .adapters import StagedPatch
from .budget import MIB, Activations, Surroundings, empty_cache, torch_memory
from .constants import Constants
from .layer import PagedLayer
from .limits import TIERS, Limits
from .out_of_memory import explain, is_out_of_memory
from .replay import Replayer
from .settings import settings

log = logging.getLogger("paged_quant")
Result = TypeVar("Result")

# Free memory wavers. Growing only by a clear margin, and not to the brim, keeps the pages still.
_WORTH_GROWING = 128 * MIB
_WORTH_RECAPTURING = 1024 * MIB
_BRIM = 48 * MIB
_FIRST_RELIEF = 256 * MIB


class PagedModel:
    """Used by one thread at a time. `stats` and `layers` may be called from any."""

    def __init__(
        self,
        name: str,
        layers: Sequence[PagedLayer],
        device: torch.device | str | int,
        dtype: torch.dtype,
        *,
        matmul: str = "auto",
        kernels: str = "auto",
        page_size: int | None = None,
        verify: bool | None = None,
        surroundings: Surroundings | None = None,
    ) -> None:
        for option, value, choices in (
            ("matmul", matmul, quant.MATMUL_MODES),
            ("kernels", kernels, quant.KERNEL_CHOICES),
        ):
            if value not in choices:
                raise ValueError(f"{option} is {value!r}. Choose one of: {', '.join(choices)}.")
        self.id = registry.next_model_id()
        self.name = name
        self.dtype = dtype
        self.matmul = matmul
        self.kernels = kernels
        self.surroundings = surroundings or Surroundings()
        self.paged_layers = list(layers)
        self.limits = Limits()
        self.replayer = Replayer(self)
        #: Whether the model is in use, so that reading a weight may bring pages in.
        self.active = False
        self.stepping = False
        self.has_foreign_activations = False
        self.adapter_bytes = 0
        self.constant_bytes = 0
        self._page_size = page_size or settings().page_size
        self._verify = settings().verify if verify is None else verify
        self._files = {layer.weight.source for layer in layers if layer.weight.source is not None}
        self._patches_staged = True
        self._just_prioritized = True
        self._relief = 0
        for index, layer in enumerate(layers):
            layer.model, layer.index = self, index
        self._open(aimdo.resolve_device(device))
        self._constants = Constants(layers)
        registry.register(self)

    def _open(self, device: torch.device) -> None:
        blocks = [layer.block() for layer in self.paged_layers]
        self.pager = aimdo.Pager(blocks, device, self._page_size, self.surroundings.lock_budget)
        self.device = device
        self._activations = Activations(device)
        self.pager.lock_sources()
        try:
            self.plans = self._plan_kernels()
        except BaseException:
            self.pager.close()
            raise
        self._scratch_bytes = max((plan.scratch_bytes for plan in self.plans), default=0)

    def _plan_kernels(self) -> list[Any]:
        """Loading a kernel takes device memory, of which other models may have left none."""
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            return [layer.plan(self.dtype) for layer in self.paged_layers]
        registry.evict(self._others(), _FIRST_RELIEF, f"room for {self.name}", staging_too=True)
        self.surroundings.make_room(self.device, _FIRST_RELIEF)
        empty_cache(self.device)
        return [layer.plan(self.dtype) for layer in self.paged_layers]

    def move_to(self, device: torch.device) -> None:
        device = aimdo.resolve_device(device)
        if device != self.device:
            self.unstage()
            self.pager.close()
            for layer in self.paged_layers:
                layer.unstage(forget_plans=True)
            self._open(device)
            self.set_limits(self.limits)

    @property
    def rank(self) -> tuple[int, int]:
        return self.pager.vbar.rank

    @property
    def staging_bytes(self) -> int:
        return self.pager.ring_bytes + self.constant_bytes

    @property
    def held_bytes(self) -> int:
        """All that the model has on the device."""
        return self.pager.vbar.loaded_size() + self.staging_bytes + self.adapter_bytes

    def stats(self) -> dict[str, Any]:
        return stats.describe(self)

    def layers(self) -> list[dict[str, Any]]:
        return stats.describe_layers(self)

    def set_limits(self, limits: Limits) -> None:
        self.limits, vbar = limits, self.pager.vbar
        vbar.set_tier(TIERS[limits.priority])
        vbar.set_watermark_limit(limits.floor_bytes)
        if self._cap() < vbar.get_watermark() * vbar.page_size:
            vbar.set_watermark(self._cap())

    def prioritize(self) -> None:
        """Outranks the other models of its priority. The next step takes the memory."""
        self.pager.vbar.prioritize()
        self.set_limits(self.limits)
        self._just_prioritized = True

    def note_patch_change(self) -> None:
        self._patches_staged = False
        self.replayer.reset()

    def check_files(self) -> None:
        for file in self._files:
            file.check_unchanged()

    def unstage(self) -> int:
        """Between steps: frees everything on the device but the pages, and returns how much that was."""
        freed = self.staging_bytes + self.adapter_bytes
        if self.active:
            self.replayer.reset()
            self.pager.drop_staging()
            for layer in self.paged_layers:
                layer.unstage()
            self.constant_bytes = self.adapter_bytes = 0
            self.active = False
            empty_cache(self.device)
        return freed

    def release(self, cause: str = "released") -> None:
        """Between steps: frees all that the model has on the device, floor included."""
        self.unstage()
        self.pager.vbar.set_watermark(0, cause)

    def close(self) -> None:
        """Frees the device and the locked RAM for good."""
        registry.unregister(self)
        self.unstage()
        self.pager.close()
        # The file should close with the last layer that is still in use, not at the next collection.
        for references in (self.pager.blocks, self.paged_layers, self.plans, self._files):
            references.clear()
        self._constants = Constants([])

    def run(self, function: Callable[[], Result], shape: Hashable = None, estimate: int = 0) -> Result:
        """Calls `function` as one step, and again with fewer pages if it runs out of memory."""
        if self.stepping:
            return function()
        with self.step(shape, estimate):
            while True:
                try:
                    return function()
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    if not self.can_relieve():
                        raise self._explain() from error
                # Out here the traceback no longer holds the failed attempt's activations.
                log.warning(
                    "PagedQuant: %s ran out of memory; it frees pages and repeats the step.", self.name
                )
                self.surroundings.before_retry()
                self.relieve()
                self.pager.repeat_step()

    @contextlib.contextmanager
    def step(self, shape: Hashable = None, estimate: int = 0, whole: bool = True) -> Iterator[None]:
        """Pins the pages and prefetches while the layers are called.

        `shape` names the size of the input; `estimate` stands for its activations until they are seen.
        A step that is not `whole` covers a stray call of one layer, and teaches nothing.
        """
        if self.stepping:
            yield
            return
        self.check_files()
        pager, completed = self.pager, False
        self.active, self._relief = True, _FIRST_RELIEF
        resident = pager.vbar.loaded_size()
        if whole or self._just_prioritized:
            resident = self._budget(shape, estimate + self._scratch_bytes)
        cause = "watermark" if resident == self._cap() else "activations or another program"
        try:
            pager.begin(resident, cause, prefetch=whole and not self.replayer.graphs, timed=whole)
            self.stepping = True
            self._stage()
            self._activations.start()
            yield
            self.check_files()  # a step that read from two versions of a file must not count
            if self._verify and whole:
                self._verify_pages()
            self.has_foreign_activations |= self.surroundings.allocates_activations()
            completed = whole
        except aimdo.OutOfDeviceMemory as error:
            raise self._explain() from error
        finally:
            self.stepping = False
            pager.end(learn=completed)
            self._activations.finish(shape, completed)

    def can_relieve(self) -> bool:
        return not self.replayer.capturing and self._relief > 0

    def relieve(self) -> None:
        """In a step that ran out of memory: frees some, and twice as much the next time."""
        size, self._relief = self._relief, 2 * self._relief
        self.replayer.reset()
        self._activations.measure()
        before = aimdo.device_memory(self.device)[0]
        self._take_from_others(size, fresh=True)
        size -= max(0, aimdo.device_memory(self.device)[0] - before)
        resident = self.pager.vbar.loaded_size()
        if size > 0 and resident:
            ring_to_come = self.pager.full_ring_bytes - self.pager.ring_bytes
            self.pager.resize(max(0, resident - size - ring_to_come), "out of memory")
        elif size > 0 and not registry.evict(self._others(), size, "out of memory", staging_too=True):
            self._relief = 0  # one more attempt, with the emptied cache

    def _cap(self) -> int:
        page = self.pager.vbar.page_size
        cap = self.limits.cap_bytes
        return self.pager.page_bytes if cap is None else min(cap // page * page, self.pager.page_bytes)

    def _others(self) -> list[PagedModel]:
        return [model for model in registry.lowest_first(self.device) if model is not self]

    def _take_from_others(self, size: int, fresh: bool) -> None:
        outranked = [model for model in self._others() if model.rank < self.rank]
        # Two models that take turns would otherwise stage again on every step.
        size -= registry.evict(outranked, size, f"room for {self.name}", staging_too=fresh)
        if size > 0 and self.limits.priority != "low":
            self.surroundings.make_room(self.device, size)

    def _budget(self, shape: Hashable, estimate: int) -> int:
        """Makes what room it may, and returns the bytes of pages for this step."""
        pager, cap = self.pager, self._cap()
        fresh, self._just_prioritized = self._just_prioritized, False
        resident = pager.vbar.loaded_size()
        held = resident + pager.ring_bytes
        ring = pager.full_ring_bytes
        ideal = cap + (ring if pager.needs_ring(cap) else 0)
        need = self._activations.expected(shape, estimate)
        if fresh and self.has_foreign_activations:  # from the second step on, the free memory shows them
            need = max(need, estimate)
        apart = self.surroundings.headroom(self.device) + self._unstaged_bytes() + self.replayer.reserve(need)

        def available() -> int:
            return held - apart + self._activations.spare(shape, need, ideal - held + apart)

        room = available()
        if room < ideal and (fresh or self._others() or room < held):
            self._take_from_others(ideal - room + _BRIM, fresh)
            room = available()
        if room < min(ring, ideal):  # even a model of low priority gets to run
            registry.evict(self._others(), ring - room, f"room for {self.name}")
            room = available()

        target = cap if room >= ideal else max(0, min(cap, room - ring))
        if resident < target < cap:
            worth = _WORTH_RECAPTURING if self.replayer.graphs else _WORTH_GROWING
            target = target - _BRIM if target - resident >= worth else resident
        if fresh:
            self._take_locked_ram(pager.total_bytes - target)
        return target

    def _take_locked_ram(self, streamed_bytes: int) -> None:
        """Where locked RAM is scarce, it goes to the model that is about to stream."""
        budget = self.surroundings.lock_budget
        for other in self._others():
            if budget.room() + self.pager.locker.locked_bytes < streamed_bytes and not other.stepping:
                other.pager.unlock_sources()
        self.pager.lock_sources()

    def _unstaged_bytes(self) -> int:
        if self.constant_bytes and self._patches_staged:
            return 0
        patches = (layer.patch for layer in self.paged_layers if layer.patch and not layer.staged)
        return self._constants.nbytes - self.constant_bytes + sum(p.device_bytes(self.dtype) for p in patches)

    def _stage(self) -> None:
        while True:
            try:
                with self.surroundings.lasting_allocations():
                    return self._stage_what_is_missing()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if not self.can_relieve():
                    raise self._explain() from error
            self.relieve()

    def _stage_what_is_missing(self) -> None:
        if not self.constant_bytes:
            self._constants.stage(self.device)
            self.constant_bytes, self._patches_staged = self._constants.nbytes, False
        if not self._patches_staged:
            for layer in self.paged_layers:
                if layer.patch is not None and layer.staged is None:
                    layer.staged = StagedPatch(layer.patch, layer.weight.shape, self.device, self.dtype)
            self.adapter_bytes = sum(layer.staged.nbytes for layer in self.paged_layers if layer.staged)
            self._patches_staged = True

    def _verify_pages(self) -> None:
        try:
            self.pager.verify()
        except aimdo.CorruptPage as error:
            raise aimdo.CorruptPage(
                f"{self.name}: {error}. They will be loaded again; if it recurs, suspect the card's memory, "
                "an overclock, or another node that writes to weights."
            ) from None

    def _explain(self) -> RuntimeError:
        models = registry.lowest_first(self.device)
        in_torch = sum(model.adapter_bytes + model.constant_bytes for model in models)
        floors = sum(min(m.limits.floor_bytes, m.pager.vbar.loaded_size()) for m in self._others())
        activations = max(0, torch_memory(self.device)[1] - in_torch)
        return explain(self.name, self.device, sum(model.held_bytes for model in models), floors, activations)
