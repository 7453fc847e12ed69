"""A UNet is one block only where no other pack's code would see its frames."""

import pytest

from paged_quant.tests.host.lab import started

pytestmark = pytest.mark.comfy


@pytest.fixture(scope="module")
def lab(comfy_path, tmp_path_factory):
    with started("unet_lab", comfy_path, tmp_path_factory.mktemp("lab")) as call:
        yield call


@pytest.mark.parametrize(
    ("kind", "is_fused"),
    [("patch", False), ("wrapper", False), ("hook", False), ("attention", True), ("the host's", True)],
)
def test_code_that_counts_views_and_draws_noise_gives_stocks_result(lab, kind, is_fused):
    error, fused = lab("beside_stock", kind)
    assert error < 1e-4 and fused == [is_fused, True]
