"""`attention=sparse` with masks, references and batches, and in models whose text lies elsewhere."""

import pytest

from paged_quant.tests.host import lab

pytestmark = pytest.mark.comfy
TEXT = 16


@pytest.fixture(scope="module")
def call(comfy_path, tmp_path_factory):
    with lab.started("sparse_lab", comfy_path, tmp_path_factory.mktemp("sparse")) as call:
        yield call


def test_a_call_with_a_mask_stays_dense(call):
    assert call("outcome", "qwen_image_tiny", "plain") == [[TEXT], None]
    exact_keys, why_dense = call("outcome", "qwen_image_tiny", "mask")
    assert not exact_keys and "no mask" in why_dense


def test_a_model_with_its_text_last_stays_dense(call):
    exact_keys, why_dense = call("outcome", "joyimage_tiny", "plain")
    assert not exact_keys and "text after the picture" in why_dense


def test_the_prompt_stays_exact_behind_a_pictures_features_and_glyphs(call):
    assert call("outcome", "hunyuan_video_15_tiny", "glyphs and a picture") == [[100 + 30 + TEXT], None]


def test_the_prompt_stays_exact_among_the_padded_captions_of_references(call):
    """Two captions come before the prompt and one after it, and each is padded to 32 tokens."""
    assert call("outcome", "z_image_tiny", "references") == [[32 + 64 + 32 + 32], None]
    assert call("outcome", "z_image_tiny", "bare references") == [[3 * 32], None]


def test_references_that_follow_the_picture_add_no_exact_keys(call):
    assert call("outcome", "qwen_image_tiny", "bare references") == [[TEXT], None]


def test_a_sparse_call_has_the_same_bits_however_it_is_batched(call):
    found = call("across_batchings")
    assert found["batches"] == [[2] * 4, [1] * 4] and found["same"]
    assert found["error"] > 0.1  # far above a dense call's


@pytest.mark.parametrize("format", ["float8_e4m3fn", None])
def test_the_sparse_kernels_are_compiled_ahead_only_for_a_loader_that_asks(call, format):
    added = set(call("compiled_ahead", format))
    assert added >= {"attention_pool", "attention_select", "attention_sparse_sm80"}
    assert ("attention_sm80" in added) == (format is None)
