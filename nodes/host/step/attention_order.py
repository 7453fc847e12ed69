"""Keeps the kernel of torch's attention, and so our bits, from depending on what the process ran before.

On the data centres' cards, torch puts cuDNN first at the first call of attention in a process. The host
gives each large call an order of its own, and puts the former one back afterwards. So if that first call is a
large one, it alone goes to cuDNN. If it is a small one, all the small ones do from then on.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ....quant.kernels.card import describe

_HAS_AN_ORDER = hasattr(torch._C, "_get_sdp_priority_order")
_OTHERS = [SDPBackend.FLASH_ATTENTION.value, SDPBackend.EFFICIENT_ATTENTION.value, SDPBackend.MATH.value]
_CUDNN = [SDPBackend.CUDNN_ATTENTION.value]
_REORDERED_GENERATIONS = (9, 10)
#: The cards in use on which torch does so. On any other, that order is somebody's choice.
reordering_cards: set[torch.device] = set()
# The order is the whole process's, and the steps of two cards may overlap.
_lock, _steps, _after_the_last_step = threading.Lock(), 0, contextlib.ExitStack()


@functools.cache
def take_first_call(device: torch.device) -> None:
    """Or the first picture after a start would have other bits than every later one."""
    if device.type == "cuda" and _HAS_AN_ORDER:
        query = torch.zeros(1, 1, 8, 8, device=device)
        with sdpa_kernel([SDPBackend.MATH], set_priority=True):
            torch._fused_sdp_choice(query, query, query)
        if describe(device).target // 10 in _REORDERED_GENERATIONS:
            reordering_cards.add(device)


@contextlib.contextmanager
def steady() -> Iterator[None]:
    """Wraps a step, in case a stock model made the first call. Any order but torch's own is left alone."""
    global _steps
    with _lock:
        found = torch._C._get_sdp_priority_order() if reordering_cards else []
        if found[:4] == _CUDNN + _OTHERS:
            torch._C._set_sdp_priority_order(_OTHERS + _CUDNN + found[4:])
            _after_the_last_step.callback(torch._C._set_sdp_priority_order, found)
        _steps += 1
    try:
        yield
    finally:
        with _lock:
            _steps -= 1
            if not _steps:
                _after_the_last_step.close()
