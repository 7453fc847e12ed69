"""The loaders choose types as stock does, and run the CLIPs that stock runs."""

import os

import pytest
import safetensors.torch

from paged_quant.harness import Graph
from paged_quant.harness.families import SAMPLING
from paged_quant.tests.host.lab import started
from paged_quant.tests.host.support import assert_same_bits, error

pytestmark = pytest.mark.comfy
pytest.importorskip("gguf")

MODEL_FLAGS = [f"{type}_unet" for type in ("fp16", "bf16", "fp32", "fp64", "fp8_e4m3fn", "fp8_e5m2")]
ENCODER_FLAGS = [f"{type}_text_enc" for type in ("fp16", "bf16", "fp32", "fp8_e4m3fn", "fp8_e5m2")]


@pytest.fixture(scope="module")
def lab(comfy_path, tmp_path_factory):
    """Calls a case of loader_lab.py by name."""
    with started("loader_lab", comfy_path, tmp_path_factory.mktemp("lab")) as call:
        yield call


@pytest.mark.parametrize("flag", MODEL_FLAGS)
@pytest.mark.parametrize(
    ("name", "format", "prefix"),
    [
        ("qwen_image_tiny", "float8_e4m3fn", ""),
        ("h3_tiny", "int8_convrot", ""),
        ("flux_tiny", "nvfp4", "model.diffusion_model."),
    ],
)
def test_a_quantized_model_has_stocks_types(lab, flag, name, format, prefix):
    outcome = lab("model_under", flag, name, format, prefix)
    assert outcome["ours"] == outcome["stock"] and outcome["ours"]["cast to"] == "torch.float32"
    assert outcome["error"] < 5e-3 and outcome["warnings"] == []


@pytest.mark.skipif(os.name == "nt", reason="there a file's tensors are used where they are mapped")
def test_a_checkpoints_loader_does_not_read_the_parts_of_other_loaders(lab):
    prefixes = "text_embedding_projection.", "audio_vae.", "vocoder.", "unknown."
    assert [prefix for prefix in prefixes if lab("reads_part", prefix)] == ["unknown."]


def test_a_linked_weight_dtype_that_is_no_choice_means_the_default_as_in_stock(host):
    def linked(graph):
        return graph.model(name, weight_dtype=graph.rerun(graph.add("PrimitiveString", value="bf16")))

    name = host.flux_file()
    assert_same_bits(host.run(linked).tensor, host.latent(name))


def test_a_float_model_obeys_the_flag(lab):
    outcome = lab("model_under", "fp32_unet", "qwen_image_tiny", "bfloat16")
    assert outcome["ours"] == outcome["stock"] and outcome["ours"]["cast to"] == "None"


def test_a_model_that_is_converted_as_it_loads_counts_as_quantized(lab):
    assert lab("converted_under", "fp64_unet", "qwen_image_tiny") == ["torch.float32"] * 4


def test_a_copy_for_a_second_gpu_has_its_part_in_the_statistics(lab):
    assert lab("part_of_a_reloaded", "qwen_image_tiny") == "diffusion model"


@pytest.mark.parametrize("flag", ENCODER_FLAGS)
@pytest.mark.parametrize(("name", "type"), [("clip_l", "stable_diffusion"), ("qwen3_4b", "flux2")])
def test_no_flag_makes_an_encoder_worse_than_stocks(lab, flag, name, type):
    errors = lab("encoder_under", flag, name, type)
    assert errors["ours"] < errors["stock"] + 5e-3, errors


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["qwen_image_tiny", "h3_tiny"])
def test_activations_beyond_fp16_under_force_fp16(testbed, architecture):
    """Only a GPU computes in 16 bits. As in the trained models, the stream is too large for fp16."""
    folder = testbed.models.root / "diffusion_models"
    tensors = safetensors.torch.load((folder / testbed.models.model(architecture, "fp8")).read_bytes())
    scale = next(
        key
        for key in tensors
        if key.endswith(("blocks.0.img_mlp.net.2.weight_scale", "blocks.0.mlp.fc2.weight_scale"))
    )
    tensors[scale] *= 1e7
    safetensors.torch.save_file(tensors, folder / f"loud-{architecture}.safetensors")
    latents = []
    with testbed.server(f"fp16-{architecture}", args=["--force-fp16"]) as server:
        for paged in (True, False):
            graph = Graph()
            model = graph.model(f"loud-{architecture}.safetensors", paged=paged)
            graph.record(graph.sample(model, SAMPLING[architecture]))
            latents.append(server.run(graph).tensor)
    assert latents[0].isfinite().all() and error(*latents) < 0.1


@pytest.mark.parametrize(
    ("sizes", "type", "pattern", "last_layer", "with_lora"),
    [
        ("h", "stable_diffusion", r"layers\.23\.", None, False),
        ("l", "stable_diffusion", r"layers\.11\.", -2, False),
        ("l", "stable_diffusion", r"layers\.1[01]\.|text_projection", -3, True),
        ("lg", "stable_diffusion", r"layers\.11\.|final_layer_norm", None, True),
    ],
    ids=["SD 2.1", "SD 1.5 with clip skip", "with a LoRA", "SDXL's CLIP-L"],
)
def test_a_clip_without_the_layers_that_play_no_part(lab, sizes, type, pattern, last_layer, with_lora):
    outcome = lab("clip_without", sizes, type, pattern, last_layer, with_lora)
    assert outcome.get("error", 1) < 5e-3, outcome


@pytest.mark.parametrize(
    ("sizes", "type", "pattern", "last_layer", "words"),
    [
        ("l", "stable_diffusion", r"layers\.11\.", None, "CLIP Set Last Layer"),
        ("l", "stable_diffusion", r"layers\.5\.", -2, "layers.5"),
        ("l", "stable_diffusion", r"final_layer_norm", -2, "final_layer_norm"),
        ("gl", "stable_diffusion", r"layers\.31\.", None, "layers.31"),
        ("g", "stable_diffusion", r"layers\.31\.", None, "layers.31"),
        ("lg", "sd3", r"layers\.11\.", None, "layers.11"),
    ],
    ids=["SD 1.5", "a middle layer", "the norm", "SDXL's pooled output", "the refiner's", "SD 3's"],
)
def test_a_clip_without_a_layer_that_counts(lab, sizes, type, pattern, last_layer, words):
    outcome = lab("clip_without", sizes, type, pattern, last_layer, False)
    assert outcome.get("stage") == "use" and words in outcome["refusal"], outcome
