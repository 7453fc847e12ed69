"""Each quantizer gives its twin's bytes."""

from dataclasses import replace

import pytest
import torch

from paged_quant.harness.packed_weights import FORMATS, on_device, random_weight
from paged_quant.quant import quantize
from paged_quant.quant.kernels import readers
from paged_quant.quant.kernels.card import describe
from paged_quant.quant.kernels.launcher import current_stream
from paged_quant.quant.kernels.recoders import Converter, RowQuantizer
from paged_quant.quant.ops import plan_quantize, twins
from paged_quant.quant.ops.quantizers import KERNEL_FORMATS
from paged_quant.quant.rounding import cast_to_fp8
from paged_quant.tests.kernels.support import BF16, F16, F32, GPU, assert_same_bits, normal

pytestmark = pytest.mark.gpu

E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize(("n", "k", "dtype"), [(131, 1280, BF16), (5, 77, F32), (33, 80, F16)])
@pytest.mark.parametrize("format", KERNEL_FORMATS)
def test_weights(format, n, k, dtype):
    values = (normal(n, k, dtype=F32) * torch.logspace(-4, 1, n).unsqueeze(1)).to(dtype)
    values[1], values[2, :40] = 0.0, -0.0
    plan = plan_quantize(format, GPU, "native")
    assert plan.kernel.startswith("native"), plan.reason
    packed, expected = plan(values), quantize(values, format)
    assert (packed.layout, packed.shape, packed.options) == (
        expected.layout,
        expected.shape,
        expected.options,
    )
    assert packed.tensors.keys() == expected.tensors.keys()
    for suffix, tensor in packed.tensors.items():
        assert_same_bits(tensor, expected.tensors[suffix])


@pytest.mark.parametrize("capability", [None, (7, 5)], ids=["own", "sm75"])
@pytest.mark.parametrize("codes", [E4M3, torch.float8_e5m2])
def test_every_bf16_value_to_fp8(codes, capability):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(BF16).view(256, 256)
    reader = replace(readers.dense(BF16, 256, 256).wrapped("Divided"), row_scales="scale")
    convert, result = (
        Converter(reader, codes, describe(GPU, capability)),
        torch.empty_like(values, dtype=codes, device=GPU),
    )
    for scale in torch.tensor([1.0, 0.0123, 3.0, 7e-5]):
        tensors = on_device({"weight": values, "scale": scale}, GPU)
        convert(reader.matrix(tensors), 256, result.data_ptr(), current_stream(GPU.index))
        assert_same_bits(result, cast_to_fp8(values.float() / scale, codes))


def quantize_rows(reader, tensors, dtype, capability=None):
    tensors = on_device(tensors, GPU)
    codes = torch.empty((reader.rows, reader.columns), dtype=dtype, device=GPU)
    scales = torch.empty((reader.rows, 1), device=GPU)
    kernel = RowQuantizer(reader, dtype, describe(GPU, capability))
    kernel(
        reader.matrix(tensors), reader.rows, codes.data_ptr(), scales.data_ptr(), current_stream(GPU.index)
    )
    return codes, scales


@pytest.mark.parametrize("k", [256, 3072, 15360, 32768])
@pytest.mark.parametrize(("dtype", "group"), [(torch.int8, 256), (torch.int8, None), (E4M3, None)])
def test_activations(dtype, group, k):
    x = normal(4, k)
    x[0, -1], x[1] = 3000.0, 0.0
    actual = quantize_rows(readers.dense(BF16, 4, k).rotated(group), {"weight": x}, dtype)
    for part, expected in zip(actual, twins.quantize_rows(x, dtype, group), strict=True):
        assert_same_bits(part, expected)


def test_fp8_scales_on_both_sides_of_each_power_of_two():
    edges = (448 * 2.0 ** torch.arange(-130, 119)).view(torch.int32)
    x = torch.stack([edges - 1, edges, edges + 1]).view(F32).view(-1, 1) * torch.linspace(-1, 1, 64)
    actual = quantize_rows(readers.dense(F32, *x.shape), {"weight": x}, E4M3)
    for part, expected in zip(actual, twins.quantize_rows(x, E4M3), strict=True):
        assert_same_bits(part, expected)


@pytest.mark.parametrize("capability", [None, (7, 5)], ids=["own", "sm75"])
def test_a_nan_is_not_hidden(capability):
    x = normal(2, 512)
    x[1, 300] = torch.nan
    _, scales = quantize_rows(readers.dense(BF16, 2, 512), {"weight": x}, torch.int8, capability)
    assert scales.isnan().flatten().tolist() == [False, True]


@pytest.mark.parametrize(
    ("format", "dtype", "group"),
    [
        *((format, E4M3, None) for format in FORMATS if format.startswith(("nvfp4", "mxfp8", "gguf"))),
        *((format, torch.int8, 256) for format in ("nvfp4", "mxfp8", "gguf_q4_k")),
    ],
)
def test_weights_straight_to_8_bits(format, dtype, group):
    weight = random_weight(format, 131, 1280)
    actual = quantize_rows(readers.stored_values(weight).rotated(group), weight.tensors, dtype)
    for part, expected in zip(actual, twins.quantize_rows(weight.dequantize(F32), dtype, group), strict=True):
        assert_same_bits(part, expected)
