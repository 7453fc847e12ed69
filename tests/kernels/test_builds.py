"""Compiling on other threads, with the real NVRTC. Only the last tests need a card."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from paged_quant import runtime
from paged_quant.harness.packed_weights import random_weight
from paged_quant.quant.kernels import builds, compiler, launcher, readers, recoders
from paged_quant.quant.kernels.card import Card
from paged_quant.quant.kernels.errors import BuildError
from paged_quant.quant.ops import Request
from paged_quant.quant.ops.registry import first_plan
from paged_quant.tests.kernels.support import BF16, GPU, assert_same_bits, normal
from paged_quant.tests.kernels.test_compiler import (  # noqa: F401 (two fixtures)
    E4M3,
    ELF,
    SMALL,
    folder,
    forget,
    own_sources,
    pytestmark,
)

CARD = Card(GPU, 86, 86, 1)
OTHERS = [recoders.ScaleFinder.source(readers.dense(dtype, 1, 8)) for dtype in (BF16, E4M3, torch.float32)]


class Compiles:
    """Notes each real compile with its thread. Those on other threads stand still until `go` is set."""

    def __init__(self):
        self.made, self.begun, self.go = [], threading.Event(), threading.Event()
        self._real = compiler.build

    def __call__(self, source, *card):
        is_ahead = threading.current_thread().name == builds.THREAD_NAME
        self.made.append((source, is_ahead))
        if is_ahead:
            self.begun.set()
            assert self.go.wait(60)
        return self._real(source, *card)

    def finish(self):
        self.go.set()
        for thread in list(builds._workers):
            thread.join()


@pytest.fixture
def compiles(monkeypatch):
    noted = Compiles()
    noted.finish()  # what earlier tests left
    noted.go.clear()
    monkeypatch.setattr(compiler, "build", noted)
    monkeypatch.setattr(builds, "_MOST_THREADS", 1)
    launcher._load.cache_clear()
    yield noted
    noted.finish()
    launcher._load.cache_clear()


def test_callers_share_the_compile_that_is_in_flight(compiles):
    assert not builds.start(SMALL, CARD)
    assert compiles.begun.wait(60)
    with ThreadPoolExecutor(3) as pool:
        answers = [pool.submit(builds.build, SMALL, 86, 86) for _ in range(3)]
        compiles.go.set()
    assert all(answer.result().startswith(ELF) for answer in answers)
    assert compiles.made == [(SMALL, True)]


def test_a_caller_does_not_queue_and_a_need_comes_before_a_guess(compiles):
    guessed, needed, called = OTHERS
    builds.start(SMALL, CARD)
    assert compiles.begun.wait(60)
    builds.expect(guessed, CARD)
    builds.start(needed, CARD)
    builds.start(called, CARD)
    assert builds.build(called, 86, 86).startswith(ELF)
    compiles.finish()
    assert compiles.made == [(SMALL, True), (called, False), (needed, True), (guessed, True)]


def test_a_full_cache_starts_no_thread(compiles):
    compiler.build(SMALL, 86, 86)
    assert builds.start(SMALL, CARD)
    assert not builds._workers and compiles.made == [(SMALL, False)]


def test_a_subject_is_new_once_for_each_card_and_version_of_the_sources(own_sources):  # noqa: F811
    assert [builds.is_new(subject, CARD) for subject in "aab"] == [True, False, True]
    assert builds.is_new("a", Card(GPU, 80, 86, 1))
    forget()
    assert not builds.is_new("a", CARD)
    (own_sources / "new.cuh").touch()
    forget()
    assert builds.is_new("a", CARD)


def test_planning_waits_for_nothing_and_hears_of_a_failure_later(compiles, own_sources, caplog):  # noqa: F811
    (own_sources / "convert.cu").write_text("not C++")
    request = Request(random_weight("mxfp8", 32, 64), BF16, CARD)
    with launcher.promising() as promises:
        assert first_plan("decode", "mxfp8", request, "native", []).kernel == "native: decode"
    compiles.finish()
    assert not promises.keep()
    assert first_plan("decode", "mxfp8", request, "native", []).kernel == "torch: decode"
    assert len(compiles.made) == 1 and caplog.text.count("convert.cu did not compile") == 1
    with pytest.raises(BuildError):
        next(iter(promises.kernels.values())).launch(1, 32, 0, 0, b"")


_LEAVER = """
import runpy, sys, torch
runpy.run_path(sys.argv[1])
from paged_quant.quant.kernels import builds, passes
from paged_quant.quant.kernels.card import Card
plain = ("operand", 0), ((torch.bfloat16, 1, True),), torch.bfloat16
sources = [passes.PrepareKind(*plain, 256 * strips).source() for strips in range(1, 101)]
for source in sources:
    builds.start(source, Card(None, 86, 86))
builds.build(sources[0], 86, 86)
"""


def test_the_process_ends_cleanly_without_what_is_still_queued(folder):  # noqa: F811
    command = [sys.executable, "-c", _LEAVER, Path(__file__).parents[1] / "conftest.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert 0 < len(list(folder.glob("*.bin"))) < 100 and not list(folder.glob("*.tmp"))


def paged_layer():
    layer = runtime.PagedLayer("layer", random_weight("int8_convrot", 256, 256), None, "linear")
    return layer, runtime.PagedModel("model", [layer], GPU, BF16, kernels="native")


def result_of(layer, model):
    try:
        return layer.linear(normal(64, 256).to(GPU)), model.layers()[0]["kernel"]
    finally:
        model.close()


@pytest.mark.gpu
@pytest.mark.parametrize("broken", [(), ("gemm_sm80", "gemm_sm90")])
def test_a_model_loads_before_its_kernels_and_then_runs_as_any_other(compiles, monkeypatch, broken):
    real = compiler._compile

    def compile_or_fail(nvrtc, name, text, options):
        return real(nvrtc, name, "not C++" if name in broken else text, options)

    monkeypatch.setattr(compiler, "_compile", compile_or_fail)
    layer, model = paged_layer()
    assert compiles.begun.wait(60) and len(compiles.made) == 1
    compiles.go.set()
    first, kernel = result_of(layer, model)
    again, same_kernel = result_of(*paged_layer())
    assert_same_bits(first, again)
    assert kernel == same_kernel and ("mma" in kernel) != bool(broken)
    assert len({source for source, _ in compiles.made}) == len(compiles.made)
