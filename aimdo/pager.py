"""One model's blocks: the low addresses stay in pages, and the rest streams through a ring."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from .backends import DeviceLike, get_backend
from .errors import AimdoError, CorruptPage, OutOfDeviceMemory
from .meter import Meter
from .policy import placement
from .policy.loops import Loop, find_loops, number_loops
from .policy.order import ExecutionOrder, first_rounds, without_repeats
from .policy.pages import round_up
from .policy.ram import Need, Tier
from .prefetch import Prefetcher
from .ram import DEFAULT_LOCK_BUDGET, LockBudget, RamClient, Use
from .sources import Block
from .vbar import PAGE_SIZE, ModelVBAR, Signature
from .verifier import Verifier
from .workers import run_off_workers
from .write_back import MOST_LOOSE_BYTES, WriteBack

log = logging.getLogger("paged_quant")

_HALF_EDITED = object()
# A block may take a larger one's place if it fills this much of it.
_LEAST_FILLED = 7 / 8


def _give_back(prefetcher: Prefetcher, meter: Meter, ram: RamClient, write_back: WriteBack) -> None:
    try:
        write_back.close()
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
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        device: DeviceLike,
        page_size: int = PAGE_SIZE,
        lock_budget: LockBudget = DEFAULT_LOCK_BUDGET,
    ) -> None:
        self.backend = get_backend(device)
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
        self._prefetcher = Prefetcher(self.backend, self.blocks, self.meter, lock_budget)
        self._ready = self._prefetcher.ready
        #: For an acquired block, the name of the `edit` that its bytes have had, or None.
        self.edits = self._prefetcher.edits
        self._verifier = Verifier(self.backend, self.blocks)
        self._write_back = WriteBack(self.backend, lock_budget)
        self.vbar.on_unmap(self._write_back.finish_pages)
        #: The blocks in whose places others were adopted. They are likely to come back.
        self._former: dict[int, Block] = {}
        self.offsets = placement.place(self._sizes, self._prefetcher.order.blocks, self._sizes)
        #: The blocks that steps have used, or until the first step, are guessed to use. They size the ring.
        self._called: set[int] = set()
        #: The order of a prelude, and all the blocks that preludes have used. Those count as called.
        self._prelude = ExecutionOrder(self._prefetcher.order.blocks)
        self._of_preludes: set[int] = set()
        self._in_prelude = False
        self._needs_changed = False
        self.full_ring_bytes = 0
        self._note_called(self._prefetcher.order.blocks)
        #: Changes when blocks move to other offsets, or others take their places.
        self.layout_version = 0
        self._address_changes = 0
        self._placed_by_work = not self.backend.asynchronous
        self._signature: Signature | None = None
        self._pinned_bytes = 0
        #: The pages of the latest step, which the next will probably have too.
        self._kept_bytes = self.page_bytes
        self._unfilled = len(self.blocks)
        self.ram = RamClient(self.backend, lock_budget, self._uses(), self.vbar.loaded_size_gauge())
        self._trace: list[int] = []
        #: What the step had used when its first part became a graph. What follows would mislead.
        self._lesson: list[int] | None = None
        self._taken = False
        self._seen_loops: list[Loop] = []
        self._expected_loops: list[Loop] = []
        self._current_loop = 0
        self._last_stream: int | None = None
        # RAM that stayed locked after its owner went would give stale bytes to whatever lay there next.
        self._give_back = functools.partial(
            _give_back, self._prefetcher, self.meter, self.ram, self._write_back
        )
        self._cleanup = weakref.finalize(self, run_off_workers, self._give_back)
        self._cleanup.atexit = False
        self._closing = threading.RLock()  # a close that a worker began may still be under way

    @property
    def address_version(self) -> int:
        """Changes when any block's address, in the pages, the ring or locked RAM, may have."""
        return self._address_changes + self.ram.unlocks

    @property
    def ring_bytes(self) -> int:
        return self._prefetcher.ring_bytes

    @property
    def page_bytes(self) -> int:
        """What the pages take when all are resident."""
        return self.vbar.get_nr_pages() * self.vbar.page_size

    def needs_ring(self, resident_bytes: int) -> bool:
        return resident_bytes < self.total_bytes and any(
            self.offsets[block] + self._sizes[block] > resident_bytes for block in self._called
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
        self._trace, self._lesson, self._taken = [], None, False
        self.ram.begin_step()
        self._follow_last_step()
        if timed:
            self.meter.begin_step()
        self.resize(resident_bytes, cause)
        if prefetch:
            self._prefetcher.start_step()

    def expect_prelude(self) -> None:
        """After `begin`: the step is a prelude, which runs a few blocks once ahead of the usual steps.

        Preludes have an order of their own, which is all that `end` then learns.
        """
        self._in_prelude = True
        self._follow_prelude()
        if self._prelude.learned and self._prefetcher.on_detour:
            self._prefetcher.start_step()

    def resize(self, resident_bytes: int, cause: str) -> None:
        """Changes the kept pages in mid-step, while no block is acquired."""
        try:
            self._prefetcher.end_detour()
            self._unpin()
            signature = self._pin(resident_bytes, cause)
            self._improve_placement()
            moved, self._kept_bytes = signature != self._signature, self._pinned_bytes
            if moved:
                self._rehome(signature)
            self.ram.settle(self._uses() if moved or self._needs_changed else None)
            self._needs_changed = False
            if self._in_prelude:
                self._follow_prelude()
        except BaseException:
            self._signature = None
            self._prefetcher.forget()
            raise

    def acquire(self, block: int) -> int:
        """The block's address, for work on the current stream. 0 if it is absent and not streamable."""
        self._trace.append(block)
        loop = self._prefetcher.loops[block]
        if loop != self._current_loop:
            self._current_loop = loop
            if self._prefetcher.held:
                self._prefetcher.held.clear()
                self._prefetcher.advance()
        address = self._ready[block]
        if address:
            return address
        if not self._prefetcher.homes[block] and block not in self._called:
            if not self.blocks[block].streamable:
                return 0
            self._make_way_for(block)
        self._taken = True
        return self._prefetcher.take(block)

    def edit(self, block: int, address: int, name: Hashable, change: Callable[[], None]) -> None:
        """Has `change` work on an acquired block in place, after undoing any earlier edit."""
        if self._ready[block]:
            if not self._prefetcher.wraps:  # a capture would record the edit, and not make it
                raise RuntimeError(f"{self.blocks[block].name} is used in two forms in one step")
            self._address_changes += 1  # a captured graph expects the bytes as they were
        self.blocks[block].wait()  # they may be on their way to RAM from here
        self._verifier.forget(block)
        was_edited, self.edits[block] = self.edits[block] is not None, _HALF_EDITED
        if was_edited:
            self.fetch(block, address)
        change()
        self.edits[block] = name

    def fetch(self, block: int, address: int) -> None:
        """Copies a block from its source to any place on the device, for work on the current stream."""
        with contextlib.nullcontext() if self.ram.stepping else self.ram.keeping_locks():
            self._prefetcher.fetch(block, address)

    def is_called(self, block: int) -> bool:
        """Whether steps are expected to use the block, so that acquiring it disturbs nothing."""
        return block in self._called

    def expect_once(self, blocks: Iterable[int]) -> None:
        """In a step that only visits these blocks, in this order: copies them ahead, and no others."""
        if not self._prefetcher.on_detour:
            self._prefetcher.detour(list(filter(self.is_called, blocks)))
            self._prefetcher.start_step()

    def fits(self, index: int, block: Block) -> bool:
        """Whether `block` can take another's place, with no block moving."""
        return _LEAST_FILLED * self._sizes[index] <= block.size <= self._sizes[index]

    def replace(self, blocks: Mapping[int, Block]) -> None:
        """Between steps: pages these blocks in the places of others, which they must fit."""
        prefetcher = self._prefetcher
        self._write_back.finish()
        self._follow_last_step()
        prefetcher.drain()
        # Queued kernels may still read what lies in their pages.
        prefetcher.follow(self.backend.copy_stream, self.backend.current_stream())
        for index, block in blocks.items():
            former = self._former.pop(index, block)
            self._put(index, former if former.has_sources_of(block) else block)
        self.lock_sources()

    def adopt(self, index: int, block: Block, addresses: Sequence[int], owner: object) -> None:
        """After `expect_once`: pages a block that fits, whose parts the current stream has just made.

        If the place is resident they go straight to it, and from there to RAM while steps compute.
        """
        prefetcher, backend = self._prefetcher, self.backend
        if not prefetcher.on_detour or prefetcher.is_queued(index):
            prefetcher.end_detour()
            prefetcher.drain()  # Nothing that was copied ahead for this place may be used.
        if home := self._ready[index]:
            self._ready[index] = 0
            for (offset, extent), address in zip(block.parts, addresses, strict=True):
                backend.copy_on_device(home + offset, address, extent.size, backend.current_stream())
            self._start_writing(block, [home + offset for offset, _ in block.parts], self.vbar, in_pages=True)
        else:
            self.write_back(block, addresses, owner)
        self._former.setdefault(index, self.blocks[index])
        self._put(index, block)
        self._ready[index] = home

    def write_back(self, block: Block, addresses: Sequence[int], owner: object) -> None:
        """Starts filling those of a block's extents that have no file. `owner` keeps the addresses valid."""
        self._write_back.finish_loose(MOST_LOOSE_BYTES)
        self._start_writing(block, addresses, owner, in_pages=False)

    def finish_write_back(self) -> None:
        """Returns when what `write_back` was given is in RAM, and its device memory is let go."""
        self._write_back.finish_loose()

    def release(self) -> None:
        """Follows an `acquire`, once the work on the block is queued."""
        if self._taken:
            self._taken = False
            self._prefetcher.advance()

    def end(self, learn: bool = True) -> None:
        was_prelude, self._in_prelude = self._in_prelude, False
        try:
            self._prefetcher.end_detour()
            self._prefetcher.held.clear()
            if learn and was_prelude:
                self._prelude.learn(self._trace)
                self._of_preludes.update(self._trace)
            elif learn:
                self._learn()
            self.meter.end_step()
        finally:
            try:
                self._unpin()
            finally:
                has_changed = self._needs_changed or self._unfilled != self._ready.count(0)
                self.ram.end_step(self._uses() if has_changed else None)

    def in_loop(self, block: int) -> bool:
        return bool(self._prefetcher.loops[block])

    def expect_loops(self, loops: Sequence[Loop]) -> None:
        """While no block is acquired: spares the first step from finding them out by copying again."""
        if loops != self._expected_loops:
            self._expected_loops = list(loops)
            if loops and self._number_loops():
                self._restart()

    def repeat_step(self) -> None:
        """The step starts over, after an attempt that failed midway."""
        self._trace, self._lesson, self._taken = [], None, False
        self._prefetcher.end_detour()
        self._prefetcher.drain()
        if self._in_prelude:
            self._follow_prelude()

    @property
    def trace(self) -> Sequence[int]:
        """The blocks that this step has acquired, since its start or the last `replay_part`."""
        return self._trace

    def is_resident(self, block: int) -> bool:
        return bool(self._ready[block])

    def can_capture(self, part: Sequence[int] | None = None) -> bool:
        """Whether a step, or this part of one, would queue only copies from locked RAM into the ring."""
        prefetcher = self._prefetcher
        return (part is not None or prefetcher.order.learned) and all(
            self._ready[block]
            or (not prefetcher.homes[block] and block in self._called and prefetcher.is_locked(block))
            for block in (prefetcher.order.blocks if part is None else part)
        )

    @contextlib.contextmanager
    def captured_part(
        self, part: Sequence[int], capture: contextlib.AbstractContextManager[None]
    ) -> Iterator[None]:
        """Enters the `capture` of a part of a step, which uses these blocks, and adds their copies to it."""
        if self._lesson is None:
            self._lesson = list(self._trace)
        if all(map(self.is_resident, part)):
            with capture:
                yield
            return
        self._prefetcher.detour(part)
        with capture, self.captured():
            yield

    def replay_part(self, part: Sequence[int], replay: Callable[[], None], following: Sequence[int]) -> None:
        """Lends the ring to the graph of a part that streams. Then copies ahead for those `following`."""
        self._prefetcher.detour(following)
        replay()
        self._trace = []
        self._count_streamed(part)
        self._prefetcher.start_step()

    def end_parts(self) -> None:
        """The step goes on without graphs."""
        self._prefetcher.end_detour()

    @contextlib.contextmanager
    def replayed(self) -> Iterator[None]:
        """Lends the ring to a captured graph, which queues its own copies."""
        prefetcher = self._prefetcher
        prefetcher.drain()
        try:
            yield
        finally:
            self._trace = []  # a graph teaches nothing about the order
        self._count_streamed(prefetcher.order.blocks)

    @contextlib.contextmanager
    def captured(self) -> Iterator[None]:
        """Inside a CUDA graph capture, itself inside `replayed`: makes the copies part of the graph."""
        prefetcher, backend = self._prefetcher, self.backend
        prefetcher.wraps = False
        try:
            with self.meter.paused():
                prefetcher.follow(backend.copy_stream, backend.current_stream())
                try:
                    prefetcher.start_step()
                    yield
                finally:
                    prefetcher.drain()  # a capture cannot end while the side stream is forked off
        finally:
            prefetcher.wraps = True

    def verify(self) -> None:
        """In a step: checks each resident block against its source. Bad ones are refilled when next used."""
        altered = [
            block
            for block, address in enumerate(self._ready)
            if address and self._verifier.differs(block, address, is_edited=self.edits[block] is not None)
        ]
        for block in altered:
            self._ready[block] = 0
        if altered:
            name, page = self.blocks[altered[0]].name, self.offsets[altered[0]] // self.vbar.page_size
            others = f" and of {len(altered) - 1} more" if altered[1:] else ""
            raise CorruptPage(f"the resident bytes of {name} (page {page}){others} were altered")

    def drop_staging(self) -> None:
        """Between steps: frees the ring and the other means of copying. The next step makes them again."""
        self._prefetcher.close()
        self.meter.close()
        self._write_back.rest()
        self._address_changes += 1

    def close(self) -> None:
        """Frees everything now. If a call fails, the rest is freed when the pager is collected."""
        run_off_workers(self._close)

    def _close(self) -> None:
        with self._closing:
            self._address_changes += 1
            self._give_back()
            self._former.clear()
            self.vbar.close()
            self._cleanup.detach()

    def _put(self, index: int, block: Block) -> None:
        block.size, block.work = self._sizes[index], self.blocks[index].work
        self.blocks[index], self._ready[index], self.edits[index] = block, 0, None
        self._verifier.forget(index)
        self._address_changes += 1
        self.layout_version += 1
        self._needs_changed = True

    def _start_writing(self, block: Block, addresses: Sequence[int], owner: object, in_pages: bool) -> None:
        backend = self.backend
        self._prefetcher.follow(backend.return_stream, backend.current_stream())
        if backend.batches:  # The threads are about to wait for kernels that the driver may be holding back.
            backend.flush(backend.current_stream())
        for (_, extent), address in zip(block.parts, addresses, strict=True):
            if extent.file is None:
                self._write_back.start(extent, address, owner, in_pages)

    def _count_streamed(self, blocks: Iterable[int]) -> None:
        streamed = (self.blocks[block] for block in blocks if not self._prefetcher.homes[block])
        size = sum(extent.size for block in streamed for _, extent in block.parts)
        self.meter.count(size, into_page=False, locked=True)

    def _follow_last_step(self) -> None:
        """Copies are ordered against the current stream alone, so a step on a new one waits for the old."""
        stream = self.backend.current_stream()
        if self._last_stream is not None and self._last_stream != stream:
            self._prefetcher.follow(stream, self._last_stream)
        self._last_stream = stream

    def _uses(self) -> list[Use]:
        positions = {block: position for position, block in enumerate(self._prefetcher.order.blocks)}
        once, self._unfilled = self._of_preludes_alone(), self._ready.count(0)
        uses: list[Use] = []
        for index, block in sorted(enumerate(self.blocks), key=lambda pair: self.offsets[pair[0]]):
            end = self.offsets[index] + block.size
            if index not in self._called:
                need = Need.UNUSED
            elif end > self._kept_bytes:
                need = Need.TO_FILL if index in once else Need.STREAMED
            else:
                need = Need.RESIDENT if self._ready[index] else Need.TO_FILL
            # Locking and unlocking hold up the steps. So what no step will copy stays as it is, if it may.
            if former := self._former.get(index):
                uses += (Use(extent, Need.UNUSED, only_if_locked=True) for _, extent in former.parts)
            if block.streamable:
                position = positions.get(index, 0)
                uses += (Use(extent, need, position, end, bool(former)) for _, extent in block.parts)
        return uses

    def _of_preludes_alone(self) -> set[int]:
        """They are copied once for many steps, so they must not take RAM from those that each step copies."""
        return self._of_preludes.difference(self._prefetcher.order.blocks)

    def _follow_prelude(self) -> None:
        """Before the first, it is not known where among the declared blocks one begins, or jumps back to."""
        blocks = list(filter(self.is_called, self._prelude.blocks))
        if not all(map(self.is_resident, blocks)):
            self._prefetcher.detour(blocks, once=self._prelude.learned)

    def _note_called(self, blocks: Iterable[int]) -> None:
        called = {block for block in blocks if self.blocks[block].streamable}
        if called != self._called:
            self._called, self._needs_changed = called, True
            self.full_ring_bytes = placement.ring_size(self._sizes[block] for block in called)

    def _make_way_for(self, block: int) -> None:
        """Fits the ring to a block that is to be streamed and was not expected."""
        self._note_called({*self._called, block})
        if (growth := self.full_ring_bytes - self.ring_bytes) > 0:
            # The rest of the free memory is for the step's activations.
            lack = max(0, growth - self.backend.memory()[0] // 2)
            self.resize(max(0, self._pinned_bytes - lack), f"room to stream {self.blocks[block].name}")

    def _learn(self) -> None:
        trace = self._trace if self._lesson is None else self._lesson
        used = set(trace)
        if trace and not self._prefetcher.order.learned:
            self._note_called(used | self._of_preludes)
            self._needs_changed |= bool(self._of_preludes)
        elif not used <= self._called:
            self._note_called(used | self._called)
        if len(used) < len(trace) or self._seen_loops:
            # A step that a cache cut short says nothing about the blocks that it skipped.
            skipped = [loop for loop in self._seen_loops if loop.isdisjoint(used)]
            self._seen_loops = find_loops(first_rounds(trace)) + skipped
        renumbered = self._number_loops()
        if self._prefetcher.order.learn(without_repeats(trace, self._prefetcher.loops)) or renumbered:
            self._restart()

    def _number_loops(self) -> bool:
        """Says whether they changed."""
        prefetcher, loops = self._prefetcher, self._seen_loops + self._expected_loops
        if not loops and not any(prefetcher.loops):
            return False
        sizes = [
            size if block.streamable else 0 for size, block in zip(self._sizes, self.blocks, strict=True)
        ]
        numbers = number_loops(loops, sizes, self.full_ring_bytes)
        if numbers == prefetcher.loops:
            return False
        prefetcher.loops = numbers
        prefetcher.order.blocks = without_repeats(prefetcher.order.blocks, numbers)
        return True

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
        self._prefetcher.restart()

    def _set_ring(self, resident_bytes: int) -> None:
        size = self.full_ring_bytes if self.needs_ring(resident_bytes) else 0
        if size != self.ring_bytes:
            self._prefetcher.set_ring(size)
            self._restart()

    def _improve_placement(self) -> None:
        """Moves the blocks, once, if what the steps have taught is worth filling the pages again."""
        order, resident_bytes = self._prefetcher.order, self._pinned_bytes
        if self._placed_by_work or not order.learned or not resident_bytes or not self.ring_bytes:
            return
        if self._write_back.is_busy:  # The pages hold bytes that are nowhere else yet.
            return
        self._placed_by_work = True
        work = [block.work for block in self.blocks]
        better = placement.place(self._sizes, [b for b in order.blocks if self.blocks[b].streamable], work)
        now, then = (
            placement.traffic(self._sizes, order.blocks, work, offsets, resident_bytes)
            for offsets in (self.offsets, better)
        )
        tiers = self.block_tiers()
        from_disk = any(tiers[block] is Tier.DISK for block in self._called - self._of_preludes_alone())
        if placement.is_worth_moving(now, then, self.ring_bytes, resident_bytes if from_disk else 0):
            self.offsets, self._signature = better, None
            self.layout_version += 1

    def _rehome(self, signature: Signature) -> None:
        """Forgets the blocks whose pages were lost, and gives a home to those that now have pages."""
        prefetcher, page = self._prefetcher, self.vbar.page_size
        prefetcher.drain()
        old = self._signature or ()
        intact = next((i for i, (a, b) in enumerate(zip(old, signature, strict=False)) if a != b), len(old))
        for index, (offset, size) in enumerate(zip(self.offsets, self._sizes, strict=True)):
            kept = offset + size <= len(signature) * page
            prefetcher.homes[index] = self.vbar.base_addr + offset if kept else 0
            if not kept or offset + size > intact * page:
                self._ready[index] = 0
        # Queued kernels may still read what lay in these pages before the move.
        prefetcher.follow(self.backend.copy_stream, self.backend.current_stream())
        self._restart()
        self._signature = signature
