"""Hands commands from the server's threads to a moment when no model is in mid-step.

During a prompt that moment is the start of the next load or step, on ComfyUI's worker thread. Between prompts
the worker sleeps inside its queue and cannot be given work, so a watcher thread runs the commands in its
place. It holds the queue's lock meanwhile, which the worker needs before it can wake.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import torch

from ....runtime import live_models
from ..load import probe
from ..server import runs

_IDLE_CHECK_SECONDS = 0.1

_log = logging.getLogger("paged_quant")
_pending: deque[tuple[Callable[[], object], Future[None]]] = deque()
_for_idle: deque[Callable[[], object]] = deque()
# Sampling on several GPUs steps on several threads. None may begin a step while another runs a command.
_guard = threading.RLock()
_at_work = 0


def submit(command: Callable[[], object]) -> Future[None]:
    """Queues a command from any thread. Commands run once, in order."""
    outcome: Future[None] = Future()
    # A client that stops waiting must not be able to cancel it.
    outcome.set_running_or_notify_cancel()
    _pending.append((command, outcome))
    _watcher().set()
    return outcome


def after_the_prompts(command: Callable[[], object]) -> None:
    """Queues a command for when no prompt is running."""
    _for_idle.append(command)
    _watcher().set()


@contextlib.contextmanager
def working() -> Iterator[None]:
    """Wraps a load or a step. It runs the queued commands first, and holds back new ones until it ends."""
    global _at_work
    runs.note_use()
    with _guard:
        _drain()
        _at_work += 1
    try:
        yield
    finally:
        with _guard:
            _at_work -= 1


def _drain() -> None:
    """The caller holds `_guard`. A command that fails is reported to its sender and never to the prompt."""
    # A model patch may load a VAE, or another of our models, from inside a step.
    while _pending and not _at_work and not any(model.stepping for model in live_models()):
        command, outcome = _pending.popleft()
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
        while _pending or _for_idle:
            with queue.mutex:
                # An empty queue is not enough: after a prompt the worker may still be unloading models.
                worker_asleep = bool(queue.not_empty._waiters)
                if worker_asleep:
                    with _guard, torch.inference_mode():
                        while _for_idle:
                            _pending.append((_for_idle.popleft(), Future()))
                        _drain()
            if _pending or _for_idle:
                time.sleep(_IDLE_CHECK_SECONDS)
