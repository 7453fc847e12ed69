import gc
import threading

import pytest
import torch

from paged_quant import aimdo
from paged_quant.aimdo import arena, backends
from paged_quant.aimdo.backends import file_calls
from paged_quant.tests.aimdo.ledger import Ledger
from paged_quant.tests.aimdo.queued import QueuedBackend
from paged_quant.tests.aimdo.support import small_page
from paged_quant.tests.aimdo.test_pager import Model
from paged_quant.tests.aimdo.turns import BLOCKS


@pytest.fixture(autouse=True)
def own_arenas(monkeypatch):
    """No VBAR or budget of another test takes part in this one."""
    monkeypatch.setattr(arena, "_arenas", {})


@pytest.fixture(params=["cpu", "queued", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    """Both real backends, and real RAM behind streams that queue."""
    if request.param == "queued":
        monkeypatch.setitem(backends._backends, torch.device("cpu"), QueuedBackend())
    return aimdo.get_backend(0 if request.param == "cuda" else "cpu")


@pytest.fixture
def ledger(backend, monkeypatch):
    """Fails the test if it leaves anything behind."""
    kept = Ledger(backend, monkeypatch)
    yield kept
    if kept.held:
        gc.collect()
    kept.assert_empty()


@pytest.fixture
def collecting(ledger):
    """Forces a collection at every backend call."""
    gc.freeze()  # collections then look only at what the test makes
    ledger.collects = True
    yield
    ledger.collects = False
    gc.unfreeze()


@pytest.fixture
def page(backend):
    return small_page(backend)


@pytest.fixture
def build(backend, ledger, tmp_path, page):
    def made(budget, name="model"):
        return Model(backend, tmp_path / name, [[page]] * BLOCKS, budget=budget, in_files=True)

    return made


@pytest.fixture(params=["in place", "copies"])
def locking(request, backend, monkeypatch):
    if request.param == "copies":
        monkeypatch.setattr(backend, "locks_files", False)


@pytest.fixture
def unseen_cache(monkeypatch):
    """As on Windows. The files of these tests are fresh, and would otherwise be found in the cache."""
    monkeypatch.setattr(file_calls, "shows_cache", lambda _: False)


@pytest.fixture
def reads(monkeypatch):
    """The thread and the position of each read."""
    made, real = [], file_calls.read

    def read(handle, target, position, size):
        made.append((threading.current_thread().name, position))
        return real(handle, target, position, size)

    monkeypatch.setattr(file_calls, "read", read)
    return made
