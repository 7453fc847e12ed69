"""Files as converters leave them give stock's result on the clean floats, or a refusal with the cause."""

import os

import pytest

from paged_quant.tests.host.lab import started

pytestmark = pytest.mark.comfy
pytest.importorskip("gguf")

# Raise this for a longer search.
ROUNDS = int(os.environ.get("PAGED_QUANT_MUTATIONS", 10))


@pytest.fixture(scope="module")
def lab(comfy_path, tmp_path_factory):
    """Calls a case of file_lab.py by name."""
    with started("file_lab", comfy_path, tmp_path_factory.mktemp("lab")) as call:
        yield call


def assert_right(outcome, tolerance=1e-4):
    assert outcome.get("error", 1) < tolerance, outcome


def assert_refused(outcome, *words, stage="load"):
    assert outcome.get("stage") == stage, outcome
    assert all(word in outcome["refusal"] for word in words), outcome["refusal"]
    assert "download it again" not in outcome["refusal"].lower()


@pytest.mark.parametrize(
    "name", ["flux2_tiny", "z_image_tiny", "krea2_tiny", "qwen_image_tiny", "h3_tiny", "ltx_tiny"]
)
def test_a_good_file_loads_without_a_word(lab, name):
    outcome = lab("good_model", name, "asym_w4a8_int8" if name == "h3_tiny" else "int8_convrot")
    assert_right(outcome, 5e-3)  # Weights that are read by hand come in bfloat16.
    assert outcome["warnings"] == []


@pytest.mark.parametrize(
    ("name", "change"),
    [
        *(("wan_tiny", change) for change in ("dropped", "folded", "added")),
        ("z_image_tiny", "dropped"),
        ("krea2_tiny", "dropped"),
        ("flux2_tiny", "added"),
        ("sd15_tiny", "dropped"),
    ],
)
def test_a_gguf_whose_dimensions_changed(lab, name, change):
    assert_right(lab("reshaped_gguf", name, change))


def test_scaled_fp8_that_went_through_the_gguf_converter(lab):
    assert_right(lab("scaled_fp8_in_gguf", "wan_tiny", False))
    assert_refused(lab("scaled_fp8_in_gguf", "wan_tiny", True), "weight_scale", "made from a quantized file")


def test_convrot_layers_in_a_gguf(lab):
    assert_right(lab("q8_cr", "krea2_tiny"))


def test_any_shard_loads_the_model(lab):
    assert_right(lab("sharded_model", "flux_tiny"))


@pytest.mark.parametrize(
    ("name", "pattern", "words", "stage"),
    [
        ("wan_tiny", r"blocks.1.modulation", ["blocks.1", "modulation is missing"], "load"),
        ("wan_tiny", r"blocks.\d.modulation", ["blocks.0", "modulation"], "use"),
        ("wan_tiny", r"^blocks.1\.", ["blocks.1", "missing"], "load"),
        ("wan_tiny", r"head.modulation", ["head.modulation is missing"], "load"),
        ("krea2_tiny", r"txtfusion.projector", ["txtfusion.projector.weight is missing"], "load"),
        ("qwen_image_tiny", r"^txt_norm", ["txt_norm.weight is missing"], "load"),
        ("flux2_tiny", r"^img_in", ["img_in.weight is missing"], "load"),
        (
            "flux2_tiny",
            r"^double_stream_modulation_img",
            ["double_stream_modulation_img.lin: its weight is missing"],
            "load",
        ),
        ("z_image_tiny", r"x_pad_token", ["x_pad_token"], "use"),
        ("flux_tiny", r"guidance_in.in_layer", ["guidance_in.in_layer", "missing"], "load"),
        ("flux_tiny", r"double_blocks.0.img_attn.norm.key_norm", ["key_norm.scale is missing"], "load"),
        ("ltx_tiny", r"blocks.1.audio_scale_shift_table", ["audio_scale_shift_table is missing"], "load"),
    ],
)
def test_a_model_that_lacks_what_it_reads(lab, name, pattern, words, stage):
    assert_refused(lab("model_without", name, pattern), *words, stage=stage)


def test_ltx_without_the_header_that_gives_its_sizes(lab):
    assert_refused(lab("ltx_without_its_header"), "`config`")


@pytest.mark.parametrize(
    ("name", "container"), [("flux_tiny", "safetensors"), ("wan_tiny", "gguf"), ("krea2_tiny", "safetensors")]
)
def test_one_changed_tensor_gives_the_clean_result_or_is_named(lab, name, container):
    outcomes = lab("mutations", name, container, ROUNDS)
    for outcome in outcomes:
        if "refusal" in outcome:
            layer = outcome["key"].rpartition(".")[0] or outcome["key"]
            assert layer in outcome["refusal"], outcome
            assert_refused(outcome, stage=outcome["stage"])
        else:
            assert_right(outcome)
    assert 0 < sum("refusal" in outcome for outcome in outcomes) < len(outcomes)


@pytest.mark.parametrize(
    ("size", "type", "tower", "picture"),
    [
        ("32b", "minimax", "beside", True),
        ("32b", "minimax", "absent", False),
        ("8b", "boogu", "given", True),
        ("8b", "boogu", "absent", False),
    ],
)
def test_qwen3_vl_as_llama_cpp_writes_it(lab, size, type, tower, picture):
    assert_right(lab("qwen3_vl", size, type, tower, picture), 5e-3)


def test_an_mmproj_completes_an_encoder_that_kept_its_own_names(lab):
    assert_right(lab("own_names_and_a_tower"), 5e-3)


def test_a_picture_without_the_vision_tower(lab):
    assert_refused(lab("qwen3_vl", "32b", "minimax", "absent", True), "mmproj", stage="use")


@pytest.mark.parametrize(
    ("name", "architecture", "type", "words"),
    [
        ("qwen3vl_8b", "qwen3", "boogu", ["type boogu needs Qwen3-VL 8B", "QWEN3_8B"]),
        ("qwen3vl_8b", "qwen3vl", "krea2", ["type krea2 needs Qwen3-VL 4B", "QWEN3VL_8B"]),
        ("qwen3vl_32b", "qwen3", "minimax", ["holds a qwen3", "MISTRAL"]),
    ],
)
def test_an_encoder_that_the_host_takes_for_another(lab, name, architecture, type, words):
    outcome = lab("declared_encoder", name, architecture, type)
    assert_refused(outcome, *words)
    assert outcome["unsupported"]


@pytest.mark.parametrize(
    ("name", "type", "pattern"),
    [
        ("gemma4", "stable_diffusion", r"layers.(1[5-9]|[23]\d).self_attn.(k_proj|v_proj|k_norm)"),
        ("qwen3_4b", "flux2", r"layers.(2[89]|3\d)\.|model.norm"),
    ],
    ids=["Gemma 4's shared k and v", "the layers after Klein's last"],
)
def test_an_encoder_that_lacks_what_plays_no_part(lab, name, type, pattern):
    assert_right(lab("encoder_without", name, type, pattern), 5e-3)


@pytest.mark.parametrize(
    ("name", "type", "pattern", "words", "stage"),
    [
        ("t5_base", "stable_audio", "final_layer_norm", ["encoder.final_layer_norm", "missing"], "load"),
        ("gemma4", "stable_diffusion", r"layers.3.layer_scalar", ["layers.3", "layer_scalar"], "load"),
        ("gemma4", "stable_diffusion", "tokenizer_json", ["tokenizer_json, is missing"], "load"),
        ("qwen3vl_8b", "boogu", r"model.norm", ["model.norm"], "use"),
        ("qwen3vl_32b", "minimax", r"visual\.", ["Qwen3 with no vision tower", "mmproj"], "load"),
    ],
)
def test_an_encoder_that_lacks_what_it_reads(lab, name, type, pattern, words, stage):
    assert_refused(lab("encoder_without", name, type, pattern), *words, stage=stage)


def test_a_diffusion_model_in_the_encoders_loader(lab):
    assert_refused(lab("model_as_encoder", "flux_tiny"), "this is a diffusion model", "LoadQuantizedModel")
