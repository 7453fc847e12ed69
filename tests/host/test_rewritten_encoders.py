"""A text encoder that a converter or CLIPSave has written gives stock's encoding with the original."""

import pytest

from paged_quant.tests.host.lab import started

pytestmark = pytest.mark.comfy
pytest.importorskip("gguf")


@pytest.fixture(scope="module")
def lab(comfy_path, tmp_path_factory):
    with started("encoder_lab", comfy_path, tmp_path_factory.mktemp("lab")) as call:
        yield call


def assert_right(outcome):
    assert outcome.get("error", 1) < 1e-4, outcome


@pytest.mark.parametrize(("name", "stored_as"), [("gemma2", "F32"), ("gemma2", "BF16"), ("ministral", "F16")])
def test_a_tokenizer_that_became_floats(lab, name, stored_as):
    assert_right(lab("in_gguf", name, stored_as))


def test_a_tokenizer_that_was_quantized_is_named(lab):
    assert "spiece_model, was quantized" in lab("in_gguf", "gemma2", "Q8_0")["refusal"]


@pytest.mark.parametrize(
    "name",
    [
        *("clip_l_and_t5", "umt5", "gemma2", "t5_gemma", "ministral", "qwen25_vl", "qwen3_06b"),
        *("qwen3_4b_for_z_image", "qwen3_vl", "qwen35", "ace_step"),
    ],
)
def test_what_clip_save_wrote_loads_again(lab, name):
    assert_right(lab("saved_and_loaded", name))


def test_a_saved_encoder_without_the_file_of_its_tokenizer(lab):
    refusal = lab("saved_and_loaded", "gemma2", "gemma2_2b_*")["refusal"]
    assert "spiece_model, is missing" in refusal and "CLIPSave" in refusal
