"""With massive channels planted in three families, a latent errs at most 1.25 times as much as stock's."""

import pytest
import torch

from paged_quant.harness.makers import REWRITTEN_FORMATS, quantizers
from paged_quant.tests.host import lab

pytestmark = pytest.mark.comfy
MODELS = ("flux_tiny", "z_image_tiny", "qwen_image_tiny")


@pytest.fixture(scope="module")
def call(comfy_path, tmp_path_factory):
    with lab.started("channels_lab", comfy_path, tmp_path_factory.mktemp("channels")) as call:
        yield call


@pytest.mark.parametrize("format", REWRITTEN_FORMATS)
@pytest.mark.parametrize("name", MODELS)
def test_every_format_that_is_rewritten(call, name, format):
    try:
        quantizers()[format](torch.ones(128, 256))
    except OSError:
        pytest.skip("only llama.cpp's libggml-base.so can make this format")
    for gain in (1000, 1 / 1000):
        if "unscaled" in format and gain < 1:
            gain = 1 / 100  # Larger weights would be beyond e4m3.
        found = call("errors", name, format, gain)
        assert found["ours"] <= 1.25 * found["stock"], (gain, found)
        assert found["rewrites"]["kept"] > len(found["rewrites"]["failed"])
        if "fp8" in format or "float8" in format:
            assert all("int8" in layer["kernel"] for layer in found["layers"]), (gain, found)


@pytest.mark.parametrize("marked", [False, True], ids=["plain", "marked for full precision"])
@pytest.mark.parametrize("name", MODELS)
def test_a_merge(call, name, marked):
    found = call("errors", name, "float8_e4m3fn", 1000, True, marked)
    assert found["ours"] <= 1.25 * found["stock"], found
    for layer in found["layers"]:
        assert layer["format"] == "int8_convrot" and ("float matmul" in layer["kernel"]) == marked


def test_each_sampling_run_checks_every_layer_afresh(call):
    checked, checked_again = call("verdicts_of_two_runs", "z_image_tiny")
    assert checked == checked_again > 10
