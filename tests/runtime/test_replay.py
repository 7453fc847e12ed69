"""Graph replay gives the eager step's bits, or steps aside. The pager's part is in tests/aimdo."""

import pytest
import torch

from paged_quant.runtime import LayerPatch, Limits, LowRankBranch

PAGE = 2 << 20
on_gpu = pytest.mark.parametrize("device", [pytest.param(torch.device("cuda", 0), marks=pytest.mark.gpu)])


def replaying(model, function):
    model.pager.ram.wait()
    return lambda x: model.run(lambda: model.replayer.call(function, x))


def inputs(device, rows=40):
    return [torch.randn(rows, 512, device=device, dtype=torch.bfloat16) for _ in range(6)]


@on_gpu
@pytest.mark.parametrize("format", ["none", "float8_e4m3fn", "int8_convrot", "nvfp4"])
def test_replay_follows_shapes_patches_and_residency(paged, device, format):
    module, model = paged(quantize=format)
    body = torch.nn.Sequential(*module.blocks)
    lora = LayerPatch((LowRankBranch(torch.randn(1024, 4), torch.randn(4, 512), 0.01),))
    for cap, patch, rows in [(None, None, 40), (PAGE, None, 40), (PAGE, lora, 40), (0, lora, 200)]:
        xs = inputs(device, rows)
        model.set_limits(Limits(cap))
        module.blocks[2][1].layer.set_patch(patch)
        expected = [model.run(lambda x=x: body(x)) for x in xs]
        if not model.replayer.enabled:
            model.replayer.enable(True)
        before = model.stats()["replay"]["replays"]
        for x, output in zip(xs, expected, strict=True):
            assert torch.equal(replaying(model, body)(x), output)
        assert model.stats()["replay"]["disabled"] is None
        assert model.stats()["replay"]["replays"] > before


@on_gpu
@pytest.mark.parametrize(("flaw", "reason"), [("sync", "cannot be captured"), ("state", "differed")])
def test_a_step_that_cannot_be_replayed_runs_eagerly(paged, device, caplog, flaw, reason):
    module, model = paged(watermark_bytes=PAGE)
    body, calls = torch.nn.Sequential(*module.blocks), []

    def step(x):
        calls.append(None)
        y = body(x)
        return y * (float(y.sum()) * 0 + 1) if flaw == "sync" else y + len(calls)

    model.replayer.enable(True)
    for x in inputs(device):
        number = len(calls) + 1
        expected = model.run(lambda x=x: body(x))
        assert torch.equal(replaying(model, step)(x), expected if flaw == "sync" else expected + number)
    assert reason in model.stats()["replay"]["disabled"]
    assert caplog.text.count("runs without replay") == 1


@pytest.mark.parametrize("device", [torch.device("cpu")])
def test_the_cpu_says_once_that_it_has_no_graphs(paged, device, caplog):
    module, model = paged(blocks=1)
    model.replayer.enable(True)
    for x in inputs(device):
        assert torch.equal(replaying(model, module.blocks[0])(x), module.blocks[0](x))
    assert caplog.text.count("it needs a CUDA device") == 1


@pytest.mark.parametrize("device", [torch.device("cpu")])
def test_memory_is_set_aside_for_a_graph_only_while_there_may_be_one(paged, device):
    module, model = paged(blocks=1)
    assert model.replayer.reserve(PAGE) == 0
    model.replayer.enable(True)
    assert model.replayer.reserve(PAGE) >= PAGE
    replaying(model, module.blocks[0])(inputs(device)[0])
    assert model.replayer.reserve(PAGE) == 0
    model.replayer.enable(True)
    assert model.replayer.reserve(PAGE) >= PAGE and model.stats()["replay"]["disabled"] is None
