"""Each family's tokens take fixed shapes and a graph, give stock's logits, and keep their bits."""

import json
import uuid

import pytest
import safetensors.torch
import torch

from paged_quant import quant
from paged_quant.harness import Graph, PromptError
from paged_quant.harness.checkpoints import (
    Parameter,
    _named,
    _stored,
    random_weight,
    seeded_normal,
)
from paged_quant.harness.gguf_file import write_gguf
from paged_quant.tests.host.support import assert_same_bits, error
from paged_quant.tests.host.test_attention import counter
from paged_quant.tests.host.test_blocks import probe, restored  # noqa: F401 (a fixture)

pytestmark = [pytest.mark.comfy, pytest.mark.usefixtures("needs_0_33")]

FAMILIES = "qwen3", "ministral", "gemma3", "gemma4", "qwen35", "qwen3vl", "ace", "ace_unfixed", "music"
# It ends within the miniatures' window of 8, and the text goes well beyond.
PROMPT, TOKENS = [11, 12, 13, 14, 15], 14
CPU = torch.device("cpu")
OURS = ".nodes.host.text.caches:Caches.advance"


@pytest.fixture
def needs_0_33(host):
    host.skip_before_0_33("most of these models generate no text")


def path_of(host, name):
    return host.models.root / "text_encoders" / name


def file_of(host, family, format="bf16"):
    path = path_of(host, f"{family}-{format}.{'gguf' if format == 'q4_0' else 'safetensors'}")
    if not path.exists():
        tensors = {}
        for key, (is_table, shape) in (
            probe(host, "ProbeDescribeWriter", family=family).ui("tensors")[0].items()
        ):
            role = "embedding" if is_table else ("offset", "norm", "linear", "conv")[min(len(shape), 3)]
            parameter = Parameter(key, role, tuple(shape))
            weight = random_weight(parameter, 0, CPU)
            if is_table or (family == "gemma4" and key.endswith("q_norm.weight")):
                weight /= 16  # Gemma 4 leaves the root of the head size to this norm.
            is_packed = parameter.in_block and shape[0] >= 64 and shape[1] % 256 == 0
            tensors |= _named(key, _stored(weight, format if is_packed else "bf16", gguf=format == "q4_0"))
        if format == "q4_0":
            write_gguf(path, "", tensors)
        else:
            safetensors.torch.save_file({key: each.contiguous() for key, each in tensors.items()}, path)
    return path.name


def decoded(host, name):
    entries, path = quant.open_checkpoint(path_of(host, name)).entries, path_of(host, f"{name}.safetensors")
    floats = {
        key: each.clone() if torch.is_tensor(each) else each.dequantize(torch.float32)
        for key, each in entries.items()
    }
    safetensors.torch.save_file({key: each.bfloat16() for key, each in floats.items()}, path)
    return path.name


def graph_of(host, family, name, paged=True, watermark=-1, lora=None, texts=1, prompt=PROMPT, tokens=TOKENS):
    graph = Graph()
    clip = graph.add("ProbeLoadWriter", family=family, name=name, paged=paged)
    if paged:
        clip = graph.add("SetCLIPWatermark", clip=clip, watermark_gb=watermark, keep_gb=0, priority="normal")
    if lora:
        clip = host.clip_lora(graph, clip, lora)
    inputs = {"family": family, "prompt": json.dumps(prompt), "tokens": tokens, "texts": texts}
    graph.record(graph.add("ProbeWriteText", clip=graph.rerun(clip), **inputs))
    return graph


def write(host, *arguments, **options):
    return host.server.run(graph_of(host, *arguments, **options)).tensor


def turn_graphs_off(host):
    probe(host, "ProbeSetNumber", name="comfy.cli_args:args.disable_cuda_graphs", value=1)


def assert_replayed(host, name, least=TOKENS - 3):
    report = host.entry(name)["replay"]
    if host.on_gpu:
        assert report["disabled"] is None and report["replays"] >= least, report
    else:
        assert report["disabled"] == "it needs a CUDA device"


def assert_like_stock(host, ours, stock, rounded=False):
    """Token by token, so that one which goes wrong late does not hide among the others."""
    assert ours.shape == stock.shape
    assert max(map(error, ours, stock)) < (0.05 if host.on_gpu or rounded else 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(host, family):
    name, ours = file_of(host, family), counter(host, OURS)
    logits = write(host, family, name)
    assert_replayed(host, name)
    assert ours() >= TOKENS - 2
    # In bf16, the music model soon draws another code than stock, and so goes another way.
    if not (family == "music" and host.on_gpu):
        assert_like_stock(host, logits, write(host, family, name, paged=False))
    for watermark in (0, 0.002):
        assert_same_bits(write(host, family, name, watermark=watermark, texts=2), torch.cat([logits] * 2))
        assert_replayed(host, name)
    turn_graphs_off(host)
    assert_same_bits(write(host, family, name), logits)
    assert host.entry(name)["replay"]["replays"] == 0


@pytest.mark.parametrize("format", ["fp8", "int8_convrot", "nvfp4", "q4_0", "fp8+lora", "bf16+lora"])
def test_every_kind_of_file(host, format):
    format, _, lora = format.partition("+")
    name = file_of(host, "qwen3", format)
    if lora:
        lora, tensors = f"{uuid.uuid4().hex}.safetensors", {}
        for layer, rows in (("self_attn.q_proj", 512), ("self_attn.v_proj", 256), ("mlp.up_proj", 512)):
            key = f"text_encoders.writer.transformer.model.layers.1.{layer}"
            for part, shape in (("lora_up", (rows, 8)), ("lora_down", (8, 256))):
                tensors[f"{key}.{part}.weight"] = seeded_normal(key + part, shape, 0, CPU) / 8
        safetensors.torch.save_file(tensors, host.models.root / "loras" / lora)
    logits = write(host, "qwen3", name, lora=lora)
    assert_replayed(host, name)
    assert_like_stock(host, logits, write(host, "qwen3", decoded(host, name), paged=False, lora=lora), True)
    assert not lora or error(write(host, "qwen3", name), logits) > 0.15
    assert_same_bits(write(host, "qwen3", name, watermark=0, lora=lora), logits)
    assert_replayed(host, name)


def test_a_patch_that_waits_for_the_gpu_is_never_recorded(host):
    name, oft = file_of(host, "qwen3"), f"{uuid.uuid4().hex}.safetensors"
    key = "text_encoders.writer.transformer.model.layers.1.mlp.down_proj.oft_blocks"
    blocks = seeded_normal(key, (8, 32, 32), 0, CPU) / 8
    safetensors.torch.save_file({key: blocks}, host.models.root / "loras" / oft)
    logits = write(host, "qwen3", name, lora=oft)
    assert "down_proj is patched or cast on every call" in host.entry(name)["replay"]["disabled"]
    assert min(map(error, logits, write(host, "qwen3", name))) > 0.05


@pytest.mark.parametrize("family", ["qwen3", "gemma4", "music"])
def test_a_text_frees_its_cache_without_the_collector(host, family):
    graph = graph_of(host, family, file_of(host, family))
    assert host.server.run(graph).ui("caches_alive") == [False]


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_a_prompt_longer_than_the_window_and_a_tile_of_keys(host, family):
    name, long = file_of(host, family), {"prompt": list(range(10, 135)), "tokens": 6}
    assert_like_stock(host, write(host, family, name, **long), write(host, family, name, paged=False, **long))


def test_a_host_that_attends_in_another_way_keeps_its_own(host):
    name, ours = file_of(host, "qwen3"), counter(host, OURS)
    edit = {"old": "past_key[:, :, :index + xk.shape[2]]", "new": "-past_key[:, :, :index + xk.shape[2]]"}
    probe(host, "ProbeEditHost", function="comfy.text_encoders.llama:Attention.forward", **edit)
    logits = write(host, "qwen3", name)
    assert host.entry(name)["replay"]["disabled"] == "a token with fixed shapes differs from ComfyUI's"
    assert ours() == 0
    assert_like_stock(host, logits, write(host, "qwen3", name, paged=False))


def test_an_argument_that_changes_with_each_token_is_never_frozen(host):
    name, llama = file_of(host, "qwen3"), "comfy.text_encoders.llama"
    passing = {"old": "**extra, embeds_info", "new": "num_tokens=[step], **extra, embeds_info"}
    probe(host, "ProbeEditHost", function=f"{llama}:BaseGenerate.generate", **passing)
    using = {"old": "x = embeds\n", "new": "x = embeds + num_tokens[0]\n"}
    probe(host, "ProbeEditHost", function=f"{llama}:Llama2_.forward", **using)
    logits = write(host, "qwen3", name)
    assert "do not follow each other" in host.entry(name)["replay"]["disabled"]
    assert_like_stock(host, logits, write(host, "qwen3", name, paged=False))


def test_another_packs_code_runs_for_every_token(host):
    name, ours = file_of(host, "qwen3"), counter(host, OURS)
    probe(host, "ProbeWrapHost", function="comfy.text_encoders.llama:MLP.forward")
    logits = write(host, "qwen3", name)
    assert host.entry(name)["replay"]["disabled"] == "another pack has changed the class MLP"
    assert ours() == 0
    assert_like_stock(host, logits, write(host, "qwen3", name, paged=False))


def test_a_token_that_cannot_be_captured_loses_no_state(host):
    name = file_of(host, "qwen35")
    logits = write(host, "qwen35", name)
    edit = {
        "old": "batch_size, seq_length, _ = x.shape",
        "new": "batch_size, seq_length, _ = x.shape; x.sum().item()",
    }
    probe(host, "ProbeEditHost", function="comfy.text_encoders.qwen35:GatedAttention.forward", **edit)
    for watermark in (-1, 0):
        assert_same_bits(write(host, "qwen35", name, watermark=watermark), logits)
        assert ("cannot be captured" in host.entry(name)["replay"]["disabled"]) == host.on_gpu


@pytest.mark.parametrize("family", ["qwen3", "qwen35"])
def test_pages_that_are_taken_in_mid_text_change_nothing(host, family):
    name = file_of(host, family)
    logits = write(host, family, name)
    probe(host, "ProbeInMidText", length=11, action="release")
    assert_same_bits(write(host, family, name), logits)
    assert host.entry(name)["resident_bytes"] == 0


@pytest.mark.parametrize("watermark", [-1, 0])
def test_an_interrupt_ends_the_text_and_the_next_is_right(host, watermark):
    name = file_of(host, "qwen3")
    logits = write(host, "qwen3", name)
    probe(host, "ProbeInMidText", length=11, action="interrupt")
    with pytest.raises(PromptError) as raised:
        write(host, "qwen3", name, watermark=watermark)
    assert raised.value.interrupted
    probe(host, "ProbeRestore")
    assert_same_bits(write(host, "qwen3", name, watermark=watermark), logits)


@pytest.mark.slow
def test_trained_weights_write_the_same_text_with_and_without_the_graph(host):
    hub = pytest.importorskip("huggingface_hub")
    try:
        weights = hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    except OSError as problem:
        pytest.skip(f"needs SmolLM2's weights: {problem}")
    name = "smollm2.safetensors"
    path_of(host, name).symlink_to(weights)
    # "<|im_start|>user\nWrite a story about a lighthouse.<|im_end|>\n<|im_start|>assistant\n"
    story = {
        "prompt": [1, 4093, 198, 19161, 253, 1977, 563, 253, 33059, 30, 2, 198, 1, 520, 9531, 198],
        "tokens": 96,
    }

    def written(in_bf16, paged):
        probe(
            host,
            "ProbeSetResult",
            function="comfy.model_management:should_use_bf16",
            result=json.dumps(in_bf16),
        )
        return write(host, "smollm2", name, paged=paged, **story)

    logits = written(in_bf16=True, paged=True)
    assert_replayed(host, name, 90)
    assert len(set(logits.argmax(1).tolist())) > 30
    turn_graphs_off(host)
    assert_same_bits(written(in_bf16=True, paged=True), logits)

    # With massive activations, stock's own logits in bf16 are up to 5% from those in f32.
    right, stocks = written(in_bf16=False, paged=False), written(in_bf16=True, paged=False)
    agree = (logits.argmax(1) == right.argmax(1)) & (stocks.argmax(1) == right.argmax(1))
    same = int(agree.cumprod(0).sum()) + 1  # Where two likely tokens tie, the texts part.
    assert error(logits[:same], right[:same]) < 1.25 * error(stocks[:same], right[:same])
    if not host.on_gpu:
        assert_like_stock(host, written(in_bf16=False, paged=True), right)
