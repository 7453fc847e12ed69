"""A model may call its layers on several streams, as SAM 3's tracker does with the next frame's backbone."""

import contextlib

import torch

from paged_quant.tests.aimdo.queued import QueuedBackend
from paged_quant.tests.aimdo.support import finish, small_page
from paged_quant.tests.aimdo.test_pager import Model


@contextlib.contextmanager
def on_another_stream(backend, monkeypatch):
    if isinstance(backend, QueuedBackend):
        with monkeypatch.context() as patch:
            patch.setattr(backend, "current_stream", lambda: 7)
            yield
    else:
        with torch.cuda.stream(torch.cuda.Stream() if backend.device.type == "cuda" else None):
            yield


def test_the_ring_is_not_overwritten_under_the_work_of_another_stream(backend, tmp_path, monkeypatch):
    """A small block leaves no room for the next, so the copy over it is queued from the other stream."""
    sizes = [[small_page(backend) * (1 + index * 5 % 7)] for index in range(24)]
    with Model(backend, tmp_path, sizes) as model:
        for index in [*range(24)] * 3:
            with contextlib.ExitStack() as stack:
                if index % 8 < 3:
                    stack.enter_context(on_another_stream(backend, monkeypatch))
                model.step(0, [index], slow=backend.current_stream(), learn=False)
        with on_another_stream(backend, monkeypatch):
            finish(backend)
