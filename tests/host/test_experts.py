"""Expert banks, in a miniature of the one host model that has them."""

import json

import pytest
import safetensors.torch
import torch

from paged_quant.harness import Graph
from paged_quant.tests.host.support import TEXT, assert_same_bits, marker

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("emptied")]

WIDTH, EXPERTS, LAYERS = 128, 4, 24
SIZES = {
    "vocab_size": 128,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_local_experts": EXPERTS,
    "num_experts_per_tok": 2,
}
# Stock runs this encoder in 16 bits on any device.
ROUNDING = 2e-2


def character_tokenizer():
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({chr(code): code for code in range(128)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    return torch.tensor(list(tokenizer.to_str().encode()), dtype=torch.uint8)


def gpt_oss():
    generator = torch.Generator().manual_seed(0)

    def linear(name, *shape):
        weight = torch.randn(*shape, WIDTH, generator=generator) / WIDTH**0.5 / 2
        return {f"{name}.weight": weight, f"{name}.bias": torch.randn(shape, generator=generator) / 50}

    tensors = {"embed_tokens.weight": torch.randn(128, WIDTH, generator=generator)}
    tensors["norm.weight"] = torch.ones(WIDTH)
    for index in range(LAYERS):
        layer = f"layers.{index}."
        for part in "qkvo":
            tensors |= linear(f"{layer}self_attn.{part}_proj", WIDTH)
        tensors |= linear(layer + "mlp.experts.gate_up_proj", EXPERTS, 2 * WIDTH)
        tensors |= linear(layer + "mlp.experts.down_proj", EXPERTS, WIDTH)
        tensors |= linear(layer + "mlp.router", EXPERTS)
        # Each layer clearly prefers two experts, so that rounding cannot change which ones run.
        tensors[layer + "mlp.router.bias"] = torch.tensor([10.0, 10, 0, 0]).roll(index)
        tensors[layer + "self_attn.sinks"] = torch.zeros(2)
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{layer}{norm}.weight"] = torch.ones(WIDTH)
    return {key: tensor.bfloat16() for key, tensor in tensors.items()} | {
        "tokenizer_json": character_tokenizer()
    }


def with_fp8_banks(tensors):
    for bank in [
        key.removesuffix("weight") for key in tensors if ".experts." in key and key.endswith("weight")
    ]:
        weight = tensors[bank + "weight"].float()
        scales = weight.abs().amax(dim=(1, 2)) / 448 * torch.arange(1, EXPERTS + 1)  # no two alike
        tensors[bank + "weight"] = (weight / scales[:, None, None]).to(torch.float8_e4m3fn)
        tensors[bank + "weight_scale"] = scales
        tensors[bank + "comfy_quant"] = marker(format="float8_e4m3fn", num_experts=EXPERTS)
    return tensors


@pytest.fixture
def save(host, comfy_path):
    """Saves an encoder, which the host then builds in miniature."""
    if not (comfy_path / "comfy" / "text_encoders" / "gpt_oss.py").exists():
        pytest.skip("this ComfyUI has no model with expert banks")
    shrink = Graph()
    shrink.add("ProbeShrinkGptOss", sizes=json.dumps(SIZES))
    host.server.run(shrink)

    def save(tensors):
        name = host.fresh_path().name
        safetensors.torch.save_file(tensors, host.models.root / "text_encoders" / name)
        return name

    return save


@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_an_encoder_with_expert_banks_matches_stock(host, save, format):
    name = save(with_fp8_banks(gpt_oss()) if format == "fp8" else gpt_oss())
    swapped = save({key: value.flip(0) if ".experts." in key else value for key, value in gpt_oss().items()})
    stock, wrong_experts = (host.embedding(each, "lens", paged=False) for each in (name, swapped))
    ours = host.embedding(name, "lens")
    host.assert_matches(ours, stock, without=wrong_experts, rounding=ROUNDING)
    assert_same_bits(host.embedding(name, "lens", watermark=0), ours)

    before = host.entry(name)
    host.embedding(name, "lens", watermark=0)
    streamed = host.entry(name)["bytes_streamed"] - before["bytes_streamed"]
    assert 0 < streamed < 0.8 * before["total_bytes"], "idle experts should stay in RAM"


@pytest.mark.parametrize(("format", "way"), [("bf16", "state_dict"), ("bf16", "data"), ("fp8", "in place")])
def test_a_write_to_a_bank_takes_effect(host, save, format, way):
    def tensors(factor):
        values = {key: value * factor if ".experts." in key else value for key, value in gpt_oss().items()}
        return with_fp8_banks(values) if format == "fp8" else values

    name = save(tensors(1))
    before, graph = host.embedding(name, "lens"), Graph()
    graph.record(
        graph.encode(graph.add("ProbeWriteToExperts", clip=graph.clip(name, type="lens"), way=way), TEXT)
    )
    written = host.server.run(graph).tensor
    host.assert_matches(written, host.embedding(save(tensors(2)), "lens"), without=before, rounding=ROUNDING)
