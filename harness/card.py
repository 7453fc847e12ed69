"""Makes a big card look like a small one, and measures what a server takes of it and of RAM."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psutil
import torch

GIB = 2**30


class Card:
    """Holds the ballast in this process, which to a server is just another program on the card.

    Not every platform reports VRAM by process, so each server's share is kept by difference:
    only one of them works at a time, and whatever changes meanwhile is its doing.
    Make the card before the servers, and call `admit` once they are up.
    """

    def __init__(self) -> None:
        self._ballast: torch.Tensor | None = None
        self._shares: dict[str, int] = {}
        self._outside = self._used()

    @staticmethod
    def _used() -> int:
        free, total = torch.cuda.mem_get_info()
        return total - free - torch.cuda.memory_reserved()

    def admit(self, servers: Sequence[str]) -> None:
        """Fresh servers hold a CUDA context each and nothing else."""
        self._shares = dict.fromkeys(servers, (self._used() - self._outside) // len(servers))

    def held_by(self, server: str) -> int:
        """The VRAM of the server that worked last, its CUDA context included. Ask before another works."""
        idle = sum(share for name, share in self._shares.items() if name != server)
        self._shares[server] = self._used() - self._outside - idle
        return self._shares[server]

    def resize(self, server: str, gib: float | None) -> None:
        """Leaves an idle server `gib` in all, counting what it holds already. None is the whole card."""
        self._release()
        if gib is not None:
            free, _ = torch.cuda.mem_get_info()
            excess = free + self.held_by(server) - int(gib * GIB)
            if excess < 0:
                raise RuntimeError(f"The card has {-excess / GIB:.1f} GiB too little to play {gib} GiB.")
            self._ballast = torch.empty(excess, dtype=torch.uint8, device="cuda")

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Lends the card to this process, whose context grows with each kernel that it loads."""
        self._release()
        before = self._used()
        try:
            yield
        finally:
            self._release()
            self._outside += self._used() - before

    def _release(self) -> None:
        self._ballast = None
        torch.cuda.empty_cache()


def link_rate() -> float:
    """Bytes per second from pinned RAM to the card: the best of five copies."""
    source = torch.empty(GIB // 2, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device="cuda")
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        target.copy_(source)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return source.nbytes / min(seconds)


def private_ram(pid: int) -> int:
    """A process's RAM that is not a file's page cache. Pinned buffers count, which Linux calls shared."""
    maps = psutil.Process(pid).memory_maps()
    return sum(getattr(m, "anonymous", 0) if os.path.isfile(m.path) else m.rss for m in maps)


class PeakMeter:
    """Samples a server's VRAM and anonymous RAM from outside, for the length of a `with` block."""

    def __init__(self, card: Card | None, server: str, pid: int) -> None:
        self.vram = 0
        self._card, self._server = card, server
        self._process = psutil.Process(pid)
        self._anonymous = 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def _sample(self) -> int:
        memory = self._process.memory_info()
        anonymous = int(memory.rss - getattr(memory, "shared", 0))
        self._anonymous = max(self._anonymous, anonymous)
        if self._card:
            self.vram = max(self.vram, self._card.held_by(self._server))
        return anonymous

    def _watch(self) -> None:
        while not self._done.wait(0.05):
            self._sample()

    def ram(self) -> int:
        """Peak private RAM. Walking the mappings would stall a busy server, so that is done once, here."""
        now = self._sample()
        return private_ram(self._process.pid) + self._anonymous - now

    def __enter__(self) -> PeakMeter:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()
