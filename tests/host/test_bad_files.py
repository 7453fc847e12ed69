"""A bad file is refused by the loader, by name, and the next prompt works."""

import pickle

import pytest
import torch

from paged_quant.harness import Graph, PromptError
from paged_quant.tests.host.support import assert_same_bits, marker

pytestmark = pytest.mark.comfy

LAYER = "double_blocks.1.img_mlp.0"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 11901525888\n"
# The file's contents, given a good file's, and a word of the advice.
NOT_MODELS = {
    "empty": (lambda good: b"", "download"),
    "cut in the header": (lambda good: good[:1000], "download"),
    "cut in the data": (lambda good: good[:-1000], "download"),
    "web page": (lambda good: b"<!DOCTYPE html><html><body>Sign in</body></html>", "web page"),
    "LFS pointer": (lambda good: LFS_POINTER, "LFS"),
    "pickle": (lambda good: pickle.dumps({"weight": [1.0]}), "pickle"),
}
# Replacements for one layer's tensors; None removes.
BROKEN_LAYERS = {
    "missing weight": {"weight": None},
    "missing layer": dict.fromkeys(["weight", "weight_scale", "comfy_quant", "bias"]),
    "missing scale": {"weight_scale": None},
    "infinite scale": {"weight_scale": torch.tensor(float("inf"))},
    "NaN scale": {"weight_scale": torch.tensor(float("nan"))},
    "scale of another shape": {"weight_scale": torch.ones(3, 5)},
    "weight of another shape": {"weight": torch.zeros(64, 32).to(torch.float8_e4m3fn)},
    "unknown format": {"comfy_quant": marker(format="fp3")},
}


@pytest.fixture
def refusal(host):
    """Runs `load(graph)`, which must fail in the loader. Returns the message once a good prompt has run."""
    good = host.flux_file("fp8")
    expected = host.latent(good, watermark=0)

    def message_of(load):
        graph = Graph()
        graph.stats(load(graph))
        with pytest.raises(PromptError) as refused:
            host.server.run(graph)
        assert refused.value.node.startswith("LoadQuantized")
        assert_same_bits(host.latent(good, watermark=0), expected)
        return refused.value.message

    return message_of


@pytest.mark.parametrize("kind", NOT_MODELS)
def test_a_file_that_is_no_model(host, refusal, kind):
    contents, advice = NOT_MODELS[kind]
    path = host.fresh_path()
    path.write_bytes(contents(host.path(host.flux_file("fp8")).read_bytes()))
    message = refusal(lambda graph: graph.model(path.name))
    assert path.name in message
    assert advice.lower() in message.lower()


@pytest.mark.parametrize("kind", BROKEN_LAYERS)
def test_a_broken_layer(host, refusal, kind):
    changes = {f"{LAYER}.{suffix}": tensor for suffix, tensor in BROKEN_LAYERS[kind].items()}
    tensors = host.tensors(host.flux_file("fp8")) | changes
    name = host.save({key: tensor for key, tensor in tensors.items() if tensor is not None})
    message = refusal(lambda graph: graph.model(name))
    assert name in message
    assert LAYER in message


@pytest.mark.parametrize("kind", ["LoRA", "VAE"])
def test_another_kind_of_model(host, refusal, kind):
    source = f"loras/{host.adapter()}" if kind == "LoRA" else f"vae/{host.models.model('vae_sd')}"
    path = host.fresh_path()
    path.hardlink_to(host.models.root / source)
    message = refusal(lambda graph: graph.model(path.name))
    assert path.name in message
    assert kind in message


@pytest.mark.parametrize("folder", ["text_encoders", "checkpoints"])
@pytest.mark.parametrize("kind", ["web page", "LoRA"])
def test_the_other_loaders_refuse_too(host, refusal, folder, kind):
    lora = (host.models.root / "loras" / host.adapter()).read_bytes()
    name = host.fresh_path().name
    (host.models.root / folder / name).write_bytes(lora if kind == "LoRA" else NOT_MODELS[kind][0](b""))

    def load(graph):
        return (
            graph.checkpoint(name) if folder == "checkpoints" else graph.clip(name, type="stable_diffusion")
        )

    message = refusal(load)
    assert name in message
    assert kind in message
