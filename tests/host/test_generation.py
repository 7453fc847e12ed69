"""Text generation gives stock's logits, and the statistics show the bytes that it moves."""

import json

import pytest
import safetensors.torch

from paged_quant.harness import Graph
from paged_quant.tests.host.support import assert_same_bits
from paged_quant.tests.host.test_blocks import probe, restored  # noqa: F401 (a fixture)

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("emptied")]

TOKENS, LAYERS = 3, 2
PROMPT_TOKENS, ROW_BYTES = 10, 2048
MIB = 2**20
TYPE = "stable_diffusion"


@pytest.fixture(params=["tied", "lm_head"])
def name(host, request):
    """Qwen3 0.6B with two of its layers, and its whole vocabulary of 297 MiB."""
    host.skip_before_0_33("Qwen3 0.6B generates no text")
    sizes = json.dumps({"num_hidden_layers": LAYERS, "lm_head": request.param == "lm_head"})
    probe(host, "ProbeSetDefaults", name="comfy.text_encoders.llama:Qwen3_06BConfig", keywords=sizes)
    whole = host.models.path("qwen3_06b").with_name(host.models.model("qwen3_06b"))
    tensors = {
        key: tensor
        for key, tensor in safetensors.torch.load_file(whole).items()
        if ".layers." not in key or int(key.split(".")[2]) < LAYERS
    }
    if request.param == "lm_head":
        tensors["model.lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    path = whole.with_name(host.fresh_path().name)
    safetensors.torch.save_file(tensors, path)
    yield path.name
    path.unlink()


def generate(host, name, paged=True, watermark=-1):
    graph = Graph()
    clip = graph.clip(name, type=TYPE, paged=paged)
    if paged:
        clip = graph.add("SetCLIPWatermark", clip=clip, watermark_gb=watermark, keep_gb=0, priority="normal")
    graph.record(graph.add("ProbeGenerate", clip=graph.rerun(clip), tokens=TOKENS))
    return host.server.run(graph).tensor


def whole_decodings(host):
    return probe(host, "ProbeCountCalls", function=".runtime.layer:PagedLayer._decoded").ui("calls")[0]


def test_logits_come_from_the_pages_and_every_byte_is_counted(host, name, request):
    stock = generate(host, name, paged=False)
    host.embedding(name, TYPE, watermark=0)
    assert host.entry(name)["staging_bytes"] < 385 * MIB, "a vocabulary that is never used has sized the ring"

    decodings = whole_decodings(host)
    logits = generate(host, name)
    resident = host.entry(name)
    assert_same_bits(generate(host, name, watermark=0), logits)
    streamed = host.entry(name)
    layers = host.server.get(f"/paged_quant/layers/{streamed['id']}")["layers"]
    assert whole_decodings(host) == decodings
    host.assert_matches(logits, stock, rounding=5e-3)

    # A tied table is paged as the head's pieces, so its rows are looked up in RAM. An untied one has pages.
    rows = (PROMPT_TOKENS + TOKENS) * ROW_BYTES
    assert resident["bytes_streamed"] == (rows if request.node.callspec.params["name"] == "tied" else 0)
    each_token = sum(layer["bytes"] for layer in layers if not layer["name"].endswith("embed_tokens"))
    assert each_token > 297 * MIB
    moved = streamed["bytes_streamed"] - resident["bytes_streamed"] - rows
    ahead = streamed["staging_bytes"]  # the ring is filled for a token that never comes
    assert 0 <= moved - TOKENS * each_token <= ahead
    assert ahead < 385 * MIB


@pytest.mark.parametrize("name", ["tied"], indirect=True)
def test_a_model_that_multiplies_by_a_run_of_the_rows_uses_the_pages_too(host, name):
    """ACE-Step does, for its audio codes and its last token, and never calls `logits`."""
    audio = "comfy.text_encoders.ace15._audio_logits(self.model, x, 60000, 110000, 7)"
    edit = {"old": "self.logits(x)[:, -1]", "new": f"torch.cat({audio}, dim=1)"}
    probe(host, "ProbeEditHost", function="comfy.text_encoders.llama:BaseGenerate.generate", **edit)
    stock, decodings = generate(host, name, paged=False), whole_decodings(host)
    logits = generate(host, name)
    assert host.entry(name)["bytes_streamed"] == (PROMPT_TOKENS + TOKENS) * ROW_BYTES
    assert_same_bits(generate(host, name, watermark=0), logits)
    assert whole_decodings(host) == decodings
    assert logits.shape == (TOKENS, 50001)
    host.assert_matches(logits, stock, rounding=5e-3)
