"""The order of a retry, in an application that records its allocations."""

import weakref

import pytest
import torch

from paged_quant import runtime


class Recording(runtime.Surroundings):
    def __init__(self):
        self.open, self.attempts, self.temporary, self.alive_at_the_end = False, 0, None, None

    def begin(self):
        self.open, self.attempts = True, self.attempts + 1

    def make_temporary(self):
        tensor = torch.zeros(())
        self.temporary = weakref.ref(tensor)
        return tensor

    def is_recording(self):
        return self.open

    def before_retry(self):
        if self.open:
            self.open, self.alive_at_the_end = False, self.temporary() is not None


def run_short():
    raise torch.OutOfMemoryError("CUDA out of memory.")


def fail_next_bind(layer):
    def bind(*_):
        del layer._bind
        run_short()

    layer._bind = bind


@pytest.mark.parametrize("place", ["layer", "between layers"])
def test_the_recording_ends_before_a_tensor_is_freed_and_the_step_repeats(paged, tokens, place):
    application = Recording()
    module, model = paged(2, surroundings=application)
    expected = module(tokens)
    model.unstage()

    def in_a_layer():
        application.begin()
        # No name holds this one, so it goes as soon as the error leaves the layer.
        return (application.make_temporary(), module(tokens))[1]

    def between_layers():
        application.begin()
        _named = application.make_temporary()
        return run_short() if application.attempts == 1 else module(tokens)

    if place == "layer":
        fail_next_bind(module.blocks[1][1].layer)
    assert torch.equal(model.run(in_a_layer if place == "layer" else between_layers), expected)
    assert (application.attempts, application.alive_at_the_end) == (2, True)


def test_a_layer_outside_any_step_ends_the_recording_and_repeats_itself(paged, device):
    application = Recording()
    module, model = paged(1, surroundings=application)
    linear, x = module.blocks[0][1], torch.ones(3, 512, dtype=torch.bfloat16, device=device)
    expected = linear(x)
    model.unstage()
    application.begin()
    _named = application.make_temporary()
    fail_next_bind(linear.layer)
    assert torch.equal(linear(x), expected)
    assert not application.open
