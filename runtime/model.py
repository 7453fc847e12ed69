"""A set of paged layers that share one VBAR, one ring and one budget."""

from __future__ import annotations

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from .. import aimdo, quant
from .budget import Surroundings, empty_cache
from .device_arbiter import Account, DeviceArbiter, cap_of
from .few_rows import FewRows
from .layer import PagedLayer, merging
from .limits import TIERS, Limits
from .plans import Plans
from .preludes import Preludes, StepSize
from .replay import Replayer
from .rewrites import Rewrites
from .settings import settings
from .staging import Staging
from .stats import Reports

log = logging.getLogger("paged_quant")
Result = TypeVar("Result")

# Counted from the clock, so that an id kept from before a restart never names another model.
_ids = itertools.count(time.time_ns() // 1_000_000)
_arbiters: dict[torch.device, DeviceArbiter[PagedModel]] = {}


def next_model_id() -> int:
    return next(_ids)


def arbiter_of(device: torch.device) -> DeviceArbiter[PagedModel]:
    return _arbiters.get(device) or _arbiters.setdefault(device, DeviceArbiter(device))


def live_models() -> list[PagedModel]:
    """Oldest first. Any thread may call."""
    models = (model for arbiter in list(_arbiters.values()) for model in arbiter.lowest_first())
    return sorted(models, key=lambda model: model.id)


class PagedModel(Reports):
    """A model's life on its device: opening, steps and closing. It is used by one thread at a time."""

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
        super().__init__()
        self.id = next_model_id()
        self.name = name
        self.dtype = dtype
        self.matmul = matmul
        self.kernels = kernels
        self.surroundings = surroundings or Surroundings()
        self.paged_layers = list(layers)
        self.limits = Limits()
        self.replayer = Replayer(self)
        self.rewrites = Rewrites(name)
        #: Serves the linear layers while text is being generated.
        self.few_rows: FewRows | None = None
        #: From a step until `unstage`. Meanwhile, reading a weight may bring pages in.
        self.loaded = False
        #: Whether a patch has changed since the first step of this turn, as those of hooks do all the time.
        self.patches_vary = False
        #: The layers of each part, such as a feed-forward, that a block or another pack may run in pieces.
        self.likely_loops: list[frozenset[int]] = []
        self._page_size = page_size or settings().page_size
        self._verify = settings().verify if verify is None else verify
        self.files = {layer.weight.source for layer in layers if layer.weight.source is not None}
        self._can_repeat = False
        self._preludes = Preludes()
        self._sources_are_current = True
        self._needs_new_pager = False
        for index, layer in enumerate(layers):
            layer.model, layer.index = self, index
        self.plans = Plans(self.paged_layers, dtype, lambda: self.arbiter.clear_a_little(self))
        self.device = aimdo.resolve_device(device)
        self.account = Account(self.device)
        self.pager = self._new_pager(self.device)
        self._open()
        self.staging = Staging(self.paged_layers)
        self.arbiter.admit(self)

    def _new_pager(self, device: torch.device, former: aimdo.Pager | None = None) -> aimdo.Pager:
        blocks = [layer.block() for layer in self.paged_layers]
        return aimdo.Pager(blocks, device, self._page_size, self.surroundings.lock_budget, former)

    def _open(self) -> None:
        self.pager.lock_sources(self.arbiter.most_pages(self))
        try:
            self.plans.make()
        except BaseException:
            self.pager.close()
            raise

    def move_to(self, device: torch.device) -> None:
        device = aimdo.resolve_device(device)
        if device != self.device:
            self._reopen(device)

    def follow_sources(self) -> None:
        """Between steps: pages the weights and the LoRAs that patches have brought, or taken away."""
        displaced = [layer for layer in self.paged_layers if layer.is_displaced]
        blocks = {each.index: each.block_of(each.weight_in_use, each.paged_factors) for each in displaced}
        if blocks and (self._needs_new_pager or not all(map(self.pager.swaps.fits, blocks, blocks.values()))):
            self._reopen(self.device)
        elif blocks:
            self.pager.replace(blocks)
            for layer in displaced:
                layer.enter_pages(layer.weight_in_use, layer.paged_factors)
            self.plans.note_change()
        self.plans.refresh()
        if blocks:
            self.prioritize()
        self._sources_are_current = True

    def retire_sources(self) -> None:
        """`follow_sources` for a model that is not expected to work soon. Stale pages are freed."""
        self._needs_new_pager |= any(layer.is_displaced for layer in self.paged_layers)
        self.follow_sources()
        self.pager.ram.retire()  # or it would be read ahead for a turn that may not come

    def _reopen(self, device: torch.device) -> None:
        """If it fails, the layers are read from their sources, and the next step tries again."""
        old, former, moves = self.pager, self.arbiter, device != self.device
        self.unstage()
        self._needs_new_pager = True
        try:
            with contextlib.closing(old):
                for layer in self.paged_layers:
                    layer.unstage(forget_plans=moves)
                if not moves:
                    self.plans.wait_for_kernels()  # Plans that are kept would not ask for theirs again.
                self.pager = self._new_pager(device, None if moves else old)
                self.device, self.account = device, Account(device) if moves else self.account
            self._open()
            self._needs_new_pager = False
        except BaseException:
            self._sources_are_current = False
            for layer in self.paged_layers:
                layer.leave_pages()
            raise
        finally:
            if self.arbiter is not former:
                former.dismiss(self)
                self.arbiter.admit(self)
            self.pager.succeed(old)
        self.set_limits(self.limits)

    @property
    def arbiter(self) -> DeviceArbiter[PagedModel]:
        return arbiter_of(self.device)

    @property
    def stepping(self) -> bool:
        """The owner of RAM must know this at every moment, so the one record of it is kept there."""
        return self.pager.ram.stepping

    @property
    def has_foreign_activations(self) -> bool:
        return self.account.has_foreign_activations

    @property
    def rank(self) -> tuple[int, int]:
        return self.pager.vbar.rank

    @property
    def held_bytes(self) -> int:
        """All that the model has on the device."""
        return self.pager.vbar.loaded_size() + self.pager.ring_bytes + self.staging.nbytes

    @property
    def replays(self) -> bool:
        return self.replayer.enabled

    @property
    def capturing(self) -> bool:
        """Whether the step is being recorded as a CUDA graph."""
        return self.replayer.capturing

    def set_replay(self, enabled: bool) -> None:
        self.replayer.enable(enabled)

    def call_or_replay(self, function: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
        """In a step: calls `function`, or replays the graph that an earlier call like this one left."""
        return self.replayer.call(function, *args)

    def forget_graphs(self) -> None:
        """For when something that a recorded step reads is about to move or change."""
        self.replayer.reset()

    def unlock_ram(self) -> None:
        """Between steps: gives the locked RAM back, until the next step."""
        self.pager.ram.unlock()

    def wait_for_timings(self) -> None:
        """Waits for the last step to end on the device, so that the statistics include it."""
        self.pager.meter.collect(wait=True)

    def set_limits(self, limits: Limits) -> None:
        self.limits, vbar = limits, self.pager.vbar
        vbar.set_tier(TIERS[limits.priority])
        vbar.set_watermark_limit(limits.floor_bytes)
        if cap_of(self) < vbar.get_watermark() * vbar.page_size:
            vbar.set_watermark(cap_of(self))

    def prioritize(self) -> None:
        """Outranks the other models of its priority. The next step takes the memory."""
        self.pager.vbar.prioritize()
        self.set_limits(self.limits)
        self.account.fresh = True
        self._preludes.begin_turn()
        if self.patches_vary:
            self.patches_vary = False
            self.replayer.reset()  # a graph may read tensors that only the bindings keep
            for layer in self.paged_layers:
                if layer.weight_in_use.is_float:
                    layer.unbind()
        self.pager.expect_loops([])  # the next prompt may be of another size

    def begin_run(self) -> None:
        """Has each layer that is rewritten as int8 checked again, on the next input that it gets."""
        self.plans.wait_for_kernels()
        self.rewrites.begin_run()

    def expect_loops(self) -> None:
        self.pager.expect_loops(self.likely_loops)

    def note_patch_change(self) -> None:
        self._sources_are_current = False
        self.staging.note_patch_change()
        self.patches_vary |= not self.account.fresh
        self.replayer.reset()

    def check_files(self) -> None:
        for file in self.files:
            file.check_unchanged()

    def unstage(self) -> int:
        """Between steps: frees everything on the device but the pages, and returns how much that was."""
        freed = self.pager.ring_bytes + self.staging.nbytes
        if self.loaded:
            self.replayer.reset()
            self.pager.drop_staging()
            self.staging.unstage()
            self.loaded = False
            empty_cache(self.device)
        return freed

    def release(self, cause: str = "released") -> None:
        """Frees all that the model has on the device, floor included. In mid-step, only the pages."""
        if self.stepping:
            self.pager.resize(0, cause)
        else:
            self.unstage()
            self.pager.vbar.set_watermark(0, cause)

    def close(self) -> None:
        """Frees the device and the locked RAM for good."""
        self.arbiter.dismiss(self)
        self.unstage()
        self.pager.close()
        # The file should close with the last layer that is still in use, not at the next collection.
        for references in (self.pager.blocks, self.paged_layers, self.plans, self.files):
            references.clear()
        self.staging = Staging([])

    def run(self, function: Callable[[], Result], shape: Hashable = None, estimate: int = 0) -> Result:
        """Calls `function` as one step, and again with fewer pages if it runs out of memory."""
        if self.stepping:
            return function()
        with self.step(shape, estimate):
            self._can_repeat = True
            try:
                return self.retrying(function, self._abandon_attempt)
            finally:
                self._can_repeat = False

    def run_prelude(
        self, function: Callable[[], Result], name: Hashable = None, estimate: Callable[[], int] = lambda: 0
    ) -> Result:
        """`run` for a call that may use some layers ahead of the steps. If it uses none, nothing is done.

        From its first layer on it is one step, with prefetch, that teaches nothing about the others. It gets
        the pages of the step that followed the last prelude of this `name`, or else leaves room for
        `estimate()` bytes of activations.
        """
        preludes = self._preludes
        if self.stepping or preludes.begin:
            return function()

        def begin() -> None:
            preludes.begin, is_planned = None, preludes.awaits_a_step
            size = preludes.note_prelude(name) or StepSize(None, estimate())
            stack.enter_context(self._step(*size, whole=False, prelude=True, is_planned=is_planned))

        with contextlib.ExitStack() as stack:
            preludes.begin = begin
            try:
                return self.retrying(function, self._abandon_attempt)
            finally:
                preludes.begin = None

    def may_retry_layer(self, error: RuntimeError) -> bool:
        """For a layer that has just failed: whether to free pages and call it again."""
        if self.capturing or not self.surroundings.is_shortage(error, self.device):
            return False
        if self.surroundings.is_recording():
            # The recording must end here, before the error travels up and frees the callers' temporaries.
            self.surroundings.before_retry()
            if self._can_repeat:
                return False
        return self.arbiter.can_relieve(self)

    def relieve(self) -> None:
        """In a step that ran out of memory, while no layer is at work: frees some."""
        self.arbiter.relieve(self)

    @contextlib.contextmanager
    def step(self, shape: Hashable = None, estimate: int = 0, whole: bool = True) -> Iterator[None]:
        """Pins the pages and prefetches while the layers are called.

        `shape` names the size of the input; `estimate` stands for its activations until they are seen.
        A step that is not `whole` covers a stray call of one layer, and teaches nothing.
        """
        if not whole and not self.stepping and self._preludes.begin and merging.get() is not self:
            self._preludes.begin()
        with self._step(shape, estimate, whole):
            yield

    @contextlib.contextmanager
    def _step(
        self, shape: Hashable, estimate: int, whole: bool, prelude: bool = False, is_planned: bool = False
    ) -> Iterator[None]:
        if self.stepping:
            yield
            return
        self.check_files()
        if not self._sources_are_current:
            self.follow_sources()
        self.plans.wait_for_kernels()
        pager, account, completed = self.pager, self.account, False
        self.loaded = True
        account.begin_step()
        resident = pager.vbar.loaded_size()
        if whole:
            self._preludes.note_step(StepSize(shape, estimate))
        if whole or (account.fresh and not is_planned):
            resident = self.arbiter.plan(
                self, shape, estimate + self.plans.scratch_bytes, self.staging.lacking_bytes()
            )
            account.fresh = prelude  # the first whole step is still the first of its turn
        cause = "watermark" if resident == cap_of(self) else "activations or another program"
        try:
            pager.begin(resident, cause, prefetch=whole and not self.replayer.graphs, timed=whole)
            if prelude:
                pager.course.expect_prelude()
            self.retrying(self.stage, lambda: None)
            account.activations.start()
            yield
            self.check_files()  # a step that read from two versions of a file must not count
            if self._verify and whole:
                self._verify_pages()
            completed = True
        except aimdo.OutOfDeviceMemory as error:
            raise self.arbiter.explain(self) from error
        finally:
            pager.end(learn=completed and (whole or prelude))
            self.rewrites.end_step()
            account.has_foreign_activations |= self.surroundings.allocates_activations()
            account.activations.finish(shape, completed and whole and not self.replayer.graphs)

    def retrying(self, attempt: Callable[[], Result], before_retry: Callable[[], None]) -> Result:
        """In a step: calls `attempt` again, with fewer pages, for as long as it runs out of memory."""
        while True:
            try:
                return attempt()
            except RuntimeError as error:
                if not self.stepping or not self.surroundings.is_shortage(error, self.device):
                    raise
                self.surroundings.before_retry()
                if not self.arbiter.can_relieve(self):
                    raise self.arbiter.explain(self) from error
            # Out here the traceback no longer holds the failed attempt's activations.
            before_retry()
            self.relieve()

    def _abandon_attempt(self) -> None:
        log.warning("PagedQuant: %s ran out of memory; it frees pages and repeats the step.", self.name)
        self.pager.repeat_step()

    def stage(self) -> None:
        """In a step: puts the biases, small scales and adapters on the device, where they are not yet."""
        with self.surroundings.lasting_allocations():
            self.staging.stage(self.device)

    def _verify_pages(self) -> None:
        try:
            self.pager.verify()
        except aimdo.CorruptPage as error:
            raise aimdo.CorruptPage(
                f"{self.name}: {error}. They will be loaded again; if it recurs, suspect the card's memory, "
                "an overclock, or another node that writes to weights."
            ) from None
