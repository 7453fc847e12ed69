"""Copies blocks ahead of their use on the side stream: into their own pages, or through the ring."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from .backends import Backend
from .errors import AimdoError
from .meter import Meter
from .policy.loops import visits
from .policy.order import next_use
from .policy.placement import ring_offsets
from .policy.ram import Tier
from .policy.schedule import Route
from .ram import LockBudget
from .reader import DiskReader
from .sources import Block

# Waiting for a read holds up the thread that queues the compute, so it does so only a little ahead.
_BLOCKING_AHEAD = 2
_MOST_AHEAD = 64
# A use this close to its predicted place is a local reordering: what was copied for its neighbours is kept.
_SLACK = 12


class _Transfer(NamedTuple):
    position: int
    block: int
    address: int
    end: int
    arrived: int


class Prefetcher:
    """Follows the route that it is given. Others read its public fields, and change them only by its methods.

    A wrong route costs a copy and a stall. It never hands out bytes that have not arrived.
    """

    def __init__(self, backend: Backend, blocks: Sequence[Block], meter: Meter, budget: LockBudget) -> None:
        self._backend = backend
        self._blocks = blocks
        self._meter = meter
        self._reader = DiskReader(backend, budget, meter.disk)
        #: Each block's address in its pages, or 0 if it is streamed.
        self.homes = [0] * len(blocks)
        #: The same, once the bytes are there and compute has waited for them.
        self.ready = [0] * len(blocks)
        #: The name of what has been done to each block's bytes since they arrived, or None.
        self.edits: list[Hashable] = [None] * len(blocks)
        #: Whether the copies are being recorded into a graph.
        self.capturing = False
        self._route = Route([], [0] * len(blocks), goes_round=False)
        #: The loop that the step is in, and its streamed blocks. They keep their places in the ring.
        self._loop = 0
        self._held: dict[int, _Transfer] = {}
        self.ring = 0
        self.ring_bytes = 0
        self._ring_offsets: list[int] = []
        self._queue: list[_Transfer] = []
        # Positions in the order, counted on through later steps: the next to use, to copy and to read.
        self._used = 0
        self._cursor = 0
        self._read_cursor = 0
        self._served_early: set[int] = set()
        self._handover = 0

    def set_ring(self, size: int) -> None:
        """Call `restart` afterwards."""
        if size == self.ring_bytes:
            return
        self.drain()
        if self.ring:
            self._backend.fence([self._backend.current_stream()])
            self._backend.free(self.ring)
            self.ring = self.ring_bytes = 0
        if size:
            self.ring = self._backend.allocate(size)
            self.ring_bytes = size

    def restart(self, route: Route) -> None:
        """Plans the ring again, after the route, the homes or the ring changed."""
        # A loop's blocks lie in one piece, so that none takes another's place.
        sizes = [list(map(self._ring_need, visit)) for visit in visits(route.blocks, route.loops)]
        starts = ring_offsets(list(map(sum, sizes)), self.ring_bytes)
        self._ring_offsets = [
            offset
            for start, own in zip(starts, sizes, strict=True)
            for offset in itertools.accumulate(own[:-1], initial=start)
        ]
        self._route = route
        self.drain()

    def rehome(self, homes: Sequence[int], is_intact: Callable[[int], bool]) -> None:
        """Forgets the blocks whose pages were lost. Call `restart` afterwards."""
        self.drain()
        self.homes[:] = homes
        self.ready[:] = [
            home if self.ready[block] and is_intact(block) else 0 for block, home in enumerate(homes)
        ]
        # Queued kernels may still read what lay in these pages before the move.
        self.follow(self._backend.copy_stream, self._backend.current_stream())

    def note_contents(self, block: int, is_filled: bool) -> None:
        """Somebody else has put the block's bytes in its pages, or found that they are not there."""
        self.ready[block], self.edits[block] = self.homes[block] if is_filled else 0, None

    def note_edit(self, block: int, name: Hashable) -> None:
        self.edits[block] = name

    def is_queued(self, block: int) -> bool:
        return any(transfer.block == block for transfer in self._queue)

    @contextlib.contextmanager
    def captured(self) -> Iterator[None]:
        """Inside a graph's capture: goes through the route once, with the side stream forked off."""
        self.capturing = True
        try:
            self.follow(self._backend.copy_stream, self._backend.current_stream())
            try:
                self.start_step()
                yield
            finally:
                self.drain()  # a capture cannot end while the side stream is forked off
        finally:
            self.capturing = False

    def drain(self) -> None:
        """Gives up what was copied ahead into the ring. Compute follows whatever is still under way."""
        self._held.clear()
        self._drop(list(self._queue))
        self._rewind()
        self.follow(self._backend.current_stream(), self._backend.copy_stream)

    def follow(self, stream: int, leader: int) -> None:
        """Holds `stream` back until the work queued so far on `leader` is done."""
        self._handover = self._handover or self._backend.create_event()
        self._backend.record(self._handover, leader)
        self._backend.wait(stream, self._handover)

    def start_step(self) -> None:
        if not self._queue:
            self._rewind()
        self.advance()

    def end_step(self) -> None:
        self._held.clear()

    def forget(self) -> None:
        """After a failure: trusts no address any more, and calls no driver."""
        self._meter.recycle(*(transfer.arrived for transfer in self._queue))
        self._queue.clear()
        self._held.clear()
        self._rewind()
        self.ready[:] = self.homes[:] = [0] * len(self.homes)

    def reach(self, block: int) -> int:
        """The step has come to this block. Returns its address if it is resident, or else 0."""
        loop = self._route.loops[block]
        if loop != self._loop:
            self._loop = loop
            if self._held:
                self._held.clear()
                self.advance()
        return self.ready[block]

    def take(self, block: int) -> int:
        """The block's address. The current stream waits until its bytes are there."""
        queue = self._queue
        if block in self._held:
            return self._held[block].address
        transfer = queue[0] if queue and queue[0].block == block else self._find(block)
        stream = self._backend.current_stream()
        since = self._meter.stamp(stream) if self._meter.timing else 0
        self._backend.wait(stream, transfer.arrived)
        queue.remove(transfer)
        if since:
            self._meter.stall(since, transfer.arrived)
        else:
            self._meter.recycle(transfer.arrived)
        self._used = max(self._used, transfer.position + 1)
        self.ready[block], self.edits[block] = self.homes[block], None
        if self._route.loops[block] and not self.homes[block]:
            self._held[block] = transfer
        return transfer.address

    def advance(self) -> None:
        """Queues copies for as long as the ring has room. No block that `take` gave may be in use."""
        order, backend, queue = self._route.blocks, self._backend, self._queue
        stop = self._used + len(order) if self._route.goes_round and not self.capturing else len(order)
        followed = False
        while self._cursor < stop:
            block = order[self._cursor % len(order)]
            if self._cursor in self._served_early:
                self._served_early.remove(self._cursor)
            elif not self.ready[block] and (
                self.homes[block] or (self.ring and self._blocks[block].streamable)
            ):
                address = self._address(block, self._cursor)
                if len(queue) >= _MOST_AHEAD or self._in_the_way(block, address):
                    return
                if self._held and self._held_in_the_way(block, address):
                    return
                if not self.is_locked(block):
                    self._read_ahead(stop)
                    if len(queue) >= _BLOCKING_AHEAD:
                        return
                if not followed and not self.homes[block]:
                    # The kernels that read this part of the ring must be done before it is overwritten.
                    self.follow(backend.copy_stream, backend.current_stream())
                    followed = True
                self._send(block, self._cursor, address)
            self._cursor += 1

    def fetch(self, block: int, address: int) -> None:
        """A copy apart from the queue, in the order of the current stream."""
        backend = self._backend
        self.follow(backend.copy_stream, backend.current_stream())
        try:
            self._copy(block, address)
        finally:
            self.follow(backend.current_stream(), backend.copy_stream)

    def is_locked(self, block: int) -> bool:
        return all(extent.locked_address for _, extent in self._blocks[block].parts)

    def close(self) -> None:
        """Closing again calls no driver."""
        self.set_ring(0)
        self._drop(list(self._queue))
        self._rewind()
        self._reader.close()
        if self._handover:
            self._backend.destroy_event(self._handover)
            self._handover = 0

    def _ring_need(self, block: int) -> int:
        return self._blocks[block].size if self._blocks[block].streamable and not self.homes[block] else 0

    def _rewind(self) -> None:
        self._used = self._cursor = self._read_cursor = 0
        self._served_early.clear()
        self._reader.forget()

    def _read_ahead(self, stop: int) -> None:
        """Has the unlocked blocks read from the cursor on, further ahead than the ring has room for."""
        order, reader = self._route.blocks, self._reader
        reader.skip_to(self._cursor)
        self._read_cursor = max(self._read_cursor, self._cursor)
        while self._read_cursor < stop and reader.has_room:
            block = order[self._read_cursor % len(order)]
            for _, extent in () if self.ready[block] else self._blocks[block].parts:
                if not extent.locked_address and (self.homes[block] or self._blocks[block].streamable):
                    recurs = not self.homes[block] and extent.tier is not Tier.LOCKED
                    reader.request(extent, self._read_cursor, wide=recurs or extent.tier is Tier.DISK)
            self._read_cursor += 1
        reader.read_on()

    def _address(self, block: int, position: int) -> int:
        return self.homes[block] or self.ring + self._ring_offsets[position % len(self._ring_offsets)]

    def _in_the_way(self, block: int, address: int) -> list[_Transfer]:
        end = address + self._blocks[block].size
        return [queued for queued in self._queue if address < queued.end and queued.address < end]

    def _held_in_the_way(self, block: int, address: int) -> list[int]:
        end = address + self._blocks[block].size
        return [other for other, held in self._held.items() if address < held.end and held.address < end]

    def _find(self, block: int) -> _Transfer:
        """After a wrong guess: the block's copy from further down the queue, or a new one."""
        transfer = next((queued for queued in self._queue if queued.block == block), None) or self._demand(
            block
        )
        self._drop([queued for queued in self._queue if queued.position < transfer.position - _SLACK])
        return transfer

    def _demand(self, block: int) -> _Transfer:
        if not self.homes[block] and not self.ring:
            raise AimdoError(f"{self._blocks[block].name} has neither pages nor a ring: the step has failed")
        position = next_use(self._route.blocks, block, max(0, self._used - _SLACK))
        if position is None:
            position, address = self._used - 1, self.homes[block] or self.ring
        else:
            address = self._address(block, position)
        if position >= self._cursor + _SLACK:  # the model jumped
            self._drop(list(self._queue))
            self._served_early.clear()
            self._cursor = position + 1
        elif position >= self._cursor:
            self._served_early.add(position)
        self._drop(self._in_the_way(block, address))
        for other in self._held_in_the_way(block, address):
            del self._held[other]
        self.follow(self._backend.copy_stream, self._backend.current_stream())
        self._send(block, position, address)
        return self._queue[-1]

    def _drop(self, transfers: list[_Transfer]) -> None:
        for transfer in transfers:
            if self.homes[transfer.block] == transfer.address:  # a filled page is worth keeping
                self._backend.wait(self._backend.current_stream(), transfer.arrived)
                self.ready[transfer.block], self.edits[transfer.block] = transfer.address, None
            self._queue.remove(transfer)
            self._meter.recycle(transfer.arrived)

    def _copy(self, block: int, address: int) -> None:
        backend, meter = self._backend, self._meter
        for offset, extent in self._blocks[block].parts:
            source, uncached = extent.locked_address, 0
            blocking = meter.timing and not (source and backend.asynchronous)
            since = meter.stamp(backend.current_stream()) if blocking else 0
            if source and extent.is_locked_in_file and not backend.asynchronous:
                # The processor would touch the locked mapping, which a shortened file takes with it.
                extent.read(address + offset, 0, extent.size)
            elif source:
                backend.copy_to_device(address + offset, source, extent.size, backend.copy_stream)
            else:
                uncached = self._reader.copy(address + offset, extent)
            if blocking:
                meter.stall(since, meter.stamp(backend.current_stream()))
            meter.count(extent.size, address == self.homes[block], bool(source), uncached)

    def _send(self, block: int, position: int, address: int) -> None:
        backend, meter = self._backend, self._meter
        self._copy(block, address)
        end = address + self._blocks[block].size
        self._queue.append(_Transfer(position, block, address, end, meter.stamp(backend.copy_stream)))
        if backend.batches and not self.capturing:  # a stream that is being captured may not be asked
            # The copy waits for kernels on the compute stream, which the driver may also be holding back.
            backend.flush(backend.current_stream())
            backend.flush(backend.copy_stream)
