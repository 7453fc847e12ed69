"""Random use of several VBARs that share too little memory, checked against real memory after every move."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from paged_quant import aimdo
from paged_quant.tests.aimdo.support import finish, hold_up, small_page, snapshot

PAGES = 10


@dataclass(eq=False)
class Weight:
    alloc: tuple
    pages: range
    signature: tuple | None = None
    byte: int = 0
    pins: int = 0

    @property
    def vbar(self):
        return self.alloc[0]


class World:
    def __init__(self, backend, ledger, seed):
        self.backend, self.ledger, self.random = backend, ledger, random.Random(seed)
        self.page = small_page(backend)
        self.floors = {}
        self.vbars = []  # from the lowest rank up
        self.weights = []
        self.reads = []
        self.seen = Counter()
        self.budget = 12
        aimdo.set_device_budget(backend.device, self.budget * self.page)
        for _ in range(3):
            self.create()

    def some_bytes(self):
        return self.random.randrange((PAGES + 1) * self.page)

    def residency(self):
        return {vbar: vbar.get_residency() for vbar in self.vbars}

    def lost_since(self, before):
        return [
            (vbar, page)
            for vbar, flags in self.residency().items()
            for page, flag in enumerate(flags)
            if before[vbar][page] and not flag
        ]

    def read(self, weight):
        hold_up(self.backend, self.backend.current_stream())
        self.reads.append((snapshot(self.backend, *weight.alloc[1:]), weight.byte))

    def create(self):
        self.vbars.append(aimdo.ModelVBAR(PAGES * self.page, self.backend.device, self.page))
        self.floors[self.vbars[-1]] = 0

    def replace(self, vbar):
        self.weights = [weight for weight in self.weights if weight.vbar is not vbar]
        self.vbars.remove(vbar)
        vbar.close()
        self.create()

    def alloc(self, vbar):
        size, taken = self.random.randrange(1, 2 * self.page), vbar.offset
        try:
            alloc = vbar.alloc(size)
        except MemoryError:
            assert vbar.offset == taken > vbar.max_size - size - aimdo.ALIGNMENT
            return
        offset = alloc[1] - vbar.base_addr
        assert alloc[1] % 512 == 0 and offset >= taken
        self.weights.append(Weight(alloc, range(offset // self.page, (offset + size - 1) // self.page + 1)))

    def fault(self, vbar):
        if not (own := [weight for weight in self.weights if weight.vbar is vbar]):
            return
        weight, before = self.random.choice(own), self.residency()
        absent = sum(not before[vbar][page] for page in weight.pages)
        outranked = {
            (other, page)
            for other in self.vbars[: self.vbars.index(vbar) + 1]
            for page, flag in enumerate(before[other])
            if flag == 1 and page >= self.floors[other] and (other is not vbar or page >= weight.pages.stop)
        }
        short = max(0, absent - self.budget + self.ledger.count("map")) if absent else 0
        possible = weight.pages.stop <= vbar.get_watermark() and short <= len(outranked)

        signature = aimdo.vbar_fault(weight.alloc)
        assert (signature is not None) == possible
        lost = self.lost_since(before)
        assert set(lost) <= outranked and len(lost) == (short if possible else 0)
        self.seen["evicted"] += len(lost)
        if signature is None:
            self.seen["refused"] += 1
            return
        weight.pins += 1
        if aimdo.vbar_signature_compare(signature, weight.signature):
            assert not absent
            self.seen["kept"] += 1
        else:
            self.seen["lost"] += weight.signature is not None
            weight.signature, weight.byte = signature, self.random.randrange(1, 256)
            self.backend.fill(weight.alloc[1], weight.byte, weight.alloc[2], self.backend.current_stream())
        self.read(weight)

    def unpin(self, vbar):
        for weight in self.weights:
            if weight.pins and weight.vbar is vbar and self.random.random() < 0.7:
                self.read(weight)
                aimdo.vbar_unpin(weight.alloc)
                weight.pins -= 1

    def evict(self, vbar):
        size, before = self.random.randrange(3 * self.page), self.residency()
        takeable = [page for page, flag in enumerate(before[vbar]) if flag == 1 and page >= self.floors[vbar]]
        expected = takeable[::-1][: -(-size // self.page)]
        assert vbar.free_memory(size) == len(expected) * self.page
        assert set(self.lost_since(before)) == {(vbar, page) for page in expected}
        assert all(vbar.get_watermark() <= page for page in expected)

    def prioritize(self, vbar):
        vbar.prioritize()
        assert vbar.get_watermark() == PAGES
        self.vbars.sort(key=lambda each: each is vbar)

    def deprioritize(self, vbar):
        vbar.deprioritize()
        self.vbars.sort(key=lambda each: each is not vbar)

    def set_watermark(self, vbar):
        size = self.some_bytes()
        vbar.set_watermark(size)
        assert vbar.get_watermark() == size // self.page

    def set_floor(self, vbar):
        size = self.some_bytes() // 3
        vbar.set_watermark_limit(size)
        self.floors[vbar] = -(-size // self.page)

    def set_budget(self, _):
        self.budget = self.random.randrange(6, 16)
        aimdo.set_device_budget(self.backend.device, self.budget * self.page)

    def check_books(self):
        mapped = {address for call, address in self.ledger.held if call == "map"}
        assert aimdo.vbars_analyze(self.backend.device) == len(mapped) * self.page
        assert sum(vbar.loaded_size() for vbar in self.vbars) == len(mapped) * self.page
        for vbar, flags in self.residency().items():
            pinned = {page for each in self.weights if each.pins and each.vbar is vbar for page in each.pages}
            for page, flag in enumerate(flags):
                resident = vbar.base_addr + page * self.page in mapped
                assert flag == (3 if page in pinned else resident)
                assert resident or page not in pinned
                assert flag != 1 or page < vbar.get_watermark()


MOVES = {
    World.fault: 40,
    World.unpin: 25,
    World.alloc: 12,
    World.prioritize: 10,
    World.evict: 3,
    World.deprioritize: 2,
    World.set_watermark: 2,
    World.set_floor: 2,
    World.set_budget: 1,
    World.replace: 0.5,
}


@pytest.mark.parametrize("seed", range(4))
def test_pinned_pages_stay_signatures_tell_the_truth_and_the_books_balance(backend, ledger, seed):
    world = World(backend, ledger, seed)
    try:
        for move in world.random.choices(list(MOVES), list(MOVES.values()), k=1200):
            move(world, world.random.choice(world.vbars))
            world.check_books()
    finally:
        finish(backend)
        for vbar in world.vbars:
            vbar.close()
    assert all(bool((bytes_read == byte).all()) for bytes_read, byte in world.reads)
    assert min(world.seen[outcome] for outcome in ("kept", "lost", "evicted", "refused")) > 10, world.seen
