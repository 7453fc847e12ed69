"""Stock ControlNets steer our models as they steer stock's."""

import pytest
import safetensors.torch
import torch

from paged_quant.harness import Graph, Sampling
from paged_quant.tests.host.support import PICTURE, assert_same_bits

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("emptied")]


def steered(host, name, control, size, watermark=None, failing_block=None, **loader):
    graph = Graph()
    hint = graph.add("EmptyImage", width=size.width, height=size.height, batch_size=1, color=0x3070B0)
    prompts = graph.add(
        "ControlNetApplyAdvanced",
        positive=graph.conditioning(size),
        negative=graph.conditioning(size, seed=1),
        control_net=graph.add("ControlNetLoader", control_net_name=control),
        image=hint,
        strength=1.0,
        start_percent=0.0,
        end_percent=1.0,
    )
    model = graph.model(name, **loader)
    model = model if watermark is None else graph.watermark(model, watermark)
    if failing_block is not None:
        model = graph.add("ProbeOutOfMemoryOnce", model=model, block=failing_block)
    graph.record(graph.sample(model, size, prompts, prompts.output(1)))
    return host.server.run(graph).tensor


def test_a_flux_controlnet(host):
    name, control = host.models.model("flux_tiny"), host.models.model("controlnet_tiny")
    ours = steered(host, name, control, PICTURE)
    stock = steered(host, name, control, PICTURE, paged=False)
    host.assert_matches(ours, stock, without=host.stock_latent(name))
    assert_same_bits(steered(host, name, control, PICTURE, watermark=0), ours)


def test_a_control_lora_which_borrows_the_weights_of_a_quantized_model(host):
    host.models.model("controlnet_sd15_tiny")
    whole = host.models.path("controlnet_sd15_tiny")
    own_parts = ("input_hint_block", "zero_convs", "middle_block_out")
    tensors = {
        key: value for key, value in safetensors.torch.load_file(whole).items() if key.startswith(own_parts)
    }
    control = whole.with_name("control-lora.safetensors")
    safetensors.torch.save_file(tensors | {"lora_controlnet": torch.zeros(1)}, control)

    name, size = host.models.model("sd15_tiny", "fp8"), Sampling(steps=1)
    # Stock keeps the file's type, and a Control-LoRA borrows without a cast. SD 1.5 computes in fp16.
    decoded = host.decoded_copy(name, on_gpu=torch.float16)
    ours = steered(host, name, control.name, size, matmul="exact")
    stock = steered(host, decoded, control.name, size, paged=False)
    host.assert_matches(ours, stock, without=host.stock_latent(decoded, size=size))
    assert_same_bits(steered(host, name, control.name, size, matmul="exact", watermark=0), ours)


def test_a_step_that_is_repeated_after_running_out_of_memory_keeps_its_control(host):
    """A UNet uses up the ControlNet's outputs as it goes, so the last block is the worst place to fail."""
    name, control = host.models.model("sd15_tiny"), host.models.model("controlnet_sd15_tiny")
    size = Sampling(steps=1)
    # There is no such block. But any pack's patch leaves the UNet unrecorded, which changes the last bits.
    expected, seen = steered(host, name, control, size, failing_block=9), len(host.server.log())
    assert_same_bits(steered(host, name, control, size, failing_block=3), expected)
    assert "repeats the step" in host.server.log()[seen:]
    stock = steered(host, name, control, size, paged=False)
    host.assert_matches(expected, stock, without=host.stock_latent(name, size=size))
