import gc

import pytest
import torch

from paged_quant import aimdo
from paged_quant.aimdo import arena, backends
from paged_quant.tests.aimdo.ledger import Ledger
from paged_quant.tests.aimdo.queued import QueuedBackend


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
