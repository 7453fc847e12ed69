"""The passes between convolutions, and the int8 convolution: twins against torch, kernels against twins."""

import pytest
import torch
from torch.nn import functional

from paged_quant.quant import frames as twins
from paged_quant.quant.formula import FIRST, rms_norm
from paged_quant.quant.frames import BORDERS, Frames, Window
from paged_quant.quant.kernels import convolution
from paged_quant.quant.kernels import frames as kernels
from paged_quant.quant.kernels.card import describe
from paged_quant.quant.ops import frames
from paged_quant.tests.kernels.support import F16, F32, GPU, assert_same_bits, error, normal


def operand(values):
    """From five axes to nine."""
    return values[:, :, None, :, None, :, None, :, None]


@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize("channels", [3, 96])
def test_a_window_has_the_border_that_torch_pads_with(device, border, channels):
    x = normal(2, 3, 7, 301, channels).to(device)
    padded = functional.pad(x.movedim(4, 1), (2, 1, 1, 2, 0, 0), border.replace("zeros", "constant"))
    expected = functional.pad(padded.movedim(1, 4), (0, -channels % 8))
    for first, end in ((0, 10), (0, 1), (4, 10)):
        out = torch.full_like(expected[1:, 1:, first:end], torch.nan, memory_format=torch.contiguous_format)
        frames.write(Frames(FIRST, (operand(x),)), out, Window(1, 1, first - 1, -2, border))
        assert_same_bits(out, expected[1:, 1:, first:end])


@pytest.mark.parametrize("channels", [8, 96, 160, 1024, 2048])
def test_a_norm_of_each_pixel_may_be_written_over_its_input(device, channels):
    x, weight = normal(1, 2, 3, 77, channels, dtype=F16).to(device), normal(channels, dtype=F32).to(device)
    expected = functional.silu(functional.rms_norm(x.float(), (channels,), weight, 1e-3))
    formula = "silu", ("mul", rms_norm(FIRST, ("number", 0)), ("operand", 1))
    frames.write(Frames(formula, (operand(x), operand(weight.expand_as(x))), (1e-3,)), x)
    assert error(x, expected) < 3e-4


def test_channels_are_dealt_out_to_finer_pixels(device):
    x = normal(1, 2, 5, 9, 64).to(device)
    dealt = x.view(1, 2, 5, 9, 8, 2, 2, 2).permute(0, 1, 5, 2, 6, 3, 7, 4)
    out = x.new_empty(1, 8, 4, 10, 18).movedim(1, 4)
    frames.write(Frames(FIRST, (dealt[..., None],)), out)
    assert_same_bits(out, dealt.reshape(out.shape))


@pytest.mark.parametrize(("channels", "groups"), [(6, 2), (128, 32), (2560, 32)])
def test_a_group_norms_factors_hold_far_from_zero(device, channels, groups):
    x = (normal(1, 3, 9, 700 if channels < 1000 else 33, channels, dtype=F32) + 10).to(device)
    weight, bias = (normal(channels, dtype=F32, seed=seed).to(device) for seed in (1, 2))
    factors, offsets = frames.group_factors(Frames(FIRST, (operand(x),)), 3, groups, weight, bias, 1e-6)
    expected = functional.group_norm(
        x[0].movedim(3, 1).double(), groups, weight.double(), bias.double(), 1e-6
    )
    assert error(x[0] * factors[:, None, None] + offsets[:, None, None], expected.movedim(1, 3)) < 5e-5


# Channels, outputs, frames of taps, and the input's frames, lines and pixels
SIZES = [(96, 96, 3, 4, 7, 131), (64, 80, 1, 2, 40, 5), (384, 192, 2, 2, 3, 3), (160, 128, 1, 1, 9, 300)]


def convolved(device, size):
    channels, outputs, depth, count, lines, pixels = size
    # Lines differ in size, and one is empty.
    x = normal(1, count, lines, pixels, channels, dtype=F16) * torch.arange(lines).half()[:, None, None]
    weight = normal(outputs, depth, 3, 3, channels, dtype=F16, size=0.02, seed=1)
    whole = torch.full(
        (1, count - depth + 1, lines, pixels - 2, outputs), torch.nan, dtype=F16, device=device
    )
    frames.bind_int8(weight.to(device))(x.to(device), whole[:, :, 1:-1])
    assert whole[:, :, [0, -1]].isnan().all()
    return whole[:, :, 1:-1], x, weight


@pytest.mark.parametrize("size", SIZES)
def test_the_int8_twin_errs_as_eight_bits_do(size):
    result, x, weight = convolved(torch.device("cpu"), size)
    expected = functional.conv3d(x.movedim(4, 1).float(), weight.movedim(4, 1).float()).movedim(1, 4)
    assert 0.005 < error(result, expected) < 0.014


@pytest.mark.gpu
@pytest.mark.parametrize("size", SIZES)
def test_the_int8_kernels_match_their_twins(size):
    expected, x, _ = convolved(torch.device("cpu"), size)
    codes = convolution.line_codes(x[0].to(GPU), describe(GPU))
    for found, right in zip(codes, twins.line_codes(x[0]), strict=True):
        assert_same_bits(found, right)
    assert error(convolved(GPU, size)[0], expected) < 1e-4


def test_an_operand_for_the_channels_is_loaded_once_for_all_of_a_threads_pixels():
    x = torch.empty(1, 2, 3, 40, 64, device="meta")
    own = Frames(("mul", FIRST, ("operand", 1)), (operand(x), operand(x[0, 0, 0, 0].expand_as(x))))
    assert kernels.kind_of(own, x).operands == ((F32, True, 1), (F32, True, 0))
