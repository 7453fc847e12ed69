"""A name that Windows' usual code page cannot hold, from the menu to the log."""

import shutil

import pytest

from paged_quant.tests.host.support import assert_same_bits, error

pytestmark = pytest.mark.comfy


@pytest.mark.usefixtures("emptied")
def test_a_model_with_a_chinese_name_samples_as_in_stock_at_any_watermark(host):
    source = host.flux_file("fp8")
    name = shutil.copyfile(host.path(source), host.fresh_path(" 模型.safetensors")).name
    whole = host.result(name, watermark=-1)
    streamed = host.result(name, watermark=host.half_of(name))
    assert host.entry(name, streamed)["bytes_streamed"] > 0
    assert_same_bits(streamed.tensor, whole.tensor)
    unquantized = host.stock_latent(host.flux_file())
    assert error(whole.tensor, unquantized) <= 1.25 * error(host.stock_latent(source), unquantized)
    assert "UnicodeEncodeError" not in host.server.log()
    assert r" \u6a21\u578b.safetensors" in host.server.log()
