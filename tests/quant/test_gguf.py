"""GGUF files, written and decoded by the `gguf` package."""

import base64
import io
import json
import random
import struct

import numpy as np
import pytest
import torch

from paged_quant import quant

gguf = pytest.importorskip("gguf")

F32 = torch.float32
TYPES = ["Q8_0", "Q5_1", "Q5_0", "Q4_1", "Q4_0", "IQ4_NL", "Q6_K", "Q5_K", "Q4_K", "IQ4_XS", "Q3_K", "Q2_K"]
TYPES += ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S"]
TYPES += ["TQ1_0", "TQ2_0", "MXFP4", "NVFP4"]


def q8_0(tensor):
    """The pair that `write_gguf` takes, and its value."""
    blocks = gguf.quants.quantize(tensor.numpy(), gguf.GGMLQuantizationType.Q8_0)
    value = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0)
    return (torch.from_numpy(blocks), "Q8_0"), torch.from_numpy(value)


def values(path):
    entries = quant.open_checkpoint(path).entries
    return {
        key: item.dequantize(F32) if isinstance(item, quant.PackedWeight) else item
        for key, item in entries.items()
    }


def llama_cpp_names(architecture, tensors):
    """Renames as llama.cpp's converter does, with its own table."""
    table = gguf.get_tensor_name_map(architecture, 2)
    return {table.get_name(key, try_suffixes=(".weight", ".bias")): tensor for key, tensor in tensors.items()}


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert torch.equal(found[key], tensor), key


@pytest.mark.parametrize("kind", TYPES)
def test_random_blocks_decode_to_the_packages_bits(write_gguf, refusal, kind):
    if kind not in gguf.GGMLQuantizationType.__members__:
        pytest.skip(f"this gguf package is older than {kind}")
    ggml_type = gguf.GGMLQuantizationType[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (2048, gguf.GGML_QUANT_SIZES[ggml_type][1]), np.uint8)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.quants.dequantize(blocks, ggml_type))
    blocks, finite = torch.from_numpy(blocks), expected.isfinite().all(dim=1)

    weight = quant.open_checkpoint(write_gguf({"a.weight": (blocks[finite], kind)})).entries["a.weight"]
    assert weight.source.offset_of(weight.tensors["weight"]) is not None
    assert torch.equal(weight.dequantize(F32), expected[finite])
    for block in blocks[~finite][:8]:
        refusal(write_gguf({"a.weight": (block[None], kind)}), "scale is not finite", "a.weight")


def test_a_diffusion_model_with_floats_reshaped_convolutions_and_bare_parameters(write_gguf, trained):
    conv, conv_value = q8_0(trained(9, 256))
    token, token_value = q8_0(trained(1, 64))
    floats = {
        "f32.bias": trained(7),
        "f16.weight": trained(3, 5).half(),
        "bf16.weight": trained(3, 6).bfloat16(),
    }

    def describe(writer):
        writer.add_array("comfy.gguf.orig_shape.conv.weight", [16, 16, 3, 3])
        writer.add_string("config", '{"transformer": {}}')

    stored = {**floats, "bf16.weight": (floats["bf16.weight"].view(torch.uint8), "BF16")}
    path = write_gguf({**stored, "conv.weight": conv, "pad_token": token}, describe=describe)
    path = path.rename(path.with_suffix(".safetensors"))
    assert_equal(
        values(path), {**floats, "conv.weight": conv_value.view(16, 16, 3, 3), "pad_token": token_value}
    )
    checkpoint = quant.open_checkpoint(path)
    assert (checkpoint.dialect, checkpoint.metadata) == ("GGUF", {"config": '{"transformer": {}}'})
    assert isinstance(checkpoint.entries["pad_token"], torch.Tensor)


@pytest.mark.parametrize("projections", [("wi_0", "wi_1", "wo"), ("wi", "wo")], ids=["gated", "original"])
def test_t5_gets_its_own_names_back(write_gguf, projections):
    modules = [
        "shared",
        "encoder.final_layer_norm",
        "encoder.block.0.layer.0.SelfAttention.relative_attention_bias",
    ]
    modules += [f"encoder.block.1.layer.0.SelfAttention.{part}" for part in "qkvo"]
    modules += [f"encoder.block.0.layer.1.DenseReluDense.{part}" for part in projections]
    modules += [f"encoder.block.1.layer.{index}.layer_norm" for index in (0, 1)]
    original = {f"{module}.weight": torch.randn(4, 4) for module in modules}
    assert_equal(
        values(write_gguf(llama_cpp_names(gguf.MODEL_ARCH.T5ENCODER, original), "t5encoder")), original
    )


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_llama_family_names_and_row_order(write_gguf, trained, architecture):
    modules = ["model.embed_tokens", "model.norm", "lm_head"]
    modules += [f"model.layers.1.mlp.{part}_proj" for part in ("gate", "up", "down")]
    modules += [f"model.layers.1.{part}_layernorm" for part in ("input", "post_attention")]
    modules += [f"model.layers.1.self_attn.{part}_proj" for part in "vo"]
    expected = {f"{module}.weight": torch.randn(4, 4) for module in modules}
    stored = dict(expected)
    for part, heads in (("q", 4), ("k", 2)):
        key = f"model.layers.1.self_attn.{part}_proj.weight"
        (blocks, kind), expected[key] = q8_0(trained(heads * 8, 32, seed=heads))
        if architecture == "llama":
            blocks = blocks.view(heads, 2, 4, -1).transpose(1, 2).reshape(blocks.shape)
        stored[key] = (blocks, kind)

    def describe(writer):
        writer.add_head_count(4)
        writer.add_head_count_kv(2)

    renamed = llama_cpp_names(gguf.MODEL_ARCH[architecture.upper()], stored)
    assert_equal(values(write_gguf(renamed, architecture, describe)), expected)


@pytest.mark.parametrize("architecture", ["gemma3", "t5encoder"])
def test_gemma_and_umt5_get_a_tokenizer_that_splits_as_the_original(write_gguf, architecture):
    sentencepiece = pytest.importorskip("sentencepiece")
    gemma = architecture == "gemma3"
    rng = random.Random(0)
    words = ["a", "red", "fox", "in", "the", "snow", "photo", "of", "lighthouse", "at", "night", "painting"]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(rng.choices(words, k=8)) for _ in range(50)),
        model_writer=model,
        vocab_size=320,
        hard_vocab_limit=False,
        byte_fallback=True,
        model_type="bpe" if gemma else "unigram",
        normalization_rule_name="identity",
        add_dummy_prefix=not gemma,
        remove_extra_whitespaces=not gemma,
        bos_piece="<bos>",
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(len(original))
    kinds = {2: original.is_unknown, 3: original.is_control, 6: original.is_byte}

    def describe(writer):
        writer.add_tokenizer_model("llama" if gemma else "t5")
        writer.add_token_list([original.id_to_piece(index) for index in ids])
        writer.add_token_scores([original.get_score(index) for index in ids])
        writer.add_token_types(
            [next((kind for kind, test in kinds.items() if test(index)), 1) for index in ids]
        )
        writer.add_bos_token_id(original.bos_id())
        writer.add_add_space_prefix(not gemma)
        writer.add_remove_extra_whitespaces(not gemma)

    name = "blk.0.ffn_norm.weight" if gemma else "enc.blk.1.attn_rel_b.weight"
    found = values(write_gguf({name: torch.tensor([1.0, 1.5])}, architecture, describe))
    rebuilt = sentencepiece.SentencePieceProcessor(model_proto=found["spiece_model"].numpy().tobytes())
    for text in ("a red fox in the snow", "  lighthouse,  at night\n", "狐 😀 née"):
        assert rebuilt.encode(text, add_bos=True, add_eos=True) == original.encode(
            text, add_bos=True, add_eos=True
        )
    if gemma:
        assert found["model.layers.0.pre_feedforward_layernorm.weight"].tolist() == [0, 0.5]


@pytest.mark.parametrize(
    ("architecture", "name"), [("llama", "tekken"), ("llama", "pixtral"), ("mistral3", "default")]
)
def test_mistral_gets_its_tekken_vocabulary(write_gguf, architecture, name):
    def describe(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(name)
        writer.add_token_list(["<unk>", "<s>", "Ā", "Ġfox", "Ċ", "Ã©", "Ń"])
        writer.add_token_types([3, 3, 1, 1, 1, 1, 1])

    found = values(write_gguf({"token_embd.weight": torch.ones(7, 4)}, architecture, describe))
    model = json.loads(found["tekken_model"].numpy().tobytes())
    assert model["config"] == {"default_vocab_size": 7, "default_num_special_tokens": 2}
    assert model["special_tokens"][1] == {"rank": 1, "token_str": "<s>"}
    spelled = [base64.b64decode(token["token_bytes"]) for token in model["vocab"]]
    assert spelled == [b"\0", b" fox", b"\n", "é".encode(), b"\xad"]


def test_refusals(write_gguf, refusal):
    ones = torch.ones(8, 8)
    refusal(write_gguf({"a.weight": (torch.zeros(1, 292, dtype=torch.uint8), "Q8_K")}), "Q8_K", "a.weight")
    refusal(write_gguf({"token_embd.weight": ones}, "mamba"), "architecture mamba")
    refusal(write_gguf({"blk.0.ffn_up_exps.weight": ones}, "llama"), "no place", "blk.0.ffn_up_exps.weight")
    refusal(write_gguf({"blk.0.attn_q.weight": ones}, "llama"), "head count", "blk.0.attn_q.weight")
    refusal(write_gguf({"token_embd.weight": ones}, "gemma2"), "needs its tokenizer")
    refusal(write_gguf({"a": ones}, describe=lambda writer: writer.add_uint16("split.count", 2)), "split")

    path = write_gguf({"a": ones})
    path.write_bytes(path.read_bytes()[:-1])
    refusal(path, "cut off")
    endless_array = struct.pack("<Q1sIIQ", 1, b"k", gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT8, 2**60)
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 1, 1) + endless_array)
    refusal(path, "cut off")
