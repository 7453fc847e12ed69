"""Wraps a real backend, to list what it has handed out and to make any one call fail."""

import gc
import threading

from paged_quant.aimdo import Backend, ram
from paged_quant.aimdo.ram import client
from paged_quant.aimdo.workers import CLOSING

# The call that makes a resource, and the call that gives it back.
UNDO = {
    "reserve": "unreserve",
    "map": "unmap",
    "allocate": "free",
    "allocate_host": "free_host",
    "lock": "unlock",
    "create_event": "destroy_event",
}
MADE_BY = {undo: make for make, undo in UNDO.items()}
CALLS = sorted(Backend.__abstractmethods__ - {"current_stream"})  # that one asks torch, not the driver


class Ledger:
    def __init__(self, backend, monkeypatch):
        self.held = set()
        #: Called with the name of each call before it is made. It may raise.
        self.before = lambda call: None
        #: Whether the collector runs before each call, and so on every thread that makes one.
        self.collects = False
        self._guard = threading.RLock()
        for call in CALLS:
            monkeypatch.setitem(vars(backend), call, self._wrap(call, getattr(backend, call)))

    def _wrap(self, call, real):
        def wrapped(*args, **kwargs):
            if self.collects:
                gc.collect()
            with self._guard:
                self.before(call)
                result = real(*args, **kwargs)
                if call in UNDO:
                    self.held.add((call, args[0] if result is None else result))
                elif call in MADE_BY:
                    self.held.discard((MADE_BY[call], args[0]))
                return result

        return wrapped

    def count(self, call):
        return sum(made_by == call for made_by, _ in self.held)

    def assert_empty(self):
        """A pager is closed in the background, so this waits for that first."""
        for closing in [each for each in threading.enumerate() if each.name == CLOSING]:
            closing.join()
        for owner in list(client._owners.values()):
            ram.wait(owner._budget)
        assert not self.held, f"left behind: {sorted(call for call, _ in self.held)}"
