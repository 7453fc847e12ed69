"""LTX-2's text encoder, from a narrow Gemma and a checkpoint, against the stock loader."""

import io

import pytest
import safetensors.torch
import torch

pytestmark = pytest.mark.comfy

WIDTH, DEPTH, HEAD = 64, 48, 256
GEMMA, CHECKPOINT = "gemma.safetensors", "ltx.safetensors"
PAIR = {"text_encoder": GEMMA, "ckpt_name": CHECKPOINT, "device": "default"}


def gemma_shapes():
    layer = {f"self_attn.{name}_proj": (HEAD, WIDTH) for name in "qkv"} | {"self_attn.o_proj": (WIDTH, HEAD)}
    layer |= {f"mlp.{name}_proj": (WIDTH, WIDTH) for name in ("gate", "up", "down")}
    layer |= {f"self_attn.{name}_norm": (HEAD,) for name in "qk"}
    layer |= {
        f"{at}_layernorm": (WIDTH,)
        for at in ("input", "post_attention", "pre_feedforward", "post_feedforward")
    }
    shapes = {f"layers.{index}.{name}": shape for index in range(DEPTH) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (WIDTH, WIDTH), "norm": (WIDTH,)}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


def random_tensors(shapes):
    generator = torch.Generator().manual_seed(0)
    return {key: (torch.randn(shape, generator=generator) / 8).bfloat16() for key, shape in shapes.items()}


@pytest.fixture(scope="module", autouse=True)
def files(harness, cpu_server, models, comfy_path):
    if "3840 * 49" in (comfy_path / "comfy" / "text_encoders" / "lt.py").read_text(encoding="utf-8"):
        pytest.skip("this ComfyUI fixes the projection's size, so Gemma cannot be made narrow")
    trainer, tokenizer = pytest.importorskip("sentencepiece").SentencePieceTrainer, io.BytesIO()
    ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    trainer.train(sentence_iterator=iter(["a lighthouse"]), model_writer=tokenizer, model_type="char", **ids)
    gemma = random_tensors(gemma_shapes())
    gemma["spiece_model"] = torch.tensor(list(tokenizer.getvalue()), dtype=torch.uint8)
    safetensors.torch.save_file(gemma, models.root / "text_encoders" / GEMMA)

    others = {"vae.decoder.conv_in.weight": (4, 4), "model.diffusion_model.proj_out.weight": (4, 4)}
    projection = {"text_embedding_projection.aggregate_embed.weight": (3840, WIDTH * (DEPTH + 1))}
    for name, shapes in ((CHECKPOINT, others | projection), ("not-ltx.safetensors", others)):
        safetensors.torch.save_file(random_tensors(shapes), models.root / "checkpoints" / name)
    (models.root / "text_encoders" / CHECKPOINT).symlink_to(models.root / "checkpoints" / CHECKPOINT)
    graph = harness.Graph()
    graph.add("ProbeShrinkGemma", width=WIDTH)
    cpu_server.run(graph)


def encode(harness, server, loader, **inputs):
    graph = harness.Graph()
    graph.record(graph.encode(graph.add(loader, **inputs), "a lighthouse"))
    return server.run(graph).tensor


def test_every_way_to_load_the_pair_gives_stocks_conditioning(harness, server):
    stock = encode(harness, server, "LTXAVTextEncoderLoader", **PAIR)
    ours = encode(harness, server, "LoadQuantizedLTXEncoder", **PAIR)
    assert stock.norm() > 0 and (ours - stock).norm() / stock.norm() < 1e-4
    (model,) = server.stats()["models"]
    layers = server.get(f"/paged_quant/layers/{model['id']}")["layers"]
    assert "text_embedding_projection" in {layer["name"] for layer in layers}

    linked_in = {"clip_name": CHECKPOINT, "clip_name2": GEMMA, "type": "ltxv", "device": "cpu"}
    assert encode(harness, server, "LoadQuantizedCLIP", **linked_in).equal(ours)
    server.free()
    server.post("/paged_quant/switch", {"take_over": True})
    assert encode(harness, server, "LTXAVTextEncoderLoader", **PAIR).equal(ours)
    assert [model["name"] for model in server.stats()["models"]] == [f"{GEMMA} + {CHECKPOINT}"]


@pytest.mark.parametrize(
    ("loader", "inputs"),
    [
        ("LoadQuantizedLTXEncoder", PAIR | {"ckpt_name": "not-ltx.safetensors"}),
        ("LoadQuantizedCLIP", {"clip_name": CHECKPOINT, "type": "ltxv"}),
    ],
)
def test_half_a_pair_is_refused_with_what_the_pair_is(harness, server, loader, inputs):
    with pytest.raises(harness.PromptError, match=r"ltx\.safetensors: .* Gemma plus the text_embedding_proj"):
        encode(harness, server, loader, **inputs)
