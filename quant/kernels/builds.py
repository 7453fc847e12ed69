"""Compiles kernels side by side on other threads, each of them once. Nothing here touches a card."""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque

from . import cache, compiler
from .card import Card
from .compiler import Source
from .errors import BuildError

THREAD_NAME = "paged-quant-compile"
# With this many, a model's kernels take no longer than the slowest of them.
_MOST_THREADS = 8


class Build:
    def __init__(self, source: Source, generation: int, target: int) -> None:
        self._wanted, self._lock = (source, generation, target), threading.Lock()
        #: The machine code, or why there is none.
        self.outcome: bytes | str | None = None
        self.is_urgent = False

    def look_in_the_cache(self) -> None:
        try:
            if binary := compiler.cached(*self._wanted):
                self.outcome = binary
        except BuildError as error:
            self.outcome = str(error)

    def finish(self) -> bytes | str:
        """Waits for the thread that is compiling it. If none has begun, this one does, ahead of the queue."""
        with self._lock:
            if self.outcome is None:
                try:
                    self.outcome = compiler.build(*self._wanted)
                except BuildError as error:
                    self.outcome = str(error)
            return self.outcome


_builds: dict[tuple[Source, int, int], Build] = {}
_urgent, _likely = deque[Build](), deque[Build]()
_workers: set[threading.Thread] = set()
_lock = threading.Lock()


def build(source: Source, generation: int, target: int) -> bytes:
    """`compiler.build`, shared with whoever else has asked."""
    outcome = _build_of(source, generation, target).finish()
    if isinstance(outcome, str):
        raise BuildError(outcome)
    return outcome


def start(source: Source, card: Card) -> bool:
    """For a kernel that is sure to be asked for. Says whether `build` would answer at once."""
    job = _build_of(source, card.generation, card.target)
    if job.outcome is None and not job.is_urgent:
        job.is_urgent = True
        job.look_in_the_cache()
        _enqueue(job, _urgent)
    return job.outcome is not None


def expect(source: Source, card: Card) -> None:
    """For a kernel that may be asked for. It comes after the others, and a wrong guess does no harm."""
    if (source, card.generation, card.target) not in _builds:
        _enqueue(_build_of(source, card.generation, card.target), _likely)


def is_new(subject: object, card: Card) -> bool:
    """True once for each `repr` in the life of the disk cache, so that a later start looks for no kernels."""
    try:
        entry = compiler.entry_name("foreseen", repr((subject, card.generation)), card.target)
    except BuildError:
        return False
    if cache.read(entry) is not None:
        return False
    cache.write(entry, b"")
    return True


def _build_of(source: Source, generation: int, target: int) -> Build:
    key = source, generation, target
    return _builds.get(key) or _builds.setdefault(key, Build(*key))


def _enqueue(job: Build, queue: deque[Build]) -> None:
    if job.outcome is not None:
        return
    with _lock:
        queue.append(job)
        if len(_workers) < _thread_count():
            # The process must not unload NVRTC under a compile, so it waits for these threads at its end.
            worker = threading.Thread(target=_work, name=THREAD_NAME, daemon=False)
            with contextlib.suppress(RuntimeError):  # With no thread to be had, each caller compiles its own.
                worker.start()
                _workers.add(worker)


def _thread_count() -> int:
    """One core is left to the thread that loads the models and launches the kernels."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores - 1, _MOST_THREADS))


def _work() -> None:
    """Unlike a pool's thread, it drops what is still queued when the process wants to end."""
    while True:
        with _lock:
            queue = _urgent or _likely
            if not queue or not threading.main_thread().is_alive():
                _workers.discard(threading.current_thread())
                return
            job = queue.popleft()
        with contextlib.suppress(Exception):  # Whoever needs the kernel tries again, and gets the error.
            job.finish()
