"""Copies finished parts of a result to RAM while the device works on the next.

A plain `copy_` to ordinary RAM waits for all queued work, and the device then idles while the processor
converts the values and touches fresh pages. Here the device only fills a locked buffer, and a thread does
the rest.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_MOST_IN_FLIGHT = 3
# Torch keeps the locked RAM that it has used. A larger part is a whole clip, with no work left to overlap.
_LARGEST_PART = 256 << 20
_DESCRIPTIONS = ("shape", "dtype", "device", "ndim")


class _Queue:
    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool
        self._pending: deque[Future[None]] = deque()

    def add(self, target: Tensor, part: Tensor) -> None:
        self.wait(_MOST_IN_FLIGHT - 1)
        staged = torch.empty(part.shape, dtype=part.dtype, pin_memory=part.is_cuda)
        staged.copy_(part, non_blocking=True)
        arrived = None
        if part.is_cuda:
            arrived = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            arrived.record(torch.cuda.current_stream(part.device))
        self._pending.append(self._pool.submit(_finish, target, staged, arrived))

    def wait(self, left: int = 0) -> None:
        while len(self._pending) > left:
            self._pending.popleft().result()


def _finish(target: Tensor, staged: Tensor, arrived: torch.cuda.Event | None) -> None:
    if arrived is not None:
        arrived.synchronize()
    with torch.inference_mode():  # The mode belongs to a thread, and may write to either kind of tensor.
        target.copy_(staged)


class _Target(Tensor):
    """The buffer or a slice of it. Anything but `copy_` and slicing first waits for the copies."""

    plain: Tensor
    queue: _Queue

    @staticmethod
    def over(plain: Tensor, queue: _Queue) -> _Target:
        target = plain.as_subclass(_Target)
        target.plain, target.queue = plain, queue
        return target

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        own = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _Target))
        if func is Tensor.__getitem__ and own is args[0] and _is_slicing(args[1]):
            return _Target.over(own.plain[args[1]], own.queue)
        is_a_write = func is Tensor.copy_ and own is args[0] and not isinstance(args[1], _Target)
        if is_a_write and args[1].nbytes <= _LARGEST_PART:
            own.queue.add(own.plain, args[1])
            return own
        if getattr(getattr(func, "__self__", None), "__name__", None) not in _DESCRIPTIONS:
            own.queue.wait()
        args, kwargs = plainly((args, kwargs or {}))
        return func(*args, **kwargs)


def _is_slicing(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is Ellipsis or type(part) in (slice, int) for part in parts)


def plainly(value: Any) -> Any:
    """With the real buffer wherever it holds the stand-in."""
    return tree_map_only(_Target, lambda target: target.plain, value)


@contextlib.contextmanager
def filling(buffer: Tensor) -> Iterator[Tensor]:
    """Gives a stand-in for a buffer in RAM. All that is copied into it has arrived by the end."""
    with ThreadPoolExecutor(1, "paged-quant-download") as pool:
        queue = _Queue(pool)
        yield _Target.over(buffer, queue)
        queue.wait()
