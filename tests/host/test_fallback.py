"""On a host that lacks an internal we need, the loaders still work, through stock, and say why."""

import pytest

from paged_quant.tests.host.support import Host, assert_same_bits

pytestmark = pytest.mark.comfy

# Stands for a later ComfyUI. The host calls this method only for hook LoRAs.
DRIFT = """
from comfy.model_patcher import ModelPatcher
del ModelPatcher.get_combined_hook_patches
NODE_CLASS_MAPPINGS = {}
"""


def test_a_missing_internal_is_named_and_stock_takes_over(testbed):
    server = testbed.server("drifted")
    (server.base / "custom_nodes" / "drift.py").write_text(DRIFT)
    with server:
        host = Host(testbed, server)
        for format in ("bf16", "fp8+nvfp4"):
            name, loras = host.flux_file(format), [host.adapter()]
            ours = host.result(name, loras=loras, watermark=-1)
            assert_same_bits(ours.tensor, host.stock_latent(name, loras=loras))
            assert all(entry["owner"] == "comfy" for entry in ours.ui("vbar_stats")[0]["models"])
            (warning,) = [line for line in server.log().splitlines() if f"leaves {name}" in line]
            assert "ModelPatcher.get_combined_hook_patches" in warning
