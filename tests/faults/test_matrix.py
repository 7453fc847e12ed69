"""Each call fails in turn, at every point of a small run."""

import errno
import functools
import gc
import os
from collections import Counter

import pytest
import torch

from paged_quant import aimdo, runtime
from paged_quant.aimdo.backends import address_space, file_calls
from paged_quant.quant.kernels import launcher
from paged_quant.quant.kernels.errors import BuildError
from paged_quant.tests.aimdo.ledger import CALLS
from paged_quant.tests.aimdo.support import EXHAUSTIVE
from paged_quant.tests.faults.rig import Interrupt

ERRORS = {
    "driver error": lambda call: aimdo.DriverError(call, 999, "INJECTED"),
    "out of memory": lambda call: aimdo.OutOfDeviceMemory(call, 2, "INJECTED"),
    "interrupt": Interrupt,
}
READ_ERRORS = {"driver error": errno.EIO, "out of memory": errno.ENOMEM}
# The system's calls on the model's file, which fail with an OSError.
FILE_CALLS = ("reopen", "read", "uncache", "allow_guesses")
# Only the main thread is ever interrupted, and these calls are made on others.
IN_THE_BACKGROUND = {"lock", "read"}
STREAMING_CALLS = [call for call in CALLS if call not in ("fill", "copy_to_host", "copy_on_device")]
# With room to lock everything, a run need not use the reader's slots.
CALLS_OF_A_NEW_PAGER = sorted(
    {*STREAMING_CALLS, "allocate_copy"} - {"allocate_host", "free_host", "synchronize"}
)


class Run:
    """Loads, streams, grows, gives memory back and closes. The `turn`th `call` fails, once."""

    def __init__(self, rig, kind=None, call=None, turn=None):
        self.rig, self.kind, self.fault = rig, kind, (call, turn)
        self.calls = Counter()
        self.raised = False

    def before(self, call):
        self.calls[call] += 1
        if (call, self.calls[call]) == self.fault:
            if call in FILE_CALLS:
                raise OSError(READ_ERRORS[self.kind], os.strerror(READ_ERRORS[self.kind]))
            raise ERRORS[self.kind](call)

    def attempt(self, action, again=True):
        """A failure must be clear and leave no pin, and then the same thing must work."""
        try:
            return action()
        except (Interrupt, aimdo.AimdoError, torch.cuda.OutOfMemoryError) as error:
            call = self.fault[0]
            clues = (self.rig.path.name,) if call in FILE_CALLS else (call, "ran out of memory")
            assert not self.raised and any(clue in str(error) for clue in clues), error
            assert isinstance(error, Interrupt) == (self.kind == "interrupt")
        self.raised = True
        self.rig.assert_nothing_is_pinned()
        return action() if again else None

    def play(self):
        rig = self.rig
        rig.ledger.before = self.before
        module, model = self.attempt(rig.load)
        self.attempt(lambda: rig.check(module))
        model.pager.ram.wait()  # for the copies, which begin only when a step shows what is streamed
        self.attempt(lambda: rig.check(module))
        self.attempt(model.release)
        self.attempt(lambda: model.set_limits(runtime.Limits(2 * rig.page)))
        self.attempt(lambda: rig.check(module))
        aimdo.vbars_analyze(rig.device)
        self.attempt(model.close, again=False)  # nobody closes twice: what is left goes with the model
        rig.ledger.before = lambda call: None


class RunWithALoRA(Run):
    """A paged LoRA comes and goes, and each time a new pager takes over the locked RAM."""

    def play(self):
        rig = self.rig
        module, model = rig.load()
        up, down = torch.ones(rig.width, 32), torch.ones(32, rig.width)
        # At strength 0 it changes no bit, so the rig's own result still holds.
        lora = runtime.LayerPatch((runtime.LowRankBranch(up, down, 0.0, is_paged=True),))
        rig.check(module)
        rig.ledger.before = self.before
        for patch in (lora, None):
            layout = model.stats()["layout"]
            for linear in module:
                linear.layer.set_patch(patch)
            self.attempt(lambda: rig.check(module))
            model.pager.ram.wait()
            assert model.stats()["layout"] > layout
        rig.ledger.before = lambda call: None
        model.close()


@pytest.fixture
def count(rig, record_property):
    """Adds a fault that was survived to the summary that conftest.py prints."""
    return lambda kind, raised: record_property("fault", (rig.device.type, kind, raised))


@pytest.fixture
def play_every_fault(rig, count, monkeypatch):
    ledger = rig.ledger

    def announce(owner, call):
        real = getattr(owner, call)
        monkeypatch.setitem(vars(owner), call, lambda *args: ledger.before(call) or real(*args))

    def allocate(size, real=address_space.allocate):
        ledger.before("allocate_copy")
        ledger.held.add(("allocate_copy", address := real(size)))
        return address

    def release(address, size, real=address_space.release):
        ledger.held.discard(("allocate_copy", address))
        real(address, size)

    for call in FILE_CALLS:
        announce(file_calls, call)
    announce(aimdo.get_backend(rig.device), "flush")
    monkeypatch.setattr(address_space, "allocate", allocate)
    monkeypatch.setattr(address_space, "release", release)

    def play(kind, call, run_class=Run):
        clean = run_class(rig)
        clean.play()
        assert clean.calls.keys() <= {*STREAMING_CALLS, *FILE_CALLS, "allocate_copy", "flush"}
        turns = range(1, clean.calls[call] + 1)
        assert turns, f"the run never calls {call}"
        if rig.device.type == "cuda" and not EXHAUSTIVE:
            turns = turns[:: len(turns) // 3 + 1]
        for turn in turns:
            print(f"{call} number {turn}")  # shown if the test fails
            run = run_class(rig, kind, call, turn)
            run.play()
            if rig.ledger.held:
                gc.collect()
            rig.assert_clean()
            if run.calls[call] >= turn:  # a few calls depend on the pace of the device or of a thread
                count(kind, run.raised)

    return play


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (kind, call)
        for kind in ERRORS
        for call in (*STREAMING_CALLS, "read")
        if kind != "interrupt" or call not in IN_THE_BACKGROUND
    ],
)
def test_every_backend_call_and_read_may_fail(rig, play_every_fault, kind, call):
    if kind == "interrupt" and rig.device.type == "cuda" and not EXHAUSTIVE:
        pytest.skip("set PAGED_QUANT_EXHAUSTIVE=1")
    # Room to lock one layer, so that the others are read through the file.
    rig.surroundings.lock_budget = aimdo.LockBudget(rig.page * 3 // 4)
    play_every_fault(kind, call)


@pytest.mark.slow
@pytest.mark.parametrize("kind", READ_ERRORS)
@pytest.mark.parametrize("call", CALLS_OF_A_NEW_PAGER)
def test_any_call_may_fail_while_a_paged_lora_comes_or_goes(play_every_fault, kind, call):
    play_every_fault(kind, call, RunWithALoRA)


@pytest.mark.parametrize("kind", READ_ERRORS)
@pytest.mark.parametrize("call", ["allocate_copy", "lock", "unlock", "read"])
def test_every_pinned_copy_may_fail_where_files_cannot_be_locked(
    rig, play_every_fault, kind, call, monkeypatch
):
    monkeypatch.setattr(aimdo.get_backend(rig.device), "locks_files", False)
    monkeypatch.setattr(rig, "load", functools.partial(rig.load, pages=0))
    play_every_fault(kind, call)


@pytest.fixture
def three_tiers(rig, monkeypatch):
    """As on Windows, with RAM for one pinned copy and one cached layer. The rest comes from the disk."""
    monkeypatch.setattr(aimdo.get_backend(rig.device), "locks_files", False)
    monkeypatch.setattr(aimdo.get_backend(rig.device), "batches", True)
    monkeypatch.setattr(file_calls, "shows_cache", lambda _: False)
    monkeypatch.setattr(rig, "load", functools.partial(rig.load, pages=0))
    rig.surroundings.lock_budget = aimdo.LockBudget(rig.page * 3 // 4, ram=rig.page * 5 // 4)


@pytest.mark.usefixtures("three_tiers")
@pytest.mark.parametrize("kind", READ_ERRORS)
@pytest.mark.parametrize(
    "call", [*FILE_CALLS, "synchronize", "copy_to_device", "flush", "allocate_host", "allocate_copy", "lock"]
)
def test_every_read_and_copy_may_fail_with_all_three_tiers_in_use(play_every_fault, kind, call):
    play_every_fault(kind, call)


@pytest.mark.usefixtures("three_tiers")
@pytest.mark.parametrize("call", ["read", "uncache"])
def test_every_read_may_fail_on_a_file_system_without_direct_reads(play_every_fault, call, monkeypatch):
    def reopen(descriptor, direct, real=file_calls.reopen):
        if direct:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real(descriptor, direct)

    monkeypatch.setattr(file_calls, "reopen", reopen)
    play_every_fault("driver error", call)


@pytest.mark.usefixtures("three_tiers")
@pytest.mark.parametrize("most", [1000, file_calls.SECTOR])
def test_reads_that_bring_less_than_was_asked_for_change_no_bit(rig, most, monkeypatch):
    """Network drives do this. After part of a sector, the rest of a direct read is refused as well."""
    real = file_calls.read
    monkeypatch.setattr(file_calls, "read", lambda *args: real(*args[:-1], min(args[-1], most)))
    run = Run(rig)
    run.play()
    assert not run.raised


@pytest.mark.gpu
@pytest.mark.parametrize("device", [torch.device("cuda", 0)], ids=["cuda"])
@pytest.mark.parametrize(
    ("stage", "error"),
    [
        ("build", BuildError("injected")),
        ("_load_binary", RuntimeError("cuModuleLoadData failed: INJECTED")),
        ("_load_binary", torch.cuda.OutOfMemoryError("cuModuleLoadData failed: out of memory")),
    ],
)
def test_every_kernel_may_fail_to_compile_or_load(rig, stage, error, monkeypatch, count):
    real, calls, turn = getattr(launcher, stage), [], 0

    def failing(*args):
        calls.append(args)
        if len(calls) == turn:
            raise error
        return real(*args)

    monkeypatch.setattr(launcher, stage, failing)
    try:
        while len(calls) >= turn:
            turn += 1
            calls.clear()
            launcher._load.cache_clear()
            module, model = rig.load(kernels="native")
            rig.check(module)
            model.close()
            if len(calls) >= turn:
                count("kernel", raised=False)
    finally:
        launcher._load.cache_clear()
    assert turn > 1 and not model.stats()["fallback_layers"]
