"""One model's blocks: the low addresses stay in pages, and the rest streams through a ring."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence

from .backends import DeviceLike, get_backend
from .course import Course
from .errors import AimdoError, CorruptPage, OutOfDeviceMemory
from .graphs import Graphs
from .meter import Meter
from .policy import placement
from .policy.loops import Loop
from .policy.pages import round_up
from .policy.ram import Need, Tier
from .policy.schedule import Schedule
from .prefetch import Prefetcher
from .ram import DEFAULT_LOCK_BUDGET, LockBudget, RamClient, Use
from .sources import Block
from .swaps import Swaps
from .vbar import PAGE_SIZE, ModelVBAR, Signature
from .verifier import Verifier
from .workers import run_off_workers

log = logging.getLogger("paged_quant")

_HALF_EDITED = object()


def _give_back(prefetcher: Prefetcher, meter: Meter, ram: RamClient, swaps: Swaps) -> None:
    try:
        swaps.writes.close()
        swaps.former.clear()
        prefetcher.close()
        meter.close()
    finally:
        ram.close()


class Pager:
    """Used by one thread at a time:

    pager.begin(resident_bytes)
    address = pager.acquire(index); ...queue the work...; pager.release()   # one block at a time
    pager.end()

    The kept pages are pinned from `begin` to `end`. In between steps, other VBARs may take them. A few
    blocks that a step goes through again and again are a loop, and stay in the ring until it moves on.

    The pager decides where blocks lie. Its `Schedule` learns the route of a step, its `course` steers the
    `Prefetcher` along that route or a detour, its `swaps` exchange blocks, `graphs` lends the ring to CUDA
    graphs, and `ram` speaks to the owner of RAM.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        device: DeviceLike,
        page_size: int = PAGE_SIZE,
        lock_budget: LockBudget = DEFAULT_LOCK_BUDGET,
        former: Pager | None = None,
    ) -> None:
        """It takes over the locks and lessons of the same layers' `former` pager, which is to be closed."""
        self.backend = get_backend(device)
        if former is not None:
            former._lend_extents(blocks)
        self.blocks = list(blocks)
        self._sizes = [block.size for block in blocks]
        self.total_bytes = sum(self._sizes)
        try:
            self.vbar = ModelVBAR(self.total_bytes, device, page_size)
        except AimdoError as error:
            log.warning("PagedQuant streams every layer on every step: %s.", str(error))
            self.vbar = ModelVBAR(0, device, page_size)
        self.vbar.alloc(self.vbar.max_size)
        self.meter = Meter(self.backend)
        self._schedule = Schedule([block.size if block.streamable else None for block in blocks])
        self._prefetcher = Prefetcher(self.backend, self.blocks, self.meter, lock_budget)
        #: For an acquired block, the name of the `edit` that its bytes have had, or None.
        self.edits: Sequence[Hashable] = self._prefetcher.edits
        self._verifier = Verifier(self.backend, self.blocks)
        self.swaps = Swaps(self.backend, lock_budget, self.blocks, self._prefetcher, self._verifier)
        self.vbar.on_unmap(self.swaps.writes.finish_pages)

        self._placed_by_work = not self.backend.asynchronous
        if former is not None and former._schedule.order.learned:
            self._take_lessons(former)
        self.offsets = self._place_by_work()
        self._layout_changes = self._address_changes = 0
        self._signature: Signature | None = None
        self._pinned_bytes = 0
        #: The pages of the latest step, which the next will probably have too.
        self._kept_bytes = self.page_bytes

        self.course = Course(self._schedule, self._prefetcher)
        self._taken = False
        self._last_stream: int | None = None

        #: What `_needs` was when RAM was last planned for a step, and the pages that were unfilled when told.
        self._planned_for, self._unfilled = self._needs(), len(self.blocks)
        gauge, former_ram = self.vbar.loaded_size_gauge(), former.ram if former else None
        self.ram: RamClient = RamClient(self.backend, lock_budget, self._uses(), gauge, former=former_ram)
        self.graphs = Graphs(self.blocks, self._schedule, self.course, self._prefetcher, self.meter, self.ram)
        # RAM that stayed locked after its owner went would give stale bytes to whatever lay there next.
        self._give_back = functools.partial(_give_back, self._prefetcher, self.meter, self.ram, self.swaps)
        self._cleanup = weakref.finalize(self, run_off_workers, self._give_back)
        self._cleanup.atexit = False
        self._closing = threading.RLock()  # a close that a worker began may still be under way

    @property
    def address_version(self) -> int:
        """Changes when any block's address, in the pages, the ring or locked RAM, may have."""
        return self._address_changes + self.swaps.count + self.ram.unlocks

    @property
    def layout_version(self) -> int:
        """Changes when blocks move to other offsets, or others take their places."""
        return self._layout_changes + self.swaps.count

    @property
    def full_ring_bytes(self) -> int:
        """The ring's size while anything is streamed."""
        return self._schedule.ring_bytes

    @property
    def ring_bytes(self) -> int:
        return self._prefetcher.ring_bytes

    @property
    def page_bytes(self) -> int:
        """What the pages take when all are resident."""
        return self.vbar.get_nr_pages() * self.vbar.page_size

    def needs_ring(self, resident_bytes: int) -> bool:
        return resident_bytes < self.total_bytes and any(
            self.offsets[block] + self._sizes[block] > resident_bytes for block in self._schedule.called
        )

    def lock_sources(self, resident_bytes: int | None = None) -> None:
        """Starts bringing what copies come from into RAM. Worth calling well ahead of the first step.

        `resident_bytes` is a guess at that step's pages. What lies above them is the first to be locked.
        """
        if resident_bytes is not None:
            self._kept_bytes = resident_bytes
        self.ram.share(self._uses())

    def block_tiers(self) -> list[Tier]:
        """Where each block waits now, going by its first extent. Any thread may call."""
        firsts = (block.parts[0][1] for block in list(self.blocks))
        return [Tier.LOCKED if first.locked_address else min(first.tier, Tier.CACHED) for first in firsts]

    def begin(
        self, resident_bytes: int, cause: str = "watermark", prefetch: bool = True, timed: bool = True
    ) -> None:
        """Starts a step with at most `resident_bytes` in pages. `end` follows even if this raises."""
        self._taken = False
        self.course.begin_step()
        self.ram.begin_step()
        self._follow_last_step()
        if timed:
            self.meter.begin_step()
        self.resize(resident_bytes, cause)
        if prefetch:
            self._prefetcher.start_step()

    def resize(self, resident_bytes: int, cause: str) -> None:
        """Changes the kept pages in mid-step, while no block is acquired."""
        try:
            self._unpin()
            signature = self._pin(resident_bytes, cause)
            self._improve_placement()
            moved, self._kept_bytes = signature != self._signature, self._pinned_bytes
            if moved:
                self._rehome(signature)
            self.ram.settle(self._uses() if moved or self._needs() != self._planned_for else None)
            self._planned_for = self._needs()
        except BaseException:
            self._signature = None
            self._prefetcher.forget()
            raise

    def acquire(self, block: int) -> int:
        """The block's address, for work on the current stream. 0 if it is absent and not streamable."""
        self.course.trace.append(block)
        if address := self._prefetcher.reach(block):
            return address
        if not self._prefetcher.homes[block] and block not in self._schedule.called:
            if not self.blocks[block].streamable:
                return 0
            self._make_way_for(block)
        self._taken = True
        return self._prefetcher.take(block)

    def release(self) -> None:
        """Follows an `acquire`, once the work on the block is queued."""
        if self._taken:
            self._taken = False
            self._prefetcher.advance()

    def end(self, learn: bool = True) -> None:
        is_rerouted = False
        try:
            if is_rerouted := self.course.end_step(learn):
                self._restart()
            self.meter.end_step()
        finally:
            try:
                self._unpin()
            finally:
                is_filled = self._unfilled != self._prefetcher.ready.count(0)
                has_news = is_rerouted or is_filled or self._needs() != self._planned_for
                self.ram.end_step(self._uses() if has_news else None)

    def edit(self, block: int, address: int, name: Hashable, change: Callable[[], None]) -> None:
        """Has `change` work on an acquired block in place, after undoing any earlier edit."""
        if self.is_resident(block):
            if self._prefetcher.capturing:  # a capture would record the edit, and not make it
                raise RuntimeError(f"{self.blocks[block].name} is used in two forms in one step")
            self._address_changes += 1  # a captured graph expects the bytes as they were
        self.blocks[block].wait()  # they may be on their way to RAM from here
        self._verifier.forget(block)
        was_edited = self.edits[block] is not None
        self._prefetcher.note_edit(block, _HALF_EDITED)
        if was_edited:
            self.fetch(block, address)
        change()
        self._prefetcher.note_edit(block, name)

    def fetch(self, block: int, address: int) -> None:
        """Copies a block from its source to any place on the device, for work on the current stream."""
        with contextlib.nullcontext() if self.ram.stepping else self.ram.keeping_locks():
            self._prefetcher.fetch(block, address)

    def replace(self, blocks: Mapping[int, Block]) -> None:
        """Between steps: pages these blocks in the places of others, which they must fit."""
        self._follow_last_step()
        self.swaps.replace(blocks)
        self.lock_sources()

    def adopt(self, index: int, block: Block, addresses: Sequence[int], owner: object) -> None:
        """On a detour: pages a block that fits, and whose parts the current stream has just made."""
        self.course.trace.append(index)
        if is_queued := self._prefetcher.is_queued(index):
            self.course.steer()  # Nothing that was copied ahead for this place may be used.
        self.swaps.adopt(index, block, addresses, owner, self.vbar)
        if is_queued:
            self._prefetcher.start_step()

    def is_called(self, block: int) -> bool:
        """Whether steps are expected to use the block, so that acquiring it disturbs nothing."""
        return block in self._schedule.called

    def in_loop(self, block: int) -> bool:
        return bool(self._schedule.loops[block])

    def expect_loops(self, loops: Sequence[Loop]) -> None:
        """While no block is acquired: spares the first step from finding them out by copying again."""
        if self._schedule.expect_loops(loops):
            self._restart()

    def repeat_step(self) -> None:
        """The step starts over, after an attempt that failed midway."""
        self._taken = False
        self.course.repeat_step()

    def is_resident(self, block: int) -> bool:
        return bool(self._prefetcher.ready[block])

    def verify(self) -> None:
        """In a step: checks each resident block against its source. Bad ones are refilled when next used."""
        altered = [
            block
            for block, address in enumerate(self._prefetcher.ready)
            if address and self._verifier.differs(block, address, is_edited=self.edits[block] is not None)
        ]
        for block in altered:
            self._prefetcher.note_contents(block, is_filled=False)
        if altered:
            name, page = self.blocks[altered[0]].name, self.offsets[altered[0]] // self.vbar.page_size
            others = f" and of {len(altered) - 1} more" if altered[1:] else ""
            raise CorruptPage(f"the resident bytes of {name} (page {page}){others} were altered")

    def succeed(self, old: Pager) -> None:
        """Whoever watches the statistics of a model that gets a new pager sees counters that only grow."""
        self._layout_changes = old.layout_version + 1 - self.swaps.count
        for counter in ("bytes_loaded", "bytes_streamed", "stall_seconds"):
            setattr(self.meter, counter, getattr(old.meter, counter))

    def drop_staging(self) -> None:
        """Between steps: frees the ring and the other means of copying. The next step makes them again."""
        self._prefetcher.close()
        self.meter.close()
        self.swaps.writes.rest()
        self._address_changes += 1

    def close(self) -> None:
        """Frees everything now. If a call fails, the rest is freed when the pager is collected."""
        run_off_workers(self._close)

    def _lend_extents(self, blocks: Sequence[Block]) -> None:
        self.swaps.writes.finish()
        for block, own in zip(blocks, self.blocks, strict=True):
            block.take_extents_of(own)

    def _take_lessons(self, former: Pager) -> None:
        """Or each LoRA that came or went would cost a step of wrong guesses and a second filling."""
        self._schedule.inherit(former._schedule)
        self._placed_by_work = former._placed_by_work
        for block, theirs in zip(self.blocks, former.blocks, strict=True):
            block.work = theirs.work

    def _place_by_work(self) -> list[int]:
        order = [block for block in self._schedule.order.blocks if self.blocks[block].streamable]
        return placement.place(self._sizes, order, [block.work for block in self.blocks])

    def _close(self) -> None:
        with self._closing:
            self._address_changes += 1
            self._give_back()
            self.vbar.close()
            self._cleanup.detach()

    def _follow_last_step(self) -> None:
        """Copies are ordered against the current stream alone, so a step on a new one waits for the old."""
        stream = self.backend.current_stream()
        if self._last_stream is not None and self._last_stream != stream:
            self._prefetcher.follow(stream, self._last_stream)
        self._last_stream = stream

    def _needs(self) -> tuple[int, int]:
        """Changes when the blocks, or how often steps copy them, do."""
        return self._schedule.version, self.swaps.count

    def _uses(self) -> list[Use]:
        positions = {block: position for position, block in enumerate(self._schedule.order.blocks)}
        once, self._unfilled = self._schedule.of_preludes_alone(), self._prefetcher.ready.count(0)
        uses: list[Use] = []
        for index, block in sorted(enumerate(self.blocks), key=lambda pair: self.offsets[pair[0]]):
            end = self.offsets[index] + block.size
            if index not in self._schedule.called:
                need = Need.UNUSED
            elif end > self._kept_bytes:
                need = Need.TO_FILL if index in once else Need.STREAMED
            else:
                need = Need.RESIDENT if self._prefetcher.ready[index] else Need.TO_FILL
            # Locking and unlocking hold up the steps. So what no step will copy stays as it is, if it may.
            if former := self.swaps.former.get(index):
                uses += (Use(extent, Need.UNUSED, only_if_locked=True) for _, extent in former.parts)
            if block.streamable:
                position = positions.get(index, 0)
                uses += (Use(extent, need, position, end, bool(former)) for _, extent in block.parts)
        return uses

    def _make_way_for(self, block: int) -> None:
        """Fits the ring to a block that is to be streamed and was not expected."""
        self._schedule.note_called(block)
        if (growth := self.full_ring_bytes - self.ring_bytes) > 0:
            # The rest of the free memory is for the step's activations.
            lack = max(0, growth - self.backend.memory()[0] // 2)
            self.resize(max(0, self._pinned_bytes - lack), f"room to stream {self.blocks[block].name}")

    def _unpin(self) -> None:
        size, self._pinned_bytes = self._pinned_bytes, 0
        self.vbar.unpin(self.vbar.base_addr, size)

    def _pin(self, resident_bytes: int, cause: str) -> Signature:
        """Settles for fewer pages where memory is shorter than the caller thought."""
        page = self.vbar.page_size
        size = min(resident_bytes // page * page, self.page_bytes)
        while True:
            self.vbar.set_watermark(size, cause)
            try:
                self._set_ring(size)
            except OutOfDeviceMemory:
                if not size:
                    raise
            else:
                if (signature := self.vbar.fault(self.vbar.base_addr, size)) is not None:
                    self._pinned_bytes = size
                    return signature
            size -= round_up(size // 16 + 1, page)
            cause = "out of memory"

    def _restart(self) -> None:
        self._address_changes += 1
        self.course.steer()

    def _set_ring(self, resident_bytes: int) -> None:
        size = self.full_ring_bytes if self.needs_ring(resident_bytes) else 0
        if size != self.ring_bytes:
            self._prefetcher.set_ring(size)
            self._restart()

    def _improve_placement(self) -> None:
        """Moves the blocks, once, if what the steps have taught is worth filling the pages again."""
        order, resident_bytes = self._schedule.order, self._pinned_bytes
        if self._placed_by_work or not order.learned or not resident_bytes or not self.ring_bytes:
            return
        if self.swaps.writes.is_busy:  # The pages hold bytes that are nowhere else yet.
            return
        self._placed_by_work = True
        work, better = [block.work for block in self.blocks], self._place_by_work()
        now, then = (
            placement.traffic(self._sizes, order.blocks, work, offsets, resident_bytes)
            for offsets in (self.offsets, better)
        )
        tiers = self.block_tiers()
        from_disk = any(
            tiers[block] is Tier.DISK for block in self._schedule.called - self._schedule.of_preludes_alone()
        )
        if placement.is_worth_moving(now, then, self.ring_bytes, resident_bytes if from_disk else 0):
            self.offsets, self._signature = better, None
            self._layout_changes += 1

    def _rehome(self, signature: Signature) -> None:
        """Forgets the blocks whose pages were lost, and gives a home to those that now have pages."""
        page, old = self.vbar.page_size, self._signature or ()
        intact = next((i for i, (a, b) in enumerate(zip(old, signature, strict=False)) if a != b), len(old))
        ends = [offset + size for offset, size in zip(self.offsets, self._sizes, strict=True)]
        homes = [
            self.vbar.base_addr + offset if end <= len(signature) * page else 0
            for offset, end in zip(self.offsets, ends, strict=True)
        ]
        self._prefetcher.rehome(homes, lambda block: ends[block] <= intact * page)
        self._restart()
        self._signature = signature
