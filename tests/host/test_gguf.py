"""GGUF files through the loaders, against the stock loader on what the gguf package decodes them to."""

import re

import pytest
import safetensors.torch
import torch

from paged_quant.harness import Graph
from paged_quant.tests.host.support import assert_same_bits, error

pytestmark = pytest.mark.comfy
gguf = pytest.importorskip("gguf")

# llama.cpp's names for the parts of a T5 encoder.
T5_NAMES = {
    r"^shared": "token_embd",
    r"^encoder.final_layer_norm": "enc.output_norm",
    r"^encoder.block": "enc.blk",
    r"layer.0.SelfAttention.relative_attention_bias": "attn_rel_b",
    r"layer.0.SelfAttention.": "attn_",
    r"layer.0.layer_norm": "attn_norm",
    r"layer.1.layer_norm": "ffn_norm",
    r"layer.1.DenseReluDense.wi": "ffn_up",
    r"layer.1.DenseReluDense.wo": "ffn_down",
}


def write_gguf(path, architecture, tensors, kind, names=()):
    """Returns the tensors as they decode, under their first names."""
    writer, decoded = gguf.GGUFWriter(path, architecture), {}
    for key, tensor in tensors.items():
        big = tensor.ndim == 2 and min(tensor.shape) >= 256
        stored = gguf.GGMLQuantizationType[kind if big else "F32"]
        data = gguf.quantize(tensor.float().numpy(), stored)
        decoded[key] = torch.from_numpy(gguf.dequantize(data, stored))
        for pattern in names:
            key = re.sub(pattern, names[pattern], key)
        writer.add_tensor(key, data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return decoded


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_1", "Q4_0"])
def test_a_diffusion_model(host, kind):
    path = host.fresh_path(".gguf")
    decoded = host.save(write_gguf(path, "flux", host.tensors(host.flux_file()), kind))
    menu = host.server.get("/object_info/LoadQuantizedModel")["LoadQuantizedModel"]["input"]["required"]
    assert path.name in str(menu["unet_name"])

    latent, stocks = host.latent(path.name, matmul="exact"), host.stock_latent(decoded)
    host.assert_matches(latent, stocks)
    loras = [host.adapter()]
    with_lora = host.latent(path.name, matmul="exact", loras=loras, watermark=0)
    host.assert_matches(with_lora, host.stock_latent(decoded, loras=loras), without=latent)

    automatic, unquantized = host.latent(path.name), host.stock_latent(host.flux_file())
    assert error(automatic, unquantized) <= 1.25 * error(stocks, unquantized)
    assert_same_bits(host.latent(path.name, watermark=host.half_of(path.name)), automatic)


@pytest.mark.usefixtures("emptied")
def test_a_text_encoder_with_a_quantized_embedding(host):
    host.models.model("t5_base")
    source = host.models.path("t5_base")
    packed, plain = source.with_name("t5.gguf"), source.with_name("t5-decoded.safetensors")
    decoded = write_gguf(packed, "t5encoder", safetensors.torch.load_file(source), "Q8_0", T5_NAMES)
    safetensors.torch.save_file(decoded, plain)

    graph = Graph()
    for path, paged in ((packed, True), (plain, False)):
        graph.record(graph.encode(graph.clip(path.name, type="stable_audio", paged=paged), "a red kite"))
    # Stock keeps an encoder's weights in 16 bits.
    host.assert_matches(*host.server.run(graph).tensors, rounding=5e-3)
