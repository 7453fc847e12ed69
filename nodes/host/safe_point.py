"""Hands commands from the server's threads to a moment when no model is in mid-step.

During a prompt that moment is the next call of `drain` on ComfyUI's worker thread. Between prompts the
worker sleeps inside its queue and cannot be given work, so a watcher thread drains in its place while
it holds the queue's lock, which the worker needs before it can wake.
"""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

import torch

from ...runtime import live_models
from . import probe, runs

_IDLE_CHECK_SECONDS = 0.1

_log = logging.getLogger("paged_quant")
_pending: deque[tuple[Callable[[], object], Future[None]]] = deque()


def submit(command: Callable[[], object]) -> Future[None]:
    """Queues a command from any thread. Commands run once, in order."""
    outcome: Future[None] = Future()
    # A client that stops waiting must not be able to cancel it.
    outcome.set_running_or_notify_cancel()
    _pending.append((command, outcome))
    _watcher().set()
    return outcome


def drain() -> None:
    """Runs the queued commands. One that fails is reported to its sender and never to the prompt."""
    runs.note_use()
    # A model patch may load a VAE, or another of our models, from inside a step.
    while _pending and not any(model.stepping for model in live_models()):
        try:
            command, outcome = _pending.popleft()
        except IndexError:  # multi-GPU sampling drains from several threads
            return
        try:
            command()
        except Exception as error:
            _log.exception("PagedQuant: a command from the panel failed")
            # The error's traceback would keep the model alive.
            outcome.set_exception(RuntimeError(str(error)))
        else:
            outcome.set_result(None)


@functools.cache
def _watcher() -> threading.Event:
    """Starts the watcher on first use and returns the event that wakes it."""
    wake = threading.Event()
    threading.Thread(target=_watch, args=(wake,), name="paged-quant-idle", daemon=True).start()
    return wake


def _watch(wake: threading.Event) -> None:
    from server import PromptServer

    if name := probe.missing_from_queue(PromptServer.instance):
        _log.warning(
            "PagedQuant: commands from the panel wait for the next prompt: this ComfyUI has no %s; "
            "update PagedQuant.",
            name,
        )
        return
    queue = PromptServer.instance.prompt_queue
    while wake.wait():
        wake.clear()
        while _pending:
            with queue.mutex:
                # An empty queue is not enough: after a prompt the worker may still be unloading models.
                worker_asleep = bool(queue.not_empty._waiters)
                if worker_asleep:
                    with torch.inference_mode():
                        drain()
            if not worker_asleep:
                time.sleep(_IDLE_CHECK_SECONDS)
