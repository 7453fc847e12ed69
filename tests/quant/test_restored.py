"""What a GGUF converter changed gets its form back: shapes and vision towers."""

import pytest
import torch

from paged_quant import quant
from paged_quant.quant.files.shapes import regroups
from paged_quant.quant.packed import as_floats
from paged_quant.tests.quant.support import values

# Shapes


@pytest.mark.parametrize(
    ("sign", "key", "shape", "stored"),
    [
        ("head.modulation", "patch_embedding.weight", (8, 4, 1, 2, 2), (8, 16)),
        ("txt_in.input_embedder.weight", "img_in.proj.weight", (8, 4, 1, 2, 2), (32, 1, 2, 2)),
        ("txt_in.input_embedder.weight", "img_in.proj.weight", (8, 4, 1, 2, 2), (8, 4, 2, 2)),
        ("txt_in.input_embedder.weight", "img_in.proj.weight", (8, 4, 1, 1), (8, 4, 1, 1)),
        ("vision_in.proj.0.weight", "img_in.proj.weight", (8, 5, 1, 1, 1), (8, 5)),
        ("x_embedder.proj.weight", "pos_embed", (1, 16, 8), (16, 8)),
        ("cond_seq_linear.weight", "positional_encoding", (1, 16, 8), (1, 1, 16, 8)),
        ("other.weight", "upsample.weight", (16, 8, 2, 2), (16, 8, 2, 2)),
    ],
)
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_shapes_that_detection_reads_are_restored(trained, write_gguf, prefix, sign, key, shape, stored):
    tensor = trained(*shape)
    tensors = {sign: torch.ones(2, 2), key: tensor.view(stored)}
    tensors |= {key.replace("weight", "bias"): torch.ones(8)} if key.endswith("weight") else {}
    assert torch.equal(values(write_gguf({prefix + k: v for k, v in tensors.items()}))[prefix + key], tensor)


def test_a_transposed_matrix_is_not_a_regrouped_one():
    assert regroups((24, 1, 2), (4, 6, 2)) and regroups((6,), (1, 2, 3))
    assert not regroups((4, 6), (6, 4)) and not regroups((2, 12), (4, 6))


# Vision towers


def gemma_tower(width=6):
    """In the order of early converters, whose ffn_up is the MLP's second layer."""
    return {
        "v.blk.0.ln1.weight": torch.ones(4),
        "v.blk.0.ffn_up.weight": torch.ones(4, 16),
        "v.blk.0.ffn_down.weight": torch.ones(16, 4),
        "mm.soft_emb_norm.weight": torch.full((4,), 1.5),
        "mm.input_projection.weight": torch.ones(4, width),
    }


@pytest.fixture
def gemma(write):
    tensors = {"model.layers.0.input_layernorm.weight": torch.ones(6)}
    return write(tensors, {"general.architecture": "gemma3"}, "gemma-3-12b-it-Q4_K_M.safetensors")


def test_gemmas_tower_gets_its_own_form_back(gemma, write_gguf):
    (joined,) = quant.open_encoders([gemma, write_gguf(gemma_tower(), "clip")])
    assert joined.entries["vision_model.encoder.layers.0.mlp.fc1.weight"].shape == (16, 4)
    assert joined.entries["multi_modal_projector.mm_soft_emb_norm.weight"].tolist() == [0.5] * 4
    with pytest.raises(quant.CheckpointError, match="does not fit"):
        quant.open_encoders([gemma, write_gguf(gemma_tower(width=7), "clip")])


@pytest.mark.parametrize(
    ("beside", "taken"),
    [
        ({"mmproj-F16.gguf": 6, "gemma-3-12b-it-mmproj-BF16.gguf": 6}, "gemma-3-12b-it-mmproj-BF16.gguf"),
        ({"mmproj-model-f16.gguf": 6}, "mmproj-model-f16.gguf"),
        ({"mmproj-F16.gguf": 7}, None),
        ({"mmproj-gemma-3-12b-finetune-F16.gguf": 6}, None),
        ({"mmproj-F16.gguf": None}, None),
    ],
    ids=["by name", "unnamed", "another size", "another model", "cut off"],
)
def test_which_tower_beside_an_encoder_is_taken(gemma, write_gguf, beside, taken):
    for name, width in beside.items():
        path = write_gguf(gemma_tower(width or 6), "clip").rename(gemma.with_name(name))
        if width is None:
            path.write_bytes(path.read_bytes()[:-40])
    (encoder,) = quant.open_encoders([gemma])
    assert [file.path.name for file in encoder.files[1:]] == ([taken] if taken else [])


def test_split_q_k_and_v_are_joined_in_their_type(packed, write_gguf):
    parts = {part: packed("gguf_q8_0", (4, 32), seed) for seed, part in enumerate("qkv")}
    tensors = {f"v.blk.0.attn_{part}.weight": (parts[part].tensors["weight"], "Q8_0") for part in parts}
    tensors |= {
        "v.patch_embd.weight": torch.zeros(4, 3, 2, 2),
        "v.patch_embd.weight.1": torch.ones(4, 3, 2, 2),
    }
    entries = quant.open_checkpoint(write_gguf(tensors, "clip")).entries
    joined = entries["visual.blocks.0.attn.qkv.weight"]
    assert joined.format == "gguf_q8_0"
    assert torch.equal(as_floats(joined), torch.cat([as_floats(part) for part in parts.values()]))
    assert entries["visual.patch_embed.proj.weight"][0, 0, :, 0, 0].tolist() == [0, 1]


@pytest.mark.parametrize("key", ["spiece_model", "tekken_model", "text_encoders.tokenizer_json"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.float16, torch.bfloat16, torch.float32])
def test_a_tokenizer_gets_its_bytes_back(write, key, dtype):
    every_byte = torch.arange(256).to(torch.uint8)
    found = quant.open_checkpoint(write({key: every_byte.to(dtype)})).entries[key]
    assert found.dtype == torch.uint8 and torch.equal(found, every_byte)


@pytest.mark.parametrize("rounded", [torch.arange(256.0).to(torch.float8_e4m3fn), torch.arange(256.0) * 0.99])
def test_a_rounded_tokenizer_does_not_pass_for_bytes(write, rounded):
    assert (
        quant.open_checkpoint(write({"spiece_model": rounded})).entries["spiece_model"].dtype == rounded.dtype
    )
