"""Puts other blocks in the places of a pager's own, as a merged patch does, with no block moving."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .backends import Backend
from .prefetch import Prefetcher
from .ram import LockBudget
from .sources import Block
from .vbar import ModelVBAR
from .verifier import Verifier
from .write_back import MOST_LOOSE_BYTES, WriteBack

# A block may take a larger one's place if it fills this much of it.
_LEAST_FILLED = 7 / 8


class Swaps:
    """It alone changes the list of `blocks`, and it owns the copies that bring new ones to RAM."""

    def __init__(
        self,
        backend: Backend,
        budget: LockBudget,
        blocks: list[Block],
        prefetcher: Prefetcher,
        verifier: Verifier,
    ) -> None:
        self._backend, self._blocks, self._prefetcher, self._verifier = backend, blocks, prefetcher, verifier
        self.writes = WriteBack(backend, budget)
        #: The blocks in whose places others were adopted. They are likely to come back.
        self.former: dict[int, Block] = {}
        #: Counts the swaps.
        self.count = 0

    def fits(self, index: int, block: Block) -> bool:
        own = self._blocks[index]
        return _LEAST_FILLED * own.size <= block.size <= own.size and block.streamable == own.streamable

    def replace(self, blocks: Mapping[int, Block]) -> None:
        """For blocks whose bytes are in their sources."""
        self.writes.finish()
        self._prefetcher.drain()
        # Queued kernels may still read what lies in their pages.
        self._prefetcher.follow(self._backend.copy_stream, self._backend.current_stream())
        for index, block in blocks.items():
            block.take_extents_of(self._blocks[index])
            former = self.former.pop(index, block)
            self._put(index, former if former.has_sources_of(block) else block)

    def adopt(
        self, index: int, block: Block, addresses: Sequence[int], owner: object, vbar: ModelVBAR
    ) -> None:
        """For a block whose parts the current stream has just made. No copy for its place may be queued.

        If the place is resident they go straight to it, and from there to RAM while steps compute.
        """
        backend, home = self._backend, self._prefetcher.ready[index]
        if home:
            self._prefetcher.note_contents(index, is_filled=False)
            for (offset, extent), address in zip(block.parts, addresses, strict=True):
                backend.copy_on_device(home + offset, address, extent.size, backend.current_stream())
            self._start_writing(block, [home + offset for offset, _ in block.parts], vbar, in_pages=True)
        else:
            self.write_back(block, addresses, owner)
        self.former.setdefault(index, self._blocks[index])
        self._put(index, block, is_filled=bool(home))

    def write_back(self, block: Block, addresses: Sequence[int], owner: object) -> None:
        """Starts filling those of a block's extents that have no file. `owner` keeps the addresses valid."""
        self.writes.finish_loose(MOST_LOOSE_BYTES)
        self._start_writing(block, addresses, owner, in_pages=False)

    def finish_write_back(self) -> None:
        """Returns when what `write_back` was given is in RAM, and its device memory is let go."""
        self.writes.finish_loose()

    def _put(self, index: int, block: Block, is_filled: bool = False) -> None:
        block.size, block.work = self._blocks[index].size, self._blocks[index].work
        self._blocks[index] = block
        self._prefetcher.note_contents(index, is_filled)
        self._verifier.forget(index)
        self.count += 1

    def _start_writing(self, block: Block, addresses: Sequence[int], owner: object, in_pages: bool) -> None:
        backend = self._backend
        self._prefetcher.follow(backend.return_stream, backend.current_stream())
        if backend.batches:  # The threads are about to wait for kernels that the driver may be holding back.
            backend.flush(backend.current_stream())
        for (_, extent), address in zip(block.parts, addresses, strict=True):
            if extent.file is None:
                self.writes.start(extent, address, owner, in_pages)
