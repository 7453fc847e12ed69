"""The memory compiler of newer hosts, which serves a forward's allocations from a recorded graph.

Three facts about that graph shape our part. It fails for good at its first failed allocation. It then passes
the frees of its own tensors to the driver, which refuses them, unless it is aborted first. And its pause is a
flag that nobody can read, so whoever ends a pause ends the host's too.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import Any

import torch

from .... import aimdo

_FAILURE = "aimdo memory compile error"
# A graph that ran short has taken every page that it could get.
_NEARLY_FULL = 64 << 20


def _host(name: str) -> Any:
    """Only newer hosts have these. The probe vouches for them there."""
    return getattr(sys.modules.get("comfy.model_prefetch"), name, None)


def _open_graph() -> Any:
    graph = (_host("MALLOC_GRAPHS") or {}).get(threading.get_ident())
    # Were the mark renamed, a closed graph would raise at its use here, and not go unnoticed.
    return graph if getattr(graph, "_comfy_active", True) else None


def is_open() -> bool:
    return _open_graph() is not None


def was_used() -> bool:
    return bool(_host("MALLOC_GRAPH_USED"))


def unrecorded() -> contextlib.AbstractContextManager[object]:
    """A graph serves one stream. Pointing it at another for a while leaves its pause as it was."""
    graph = _open_graph()
    if graph is None:
        return contextlib.nullcontext()
    copies = aimdo.get_backend(torch.device("cuda", torch.cuda.current_device())).copy_stream
    elsewhere: contextlib.AbstractContextManager[object] = graph.use_stream(torch.cuda.ExternalStream(copies))
    return elsewhere


def abandon() -> None:
    """Tensors that are still alive keep their memory. The next forward records afresh."""
    if cleanup := _host("cleanup_malloc_graph"):
        cleanup()


def ran_short(error: BaseException, device: torch.device) -> bool:
    """Where a library swallows the failed allocation, all that shows is the graph's next complaint."""
    return _FAILURE in str(error) and aimdo.device_memory(device)[0] < _NEARLY_FULL
