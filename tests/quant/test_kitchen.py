"""Against comfy-kitchen, which defines ComfyUI's formats: it quantizes, and we read the file."""

import inspect

import pytest
import torch

from paged_quant import quant

kitchen = pytest.importorskip("comfy_kitchen.tensor", reason="needs comfy-kitchen")

F32 = torch.float32
ROTATED = {"per_channel": True, "convrot": True}
W4A8 = ("AsymW4A8Int8Layout", {"format": "asym_w4a8_int8"})

# Kitchen's layout, the marker that ComfyUI writes for it, and the quantizer's arguments.
CASES = {
    "float8_e4m3fn": ("TensorCoreFP8Layout", {"format": "float8_e4m3fn"}, {}),
    "float8_e5m2": ("TensorCoreFP8Layout", {"format": "float8_e5m2"}, {"dtype": torch.float8_e5m2}),
    "nvfp4": ("TensorCoreNVFP4Layout", {"format": "nvfp4"}, {}),
    "mxfp8": ("TensorCoreMXFP8Layout", {"format": "mxfp8"}, {}),
    "int8": ("TensorWiseINT8Layout", {"format": "int8_tensorwise"}, {}),
    "int8 by rows": ("TensorWiseINT8Layout", {"format": "int8_tensorwise"}, {"per_channel": True}),
    "int8_convrot": ("TensorWiseINT8Layout", {"format": "int8_tensorwise", "convrot": True}, ROTATED),
    "int8_convrot 64": (
        "TensorWiseINT8Layout",
        {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 64},
        {**ROTATED, "convrot_groupsize": 64},
    ),
    "w4a4": ("TensorCoreConvRotW4A4Layout", {"format": "convrot_w4a4"}, {}),
    "asym_w4a8_int8": (*W4A8, {}),
    "w4a8 uniform": (*W4A8, {"codebook": False}),
    "w4a8 correction": (*W4A8, {"symmetric": False}),
    "w4a8 f32 scales": (W4A8[0], {**W4A8[1], "group_size": 32}, {"group_size": 32, "scale_dtype": F32}),
    "w6a8": (W4A8[0], {"format": "w6a8_int8"}, {"bits": 6}),
    "w5a8": (W4A8[0], {"format": "w5a8_int8"}, {"bits": 5}),
    "w3a8": (W4A8[0], {"format": "w3a8_int8"}, {"bits": 3}),
}


def quantized_by_kitchen(case, exact):
    """Its tensors under ComfyUI's keys, and their value. The classes are used directly, because
    importing ComfyUI replaces the registered ones."""
    name, _, arguments = CASES[case]
    layout = getattr(kitchen, name, None)
    if layout is None or (
        "bits" in arguments and "bits" not in inspect.signature(layout.quantize).parameters
    ):
        pytest.skip(f"this comfy-kitchen cannot write {case}")
    codes, params = layout.quantize(exact, **arguments)
    tensors = {f"a.weight{suffix}": part for suffix, part in layout.state_dict_tensors(codes, params).items()}
    return tensors, layout.dequantize(codes, params)[: exact.shape[0], : exact.shape[1]].float()


@pytest.mark.parametrize("case", CASES)
def test_kitchens_files_decode_to_kitchens_values(case, trained, write, marker):
    exact = trained(136, 512 if "4a" in case or "a8" in case or "rot" in case else 200)
    tensors, expected = quantized_by_kitchen(case, exact)
    path = write({**tensors, "a.comfy_quant": marker(CASES[case][1])})
    weight = quant.open_checkpoint(path).entries["a.weight"].fit(exact.shape)
    # Kitchen rotates with a matmul, whose order of summation is the BLAS library's own.
    tolerance = 2e-6 * float(expected.abs().max()) if "convrot_groupsize" in weight.options else 0
    torch.testing.assert_close(weight.dequantize(F32), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_kitchens_layer_of_zeros_is_zero(case, write, marker):
    tensors, _ = quantized_by_kitchen(case, torch.zeros(128, 256, dtype=torch.bfloat16))
    path = write({**tensors, "a.comfy_quant": marker(CASES[case][1])})
    assert quant.open_checkpoint(path).entries["a.weight"].dequantize(F32).abs().max() < 1e-6


@pytest.mark.parametrize("dtype", [F32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", quant.WRITABLE_FORMATS)
def test_our_quantizers_are_as_accurate_as_kitchens(format, dtype, trained):
    exact = trained(256, 512).to(dtype)
    _, theirs = quantized_by_kitchen(format, exact)
    ours = quant.quantize(exact, format).dequantize(dtype).float()
    assert (ours - exact).norm() <= 1.005 * (theirs - exact).norm()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_our_block_formats_have_kitchens_bytes(format, trained):
    exact = trained(136, 200)
    theirs, _ = quantized_by_kitchen(format, exact)
    for suffix, tensor in quant.quantize(exact, format).tensors.items():
        assert torch.equal(
            tensor.flatten().view(torch.uint8), theirs["a." + suffix].flatten().view(torch.uint8)
        )
