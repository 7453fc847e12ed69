"""The twins and `PackedWeight`, against the formats' definitions."""

import pytest
import torch

from paged_quant import quant
from paged_quant.quant import packed as packed_module
from paged_quant.quant.formats.nvfp4 import decode_e2m1, encode_e2m1
from paged_quant.quant.rotation import rotate
from paged_quant.quant.swizzle import swizzle, unswizzle

F32 = torch.float32


def error(weight, exact):
    return float((weight.dequantize(F32) - exact).norm() / exact.norm())


def test_swizzle_puts_each_scale_at_the_documented_index():
    rows, columns, padded_columns = 130, 6, 8
    scales = torch.randint(1, 256, (rows, columns), dtype=torch.uint8)
    r, c = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    index = (r // 128 * (padded_columns // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4
    tiled = swizzle(scales)
    assert tiled.shape == (256, padded_columns) and tiled.count_nonzero() == scales.numel()
    assert torch.equal(tiled.flatten()[index], scales)
    assert torch.equal(unswizzle(tiled, rows, columns), scales)


@pytest.mark.parametrize("group", [4, 64, 256])
def test_rotation_is_the_regular_hadamard_matrix(group):
    index = torch.arange(group)
    flips = sum((index[:, None] >> shift & 3) + (index >> shift & 3) == 3 for shift in range(0, 8, 2))
    assert torch.equal(rotate(torch.eye(group), group), (-1.0) ** flips / group**0.5)


def test_e2m1_codes_and_their_ties():
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = torch.arange(16, dtype=torch.uint8)
    assert torch.equal(decode_e2m1(codes), torch.cat((levels, -levels)))
    assert torch.equal(encode_e2m1(decode_e2m1(codes)), codes)
    assert encode_e2m1((levels[:-1] + levels[1:]) / 2).tolist() == [0, 2, 2, 4, 4, 6, 6]


@pytest.mark.parametrize("shape", [(130, 512), (33, 50), (3, 40, 64), (24, 8, 3, 3)])
@pytest.mark.parametrize(
    ("format", "bound"),
    [("float8_e4m3fn", 0.03), ("float8_e5m2", 0.06), ("nvfp4", 0.1), ("mxfp8", 0.03), ("int8_convrot", 0.01)],
)
def test_matrices_banks_and_convolutions_quantize_within_the_formats_error(trained, format, bound, shape):
    exact = trained(*shape)
    source = exact.clone()
    weight = quant.quantize(source, format)
    assert weight.shape == shape and error(weight, exact) < bound
    assert torch.equal(source, exact)


@pytest.mark.parametrize("format", quant.WRITABLE_FORMATS)
def test_an_all_zero_layer_stays_zero(format):
    assert not quant.quantize(torch.zeros(32, 64), format).dequantize(F32).any()


def test_tiny_nvfp4_weights_do_not_underflow_in_fp16(trained):
    exact = trained(64, 64)
    exact *= 1e-4 / exact.abs().max()
    decoded = quant.quantize(exact, "nvfp4").dequantize(torch.float16).float()
    assert (decoded - exact).norm() / exact.norm() < 0.1


def test_a_given_scale_is_used_and_saturates():
    values = torch.tensor([[1.0, -3.0, 1000.0, -1000.0]])
    assert quant.quantize(values, "float8_e4m3fn", scale=0.5).dequantize(F32).tolist() == [[1, -3, 224, -224]]
    assert quant.quantize(values, "int8", scale=0.5).dequantize(F32).tolist() == [[1, -3, 63.5, -64]]
    assert quant.quantize(values, "nvfp4", scale=2.0).tensors["weight_scale_2"] == 2
    for bad in (0.0, float("nan"), "auto"):
        with pytest.raises(ValueError, match="scale must be"):
            quant.quantize(values, "nvfp4", scale=bad)


@pytest.mark.parametrize("format", quant.WRITABLE_FORMATS)
def test_stochastic_rounding_is_seeded_and_unbiased(trained, format):
    exact = trained(16, 64)
    draws = torch.stack([quant.quantize(exact, format, seed=seed).dequantize(F32) for seed in range(64)])
    assert torch.equal(draws[0], quant.quantize(exact, format, seed=0).dequantize(F32))
    nearest = quant.quantize(exact, format).dequantize(F32)
    assert (draws.mean(dim=0) - exact).norm() < 0.35 * (nearest - exact).norm()


def test_decoding_in_chunks_or_on_another_device_changes_no_bit(packed, any_format, device, monkeypatch):
    weight = packed(any_format, (300, 256))
    whole = weight.dequantize(F32)
    monkeypatch.setattr(packed_module, "DECODE_CHUNK", 100 * 256)
    moved = weight.with_tensors({suffix: tensor.to(device) for suffix, tensor in weight.tensors.items()})
    assert torch.equal(moved.dequantize(F32).cpu(), whole)
    assert torch.equal(moved.dequantize(torch.bfloat16).cpu(), whole.bfloat16())


@pytest.mark.parametrize("format", quant.WRITABLE_FORMATS)
def test_quantizing_in_chunks_changes_no_bit(trained, format, monkeypatch):
    exact = trained(300, 192)
    whole = quant.quantize(exact, format).dequantize(F32)
    monkeypatch.setattr(packed_module, "DECODE_CHUNK", 100 * 192)
    assert torch.equal(quant.quantize(exact, format).dequantize(F32), whole)


@pytest.mark.gpu
@pytest.mark.parametrize("format", quant.WRITABLE_FORMATS)
def test_quantizers_give_the_same_bytes_on_the_gpu(trained, format):
    exact = trained(130, 512)
    on_gpu = quant.quantize(exact.cuda(), format).dequantize(F32)
    assert torch.equal(on_gpu.cpu(), quant.quantize(exact, format).dequantize(F32))


def test_rows_of_an_embedding(packed, any_format):
    table = packed(any_format)
    index = torch.tensor([[47, 0], [5, 5]])
    rows = table.take_rows(index)
    if any_format in ("nvfp4", "mxfp8") or any_format.endswith("_blockwise"):
        assert rows is None
    else:
        assert torch.equal(rows.dequantize(F32), table.dequantize(F32)[index.flatten()])


def test_an_expert_is_a_view_of_its_bank(packed, any_format):
    bank = packed(any_format, (3, 40, 256))
    expert = bank.expert(2)
    assert expert.shape == (40, 256)
    assert torch.equal(expert.dequantize(F32), bank.dequantize(F32)[2])
    assert expert.tensors["weight"].data_ptr() == bank.tensors["weight"][2].data_ptr()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_fit_crops_padding_and_nothing_else(trained, format):
    exact = quant.quantize(trained(33, 50), format)
    from_file = exact.layout.read(exact.tensors, {})
    assert from_file.shape != (33, 50)
    assert torch.equal(from_file.fit((33, 50)).dequantize(F32), exact.dequantize(F32))
    for wrong in [(33, 65), (33, 25), (16, 64)]:
        with pytest.raises(ValueError, match=r"the model needs \[\d+, \d+\]"):
            from_file.fit(wrong)


def test_requantize_keeps_the_format_the_options_and_the_smoothing(trained, packed):
    exact = trained(32, 256)
    smoothing = torch.linspace(0.5, 2, 256)
    like = quant.quantize(exact / smoothing, "int8_convrot")
    like = like.with_tensors({**like.tensors, "pre_quant_scale": smoothing})
    again = quant.requantize(like, exact * 2)
    assert again.options == like.options and again.tensors.keys() == like.tensors.keys()
    assert error(again, exact * 2) < 0.01
    assert quant.requantize(packed("gguf_q4_0", (32, 256)), exact).is_plain


@pytest.mark.parametrize(("format", "most_error"), [("nvfp4", 0.12), ("int8_convrot", 0.01)])
def test_requantize_serves_an_input_that_was_smoothed_to_zero(trained, format, most_error):
    exact, smoothing = trained(32, 256), torch.ones(256)
    smoothing[:2] = 0
    like = quant.quantize(exact, format)
    like = like.with_tensors({**like.tensors, "pre_quant_scale": smoothing})
    patched = like.dequantize(F32)
    patched[:, 0] = exact[:, 0]
    assert error(quant.requantize(like, patched), patched) < most_error


def test_a_new_format_is_one_class_and_one_registration(write, marker):
    class Offset(quant.Layout):
        name = "uint8_offset"
        required = ("weight", "weight_offset")

        @classmethod
        def read(cls, tensors, options):
            return quant.PackedWeight(cls, tuple(tensors["weight"].shape), tensors)

        @classmethod
        def decode(cls, weight):
            return weight.tensors["weight"].float() - weight.tensors["weight_offset"]

    path = write(
        {
            "a.weight": torch.tensor([[1, 200]], dtype=torch.uint8),
            "a.weight_offset": torch.tensor(100.0),
            "a.comfy_quant": marker({"format": Offset.name}),
        }
    )
    quant.register_layout_class(Offset.name, Offset)
    try:
        assert quant.open_checkpoint(path).entries["a.weight"].dequantize(F32).tolist() == [[-99, 100]]
    finally:
        del quant.QUANT_ALGOS[Offset.name]
