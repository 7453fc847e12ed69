"""Code that reads, saves, differentiates or compiles a paged layer."""

import pytest
import safetensors.torch
import torch

from paged_quant import quant, runtime
from paged_quant.runtime import Limits

PAGE = 2 << 20


@pytest.mark.parametrize("inference", [False, True])
def test_reading_the_weight_decodes_it_from_the_pages(paged, tokens, device, inference):
    module, model = paged(blocks=2, quantize="int8_convrot")
    linear = module.blocks[0][1]
    expected = linear.layer.weight.dequantize(torch.bfloat16)
    with torch.inference_mode(inference):
        module(tokens)
        copied = model.stats()["bytes_loaded"] + model.stats()["bytes_streamed"]
        assert (linear.weight.shape, linear.weight.device) == (expected.shape, device)
        assert torch.equal((linear.weight * 1).cpu(), expected)
        assert torch.equal(linear.weight.detach()[3].cpu(), expected[3])
        assert torch.equal(torch.empty_like(expected).copy_(linear.weight), expected)
    assert model.stats()["bytes_loaded"] + model.stats()["bytes_streamed"] == copied


def test_a_forward_that_was_set_on_the_instance_still_runs(network, paged, tokens, device):
    module = network(blocks=2)
    plain = module.forward
    module.forward = lambda tokens, only: -plain(tokens, only)
    model = runtime.page_module(module, device, page_size=PAGE)
    assert torch.equal(module(tokens, only=[1]), -paged(blocks=2)[0](tokens, only=[1]))
    model.wait_for_timings()
    assert len(model.stats()["steps"]) == 1
    model.close()


def test_the_weight_cannot_be_changed_in_place_or_through_a_copy(paged, tokens):
    module, _ = paged(blocks=2)
    expected = module(tokens)
    weight = module.blocks[0][1].weight
    with pytest.raises(RuntimeError, match="in place"):
        weight.mul_(2)
    weight.to(weight.device).zero_()
    weight.to("cpu").zero_()
    assert torch.equal(module(tokens), expected)


@pytest.mark.parametrize("inference", [False, True])
def test_no_write_to_a_mapped_layer_is_lost_or_fatal(network, tokens, device, tmp_path, inference):
    path = tmp_path / "net.safetensors"
    safetensors.torch.save_file(network(1).state_dict(), path)
    module = network(1)
    with torch.inference_mode(inference):
        runtime.page_module(module, device, weights=quant.open_checkpoint(path).entries, page_size=PAGE)
        expected, linear = module(tokens), module.blocks[0][1]
        for name in ("weight", "bias"):
            own, entry = getattr(linear, name), linear.state_dict()[name]
            for write in (
                lambda tensor: tensor.data[:2].add_(1),
                lambda tensor: tensor.view(-1).chunk(2)[1].zero_(),
                lambda tensor: tensor.__setitem__(0, 1),
                lambda tensor: setattr(tensor, "data", tensor * 2),
                lambda tensor: torch.neg(tensor, out=tensor),
                torch.nn.init.zeros_,
            ):
                for tensor in (own, entry):
                    with pytest.raises(RuntimeError, match="before `page_module`"):
                        write(tensor)
            with pytest.raises(RuntimeError, match="before `page_module`"):
                setattr(linear, name, torch.nn.Parameter(own * 2))
        assert torch.equal(module(tokens), expected)


def test_foreign_kernels_never_get_a_null_pointer(paged):
    module, _ = paged(blocks=1, quantize="float8_e4m3fn")
    weight = module.blocks[0][1].weight
    assert weight.contiguous().data_ptr()
    assert torch.equal(torch.from_dlpack(weight), weight.to(weight.device))
    with pytest.raises(RuntimeError, match="no address"):
        weight.data_ptr()
    with pytest.raises(RuntimeError, match="storage"):
        torch.empty(0, device=weight.device).set_(weight.untyped_storage())


@pytest.mark.parametrize("inference", [False, True])
def test_a_tensor_that_takes_the_weight_as_its_data_gets_a_copy(paged, tokens, device, inference):
    module, _ = paged(blocks=1, quantize="float8_e4m3fn")
    expected, old = module(tokens), module.blocks[0][1]
    with torch.inference_mode(inference):
        new = torch.nn.Linear(512, 1024).requires_grad_(False)
        new.weight.data, new.bias.data = old.weight.data, old.bias
        assert new.weight.device == device
        assert torch.equal(new.weight.cpu(), old.layer.weight.dequantize(torch.bfloat16))
        new.weight.t().zero_()
        new.bias.zero_()
    old.layer.model.release()
    assert torch.equal(module(tokens), expected)


def test_a_saved_model_is_paged_from_its_file(paged, network, tokens, device, tmp_path):
    module, _ = paged(quantize="nvfp4")
    path = tmp_path / "net.safetensors"
    safetensors.torch.save_file({key: value.cpu() for key, value in module.state_dict().items()}, path)
    with torch.device("meta"):
        empty = network()
    weights = quant.open_checkpoint(path).entries
    model = runtime.page_module(empty, device, weights=weights, page_size=PAGE, watermark_bytes=PAGE)
    assert torch.equal(empty(tokens), module(tokens))
    assert model.stats()["bytes_streamed"] > 0


def test_a_layer_without_values_is_named(network):
    with torch.device("meta"):
        empty = network()
    with pytest.raises(ValueError, match="Layer embed has no values"):
        runtime.page_module(empty, "cpu")


def test_gradients_reach_the_input(paged, device, error):
    module, _ = paged(blocks=1, quantize="float8_e4m3fn")
    linear = module.blocks[0][1]
    x = torch.randn(4, 512, device=device, dtype=torch.bfloat16, requires_grad=True)
    linear(x).sum().backward()
    assert error(x.grad[0], linear.weight.to(torch.float32).sum(0)) < 0.01


def test_moving_pages_recompiles_nothing(paged, tokens):
    module, model = paged(blocks=3, quantize="float8_e4m3fn")
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    class Block(torch.nn.Module):
        def forward(self, block, x):
            return x + block[3](block[2](block[1](block[0](x))))

    compiled, x = torch.compile(Block(), backend=backend), module.embed(tokens)
    expected = compiled(module.blocks[0], x)
    count = len(graphs)
    for cap in (0, PAGE, None):
        model.set_limits(Limits(cap))
        with model.step():
            assert torch.equal(compiled(module.blocks[0], x), expected)
    assert len(graphs) == count > 0
