"""A Flux file with Diffusers' names, which the host converts in place, gives what the native file gives."""

import re

import pytest

from paged_quant.tests.host.support import assert_same_bits

pytestmark = pytest.mark.comfy

RENAMED = {
    r"^double_blocks": "transformer_blocks",
    r"^single_blocks": "single_transformer_blocks",
    r"img_attn.proj": "attn.to_out.0",
    r"txt_attn.proj": "attn.to_add_out",
    r"img_mod.lin": "norm1.linear",
    r"txt_mod.lin": "norm1_context.linear",
    r"img_mlp": "ff.net",
    r"txt_mlp": "ff_context.net",
    r"net.0": "net.0.proj",
    r"txt_attn.norm.(q|k)\w+.scale": r"attn.norm_added_\1.weight",
    r"(?:img_attn.)?norm.(q|k)\w+.scale": r"attn.norm_\1.weight",
    r"modulation.lin": "norm.linear",
    r"linear2|^final_layer.linear": "proj_out",
    r"^final_layer.adaLN_modulation.1": "norm_out.linear",
    r"^img_in": "x_embedder",
    r"^txt_in": "context_embedder",
    r"^time_in": "time_text_embed.timestep_embedder",
    r"^vector_in": "time_text_embed.text_embedder",
    r"^guidance_in": "time_text_embed.guidance_embedder",
    r"in_layer": "linear_1",
    r"out_layer": "linear_2",
}
# Each fused layer's parts, with their share of its rows.
FUSED = {
    "img_attn.qkv": {"attn.to_q": 1, "attn.to_k": 1, "attn.to_v": 1},
    "txt_attn.qkv": {"attn.add_q_proj": 1, "attn.add_k_proj": 1, "attn.add_v_proj": 1},
    "linear1": {"attn.to_q": 1, "attn.to_k": 1, "attn.to_v": 1, "proj_mlp": 4},
}


def to_diffusers(tensors):
    width, converted = len(tensors["img_in.bias"]), {}
    for key, tensor in tensors.items():
        for pattern, name in RENAMED.items():
            key = re.sub(pattern, name, key)
        fused = next((name for name in FUSED if name in key), None)
        if fused is None:
            converted[key] = tensor.roll(width, 0) if key.startswith("norm_out") else tensor
            continue
        shares = FUSED[fused]
        by_rows = key.endswith((".weight", ".bias"))  # a scale or a marker serves every part
        parts = (
            tensor.split([width * share for share in shares.values()]) if by_rows else [tensor] * len(shares)
        )
        converted |= {
            key.replace(fused, name): part.clone() for name, part in zip(shares, parts, strict=True)
        }
    return converted


@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_the_result_does_not_depend_on_the_names(host, format):
    native = host.flux_file(format)
    renamed = host.save(to_diffusers(host.tensors(native)))
    ours = host.latent(renamed, matmul="exact")
    # The joined q, k and v of a quantized file are kept decoded, in bf16.
    host.assert_matches(ours, host.latent(native, matmul="exact"), rounding=2e-3 if format == "fp8" else 0)
    assert_same_bits(host.latent(renamed, matmul="exact", watermark=0), ours)
