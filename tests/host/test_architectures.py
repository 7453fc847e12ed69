"""Other diffusion models, text encoders and all-in-one checkpoints match stock."""

import pytest
import safetensors.torch

from paged_quant.harness import Graph, Sampling, write_adapter
from paged_quant.runtime.fusing.payoff import TOO_SMALL
from paged_quant.tests.host.support import TEXT, assert_same_bits, decoded_fp8, error

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("emptied")]

VIDEO = Sampling(frames=5, context_dim=4096)
SIZES = {
    "wan_tiny": VIDEO,
    "qwen_image_shallow": Sampling(32, 32, steps=1, tokens=4, context_dim=3584),
    "sdxl_narrow": Sampling(steps=1, context_dim=2048, pooled_dim=1280),
}
# Each encoder's `type` in the loader, and its name inside the host's CLIP object.
ENCODERS = {"t5_base": ("stable_audio", "t5base"), "qwen3_06b": ("stable_diffusion", "qwen3_06b")}
# Stock rounds an encoder's weights to 16 bits after merging a LoRA, on any device.
MERGE_ROUNDING = 2e-2


@pytest.mark.parametrize("architecture", SIZES)
def test_a_diffusion_model_with_and_without_a_lora(host, architecture):
    name, size = host.models.model(architecture), SIZES[architecture]
    loras = [write_adapter(host.models, architecture)]
    if architecture != "qwen_image_shallow":  # it has no convolution
        loras.append(write_adapter(host.models, architecture, "conv"))
    plain = host.stock_latent(name, size=size)
    host.assert_matches(host.latent(name, size=size), plain)
    patched = host.latent(name, size=size, loras=loras)
    host.assert_matches(patched, host.stock_latent(name, size=size, loras=loras), without=plain)
    assert_same_bits(host.latent(name, size=size, loras=loras, watermark=0), patched)


def test_convolutions_are_paged(host):
    name = host.models.model("sd15_tiny")
    entry = host.entry(name, host.result(name, size=Sampling(steps=1), watermark=0))
    paged = [layer["name"] for layer in host.server.get(f"/paged_quant/layers/{entry['id']}")["layers"]]
    assert any(name.endswith("input_blocks.1.0.in_layers.2") for name in paged)
    assert entry["total_bytes"] > 0.95 * host.path(name).stat().st_size
    whole = entry["blocks"][0]
    assert (whole["names"], whole["breaks"]) == ("the UNet", [])
    assert whole["reason"] == (TOO_SMALL if host.on_gpu else None)


@pytest.mark.gpu
def test_a_unet_that_is_large_enough_for_the_card_is_fused(host):
    name, size = host.models.model("sd15_tiny"), Sampling(768, 768, steps=2, batch=32)
    result = host.result(name, size=size)
    assert all(group["fused"] for group in host.entry(name, result)["blocks"])
    host.assert_matches(result.tensor, host.stock_latent(name, size=size))
    assert_same_bits(host.latent(name, size=size, watermark=0), result.tensor)


@pytest.mark.parametrize("format", ["fp8", "int8", "int8_convrot"])
def test_quantized_wan_whose_feed_forward_reads_weights_without_calling_the_layer(host, format):
    host.skip_unless_stock_reads(format)
    name, bf16 = host.models.model("wan_tiny", format), host.models.model("wan_tiny")
    loras = [write_adapter(host.models, "wan_tiny")]
    stock = error(host.stock_latent(name, size=VIDEO), host.stock_latent(bf16, size=VIDEO))
    plain = error(host.latent(name, size=VIDEO), host.stock_latent(bf16, size=VIDEO))
    assert plain <= 1.25 * stock
    merged = host.stock_latent(host.unpacked_copy(name), size=VIDEO, loras=loras)
    host.assert_matches(host.latent(name, size=VIDEO, loras=loras, matmul="exact"), merged)
    patched = host.latent(name, size=VIDEO, loras=loras)
    assert_same_bits(host.latent(name, size=VIDEO, loras=loras, watermark=0), patched)


@pytest.mark.parametrize("architecture", ENCODERS)
def test_a_text_encoder_with_and_without_a_lora(host, architecture):
    name, (type, inner_name) = host.models.model(architecture), ENCODERS[architecture]
    lora = write_adapter(host.models, architecture, prefix=f"text_encoders.{inner_name}.transformer.")

    def encode(**options):
        return host.embedding(name, type, **options)

    plain = encode(paged=False)
    stock_patched = encode(paged=False, lora=lora)
    host.assert_matches(encode(paged=True), plain)
    patched = encode(paged=True, lora=lora)
    host.assert_matches(patched, stock_patched, without=plain, rounding=MERGE_ROUNDING)
    assert_same_bits(encode(paged=True, lora=lora, watermark=0), patched)
    entry = host.entry(name)
    assert entry["resident_bytes"] == 0
    assert entry["bytes_streamed"] > 0


def test_a_quantized_text_encoder_matches_its_decoded_weights(host):
    """Stock is no reference for the file itself: for this encoder it drops the scales."""
    name, path = host.models.model("t5_base", "fp8"), host.models.path("t5_base", "fp8")
    decoded = path.with_name("t5-fp8-decoded.safetensors")
    safetensors.torch.save_file(decoded_fp8(safetensors.torch.load_file(path)), decoded)
    ours = host.embedding(name, "stable_audio", paged=True)
    host.assert_matches(ours, host.embedding(decoded.name, "stable_audio", paged=False), rounding=5e-3)


def test_an_all_in_one_checkpoint_from_text_to_picture(host):
    name = host.sd15_checkpoint()

    def outputs(paged):
        graph = Graph()
        loader = graph.checkpoint(name, paged=paged)
        text = graph.encode(loader.output(1), TEXT)
        latent = graph.sample(loader, Sampling(32, 32, steps=1), text)
        for output in (text, latent, graph.add("VAEDecode", samples=latent, vae=loader.output(2))):
            graph.record(output)
        return host.server.run(graph).tensors

    ours = outputs(paged=True)
    owners = [entry["owner"] for entry in host.server.stats()["models"] if name in entry["name"]]
    assert owners.count("paged_quant") == 3  # the model, its encoder and its VAE
    for value, reference in zip(ours, outputs(paged=False), strict=True):
        host.assert_matches(value, reference)
