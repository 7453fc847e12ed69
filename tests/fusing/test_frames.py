"""Convolutional blocks give their own result when they are recorded, whole or in strips."""

import pytest
import torch

from paged_quant import runtime
from paged_quant.quant.kernels.card import AMPERE
from paged_quant.quant.kernels.errors import BuildError
from paged_quant.quant.ops import frames
from paged_quant.runtime import spill
from paged_quant.runtime.fusing.frames import convolution
from paged_quant.runtime.fusing.frames.steps import Bias, FramePass, Padding, Statistics
from paged_quant.runtime.fusing.recorder import Unrecordable
from paged_quant.tests.fusing.frame_blocks import Carried, Clip, Mixture, Picture, Wide, noise
from paged_quant.tests.fusing.support import error, recorder_for


@pytest.fixture(autouse=True)
def int8_on_any_card(monkeypatch):
    monkeypatch.setattr(frames, "_gains", lambda card: card.generation >= AMPERE)


@pytest.fixture
def run(device, monkeypatch):
    """Gives a block's results, and the recorder if it had one."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def run(make, dtype, recorded=True, **options):
        block = make()
        x = noise(*block.shape, seed=99).bfloat16().to(device, dtype)
        if dtype is torch.float64:
            return block(x), None
        layers = [conv.layer for conv in block.convs]
        model = runtime.PagedModel("frames", layers, device, dtype, page_size=2 << 20, **options)
        recorder = recorder_for(model)
        try:
            model.run(lambda: block(x.clone()))
            vars(block).get("caches", {}).clear()
            return model.run(lambda: recorder.run(block, x) if recorded else block(x)), recorder
        finally:
            model.close()

    return run


def worst(results, references):
    return max(error(*pair) for pair in zip(results, references, strict=True))


@pytest.mark.parametrize("strip_bytes", [convolution.STRIP_BYTES, 20_000, 1])
@pytest.mark.parametrize("block", [Picture, Clip, Carried])
def test_a_decoder_is_nothing_but_passes_and_convolutions(run, monkeypatch, block, strip_bytes):
    monkeypatch.setattr(convolution, "STRIP_BYTES", strip_bytes)
    results, recorder = run(block, torch.float32)
    assert worst(results, run(block, torch.float64)[0]) < 1e-5
    assert not recorder.breaks
    assert set(map(type, recorder.steps)) <= {convolution.Convolution, FramePass, Padding, Statistics, Bias}


def test_a_picture_has_passes_of_its_own_only_for_the_result(run):
    _, recorder = run(Picture, torch.float32)
    assert [step.node.shape for step in recorder.steps if isinstance(step, FramePass)] == [(2, 3, 26, 38)]


def test_a_chunk_does_not_wait_in_the_place_of_its_last_frames(run, monkeypatch):
    sizes, convolve = [], convolution.Convolution.run

    def noting(step, own):
        convolve(step, own)
        sizes.append(sum(each.numel() for each in own.tensors.values()))

    monkeypatch.setattr(convolution.Convolution, "run", noting)
    run(Carried, torch.float32)
    # The clip, two frames for each layer, three chunks at work, and the results.
    assert max(sizes) < (24 + 8 * 2 + 3 * 10 + 24 * 3 / 16) * 16 * 7 * 9


def test_a_convolution_may_have_more_channels_than_a_pass(run):
    results, recorder = run(Wide, torch.float32)
    assert worst(results, run(Wide, torch.float64)[0]) < 1e-5
    outputs = [step.makes[0].shape[4] for step in recorder.steps if type(step) is convolution.Convolution]
    assert outputs == [8192, 16]


def test_a_pass_that_cannot_be_compiled_leaves_the_block_to_run_unrecorded(run, monkeypatch):
    def refuse(*_):
        raise BuildError("frames.cu did not compile")

    monkeypatch.setattr(frames, "write", refuse)
    with pytest.raises(Unrecordable, match="did not compile"):
        run(Picture, torch.float32)


def test_a_lack_of_memory_in_waiting_work_is_not_left_to_the_block_that_catches_it(run, monkeypatch):
    class Careful(Picture):
        def __call__(self, x):
            x = self.first(x)
            try:
                return x.softmax(1)
            except torch.cuda.OutOfMemoryError:
                return x.softmax(1)

    def lack(*_):
        raise torch.cuda.OutOfMemoryError("out of memory")

    monkeypatch.setattr(convolution.Convolution, "run", lack)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        run(Careful, torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("block", [Picture, Clip])
def test_halves_err_about_as_much_as_unrecorded(run, monkeypatch, block, dtype):
    monkeypatch.setattr(convolution, "STRIP_BYTES", 20_000)
    right, plain = run(block, torch.float64)[0], run(block, dtype, recorded=False)[0]
    assert worst(run(block, dtype)[0], right) < 1.25 * worst(plain, right)


@pytest.mark.parametrize("block", [lambda: Picture(64), Clip, lambda: Clip(160)], ids=["64", "96", "160"])
def test_int8_errs_as_its_codes_do_and_has_no_seams(run, monkeypatch, block):
    right, floats = run(block, torch.float64)[0], run(block, torch.float16)[0]
    whole = run(block, torch.float16, matmul="fast")[0]
    assert 4 * worst(floats, right) < worst(whole, right) < 0.025
    monkeypatch.setattr(convolution, "STRIP_BYTES", 20_000)
    assert worst(run(block, torch.float16, matmul="fast")[0], right) < 0.025


@pytest.mark.parametrize("part", range(4))
def test_mixtures_give_what_they_give_unrecorded(run, monkeypatch, device, part):
    monkeypatch.setattr(convolution, "STRIP_BYTES", (1 << 30, 8_000)[part % 2])
    # On a GPU each has kernels of its own to compile.
    for seed in range(part, 8 if device.type == "cuda" else 120, 4):
        right, results = (run(lambda: Mixture(seed), dtype)[0] for dtype in (torch.float64, torch.float32))  # noqa: B023
        assert worst(results, right) < 2e-5, seed


@pytest.mark.gpu
@pytest.mark.parametrize("matmul", ["auto", "fast"])
def test_frames_in_ram_have_the_same_bits(monkeypatch, matmul):
    device, results = torch.device("cuda", 0), []
    monkeypatch.setattr(spill, "_SMALLEST", 0)
    for headroom in (0, 1 << 50):
        block, surroundings = Clip(), runtime.Surroundings()
        layers = [conv.layer for conv in block.convs]
        model = runtime.PagedModel(
            "frames", layers, device, torch.bfloat16, matmul=matmul, surroundings=surroundings
        )
        surroundings.headroom = lambda _, size=headroom: size
        recorder, x = recorder_for(model), noise(*block.shape).to(device, torch.bfloat16)
        recorder.context.allocate = spill.Spill(model).empty
        before = torch.cuda.memory_allocated()
        results.append(model.run(lambda: recorder.run(block, x)))  # noqa: B023
        on_the_card = torch.cuda.memory_allocated() - before
        model.close()
    assert on_the_card < sum(each.nbytes for each in results[1]) / 2
    for one, other in zip(*results, strict=True):
        assert torch.equal(one.cpu(), other.cpu())
