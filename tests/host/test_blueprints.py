"""Every family that ComfyUI's own blueprints load, and its encoders, gives stock's result at small size.

Each is loaded from floats and from scaled fp8, resident and streamed. The models and their inputs are in
blueprints/, which runs in a lab.
"""

import re

import pytest

from paged_quant.tests.host.lab import started
from paged_quant.tests.web.examples import blueprints, nodes_of
from paged_quant.workflows import STOCK_LOADERS

pytestmark = pytest.mark.comfy

# Each case, and how the names of the files that it stands for begin.
MODELS = {
    "flux": "flux1-(krea-)?dev",
    "flux_fill": "flux1-fill",
    "flux2_dev": "flux2_dev",
    "flux2_klein": "flux-2-klein",
    "longcat": "longcat",
    "qwen_image": "qwen_image_(2512|fp8|edit_2509)|FireRed",
    "qwen_image_2511": "qwen_image_edit_2511",
    "qwen_image_layered": "qwen_image_layered",
    "qwen_image_controlled": "qwen_image_fp8",
    "wan": "wan2.2_t2v",
    "wan_i2v": "wan2.2_i2v",
    "wan_bernini": "wan2.2_bernini",
    "wan_vace": "wan2.1_vace",
    "wan_scail2": "wan2.1_14B_SCAIL_2",
    "z_image": "z_image",
    "z_image_controlled": "z_image_turbo",
    "lumina2": "NetaYume",
    "ltx_2": "ltx-2-",
    "ltx_2_3": "ltx-2.3",
    "anima": "anima",
    "ernie": r"ernie-image(-turbo)?\.",
    "ideogram4": "ideogram4",
    "void": "void",
    "ace_step": "acestep_v1.5",
    "stable_audio_3": "stable_audio_3",
    "hunyuan3d": "hunyuan_3d_v2.1",
    "triposplat": "triposplat",
    "lotus": "lotus",
    "sdpose": "sdpose",
    "rt_detr": "rt_detr_v4",
    "sam3": "sam3.1",
}
ENCODERS = {
    "clip_l_and_t5": "clip_l|t5xxl",
    "t5_for_cogvideox": "t5xxl",
    "umt5": "umt5_xxl",
    "t5_gemma": "t5gemma",
    "mistral": "mistral_3_small",
    "ministral": "ministral-3-3b|ernie-image-prompt-enhancer",
    "qwen25_vl": "qwen_2.5_vl_7b",
    "qwen25_vl_for_longcat": "qwen_2.5_vl_7b",
    "qwen3_06b": "qwen_3_06b",
    "qwen3_4b_for_klein": "qwen_3_4b",
    "qwen3_4b_for_z_image": "qwen_3_4b",
    "qwen3_vl": "qwen3vl_8b",
    "qwen35": "qwen3.5_2b",
    "ace_step": r"qwen_[\d.]+b_ace15",
}
LTX_ENCODERS = {"ltx_2": "gemma_3_12B", "ltx_2_3": "gemma_3_12B"}
# Both sides compute in f32, and differ only in the order of their sums.
ROUNDING = 2e-5


@pytest.fixture(scope="module", autouse=True)
def recent_host(comfy_path):
    if not (comfy_path / "comfy" / "text_encoders" / "minimax.py").exists():
        pytest.skip("this ComfyUI is older than many of these families")


@pytest.fixture(scope="module")
def lab(comfy_path, tmp_path_factory):
    with started("blueprints.cases", comfy_path, tmp_path_factory.mktemp("blueprints")) as call:
        yield call


def assert_like_stock(outcome):
    assert max(outcome["errors"].values()) < ROUNDING, outcome
    assert outcome["streaming"] == outcome["resident_bytes"] == 0
    assert outcome["unpaged"] == outcome["warnings"] == []


@pytest.mark.parametrize("name", MODELS)
def test_a_model_with_and_without_a_lora(lab, name):
    outcome = lab("model", name)
    assert outcome["is_detected"]
    assert outcome["lora_effect"] > 0.01
    assert_like_stock(outcome)
    # The detectors' nodes call the network themselves, outside any step.
    fused = set() if name in ("rt_detr", "sam3") else {True}
    assert {group["fused"] for group in outcome["blocks"]} == fused


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder(lab, name):
    assert_like_stock(lab("encoder", name))


@pytest.mark.parametrize("name", LTX_ENCODERS)
def test_gemma_with_the_projection_from_an_ltx_checkpoint(lab, name):
    assert_like_stock(lab("ltx_encoder", name))


@pytest.mark.parametrize("name", ["lumina2", "sam3"])
def test_the_encoder_inside_a_checkpoint(lab, name):
    assert_like_stock(lab("checkpoint_encoder", name))


def test_no_blueprint_loads_a_file_that_has_no_case_here(comfy_path):
    files = {
        value
        for blueprint in blueprints(comfy_path).values()
        for node in nodes_of(blueprint)
        if node["type"] in STOCK_LOADERS.keys() - {"VAELoader"}  # test_vaes.py has their families
        for value in node["widgets_values"]
        if value.endswith(".safetensors")
    }
    covered = "|".join([*MODELS.values(), *ENCODERS.values(), *LTX_ENCODERS.values()])
    assert files and [file for file in sorted(files) if not re.match(covered, file)] == []
