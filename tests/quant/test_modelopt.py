"""NVIDIA ModelOpt's exports, made by its own code: the same keys as ComfyUI's nvfp4, in another order."""

import json

import pytest
import torch

from paged_quant import quant

F32 = torch.float32
CONFIG = {"quant_algo": "NVFP4", "quant_method": "modelopt", "producer": {"name": "modelopt"}}

pytestmark = pytest.mark.filterwarnings("ignore:.*modelopt")


@pytest.fixture
def export(write):
    """Quantizes and saves one layer as ModelOpt does. Returns the file and ModelOpt's own decoding."""
    tensors = pytest.importorskip("modelopt.torch.quantization.qtensor", reason="needs nvidia-modelopt")
    from modelopt.torch.export.unified_export_hf import _postprocess_safetensors

    def run(exact, **options):
        codes, scales, outer = tensors.NVFP4QTensor.quantize(exact, 16)
        path = write({"a.weight": codes._quantized_data, "a.weight_scale": scales, "a.weight_scale_2": outer})
        (path.parent / "config.json").write_text(json.dumps({"quantization_config": CONFIG}))
        _postprocess_safetensors(path.parent, hf_quant_config=CONFIG, **options)
        return path, codes.dequantize(F32, scale=scales, double_scale=outer, block_sizes={-1: 16})

    return run


@pytest.mark.parametrize("shape", [(256, 512), (40, 96)], ids=["same shape in either order", "padded"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"enable_layerwise_quant_metadata": True},
        {"enable_swizzle_layout": True},
        {"enable_layerwise_quant_metadata": True, "enable_swizzle_layout": True, "padding_strategy": "row"},
    ],
    ids=["default", "header", "swizzled", "for ComfyUI"],
)
def test_exports_decode_to_modelopts_values(export, trained, shape, options):
    path, expected = export(trained(*shape), **options)
    checkpoint = quant.open_checkpoint(path)
    assert checkpoint.dialect == "NVIDIA ModelOpt" and "quantization_config" not in checkpoint.metadata
    assert torch.equal(checkpoint.entries["a.weight"].fit(shape).dequantize(F32), expected)


@pytest.mark.parametrize("swizzled", [False, True])
def test_scales_that_show_no_order_are_refused(export, refusal, swizzled):
    noise = torch.randn(256, 512, generator=torch.Generator().manual_seed(0))
    path, _ = export(noise, enable_layerwise_quant_metadata=True, enable_swizzle_layout=swizzled)
    refusal(path, "swizzled or in row order", "a")


def test_an_export_without_its_configuration_is_refused(export, trained, refusal):
    path, _ = export(trained(256, 512))
    (path.parent / "config.json").unlink()
    assert "config.json" in refusal(path, "nibble order", "a").fix
