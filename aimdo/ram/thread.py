"""The RAM thread. It runs what is posted to it, one thing at a time and in order."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ..workers import RAM, is_worker

log = logging.getLogger("paged_quant")
Result = TypeVar("Result")

_LATER_SECONDS = 0.5
_EXIT_SECONDS = 10
# Unlike other queues, this one may be used by a finalizer that interrupts another use of it.
_mail: SimpleQueue[Callable[[], object]] = SimpleQueue()
_later: deque[tuple[float, Callable[[], object]]] = deque()
_started = threading.Lock()  # taken once, and never released


def post(action: Callable[..., object], *args: Any) -> None:
    """Never waits. If the action fails, that is logged."""
    _mail.put(functools.partial(action, *args))
    if _started.acquire(blocking=False):
        threading.Thread(target=_serve, name=RAM, daemon=True).start()
        atexit.register(_finish_posted)


def ask(action: Callable[..., Result], *args: Any) -> Result | None:
    """Posts, and waits for the result or the error."""
    # Only a finalizer can ask from a worker, or once Python has stopped its threads. It would wait forever.
    if is_worker() or sys.is_finalizing():
        post(action, *args)
        return None
    answer: Future[Result] = Future()
    post(_answer, answer, functools.partial(action, *args))
    return answer.result()


def post_later(action: Callable[[], object]) -> None:
    """For the RAM thread itself: runs the action in half a second."""
    _later.append((time.monotonic() + _LATER_SECONDS, action))


def _finish_posted() -> None:
    """A program may end right after closing a model. The driver must not shut down under the unlocking."""
    done = threading.Event()
    post(done.set)
    done.wait(_EXIT_SECONDS)


def _answer(answer: Future[Result], action: Callable[[], Result]) -> None:
    try:
        answer.set_result(action())
    except BaseException as error:
        answer.set_exception(error)


def _next() -> Callable[[], object]:
    while not _later or (delay := _later[0][0] - time.monotonic()) > 0:
        with contextlib.suppress(Empty):
            return _mail.get(timeout=delay if _later else None)
    return _later.popleft()[1]


def _serve() -> None:
    while True:
        try:
            _next()()
        except BaseException as error:  # Every later step would wait forever for a thread that had ended.
            log.warning("PagedQuant could not give back or lock RAM: %s.", str(error))
