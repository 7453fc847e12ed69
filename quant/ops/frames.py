"""Convolutions of frames that have their border, and the passes between them: on a GPU, or as twins."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from .. import frames as twins
from ..frames import CHUNK, Frames, Window
from ..kernels import convolution as int8_kernels
from ..kernels import frames as kernels
from ..kernels.card import AMPERE, Card, describe

#: From a contiguous input [items, frames, lines, pixels, channels] into a result whose frames are contiguous.
Convolve = Callable[[Tensor, Tensor], None]

_HALVES = torch.bfloat16, torch.float16
# A layer with fewer channels is a first or a last one, where rounding shows most and saves least.
_FEWEST_FOR_INT8 = 64


def write(frames: Frames, out: Tensor, window: Window = Window()) -> None:  # noqa: B008
    if out.is_cuda:
        kernels.write(frames, out, window, describe(out.device))
    else:
        twins.write(frames, out, window)


def group_factors(
    frames: Frames, items: int, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """[2, items, channels] in f32, with which a group norm is `x * [0] + [1]`."""
    if not frames.operands[0].is_cuda:
        return twins.group_factors(frames, items, groups, weight, bias, eps)
    return kernels.group_factors(
        frames, items, groups, weight, bias, eps, describe(frames.operands[0].device)
    )


def takes_int8(
    shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> bool:
    """For a weight [outputs, channels, frames, lines, pixels]."""
    outputs, channels, depth, *taps = shape
    is_usual = taps == [3, 3] and depth <= int8_kernels.MOST_DEPTH and stride == (1, 1, 1)
    has_kernel = device.type == "cpu" or (_gains(describe(device)) and dtype in _HALVES)
    return is_usual and has_kernel and channels % CHUNK == 0 and min(outputs, channels) >= _FEWEST_FOR_INT8


def _gains(card: Card) -> bool:
    """On the data centres' cards, cuDNN has instructions for floats that are as quick as mma is in int8."""
    return card.generation >= AMPERE and not card.is_for_data_centres


def bind_int8(weight: Tensor) -> Convolve:
    """For a contiguous [outputs, frames, lines, pixels, channels] that `takes_int8`."""
    taps = weight.flatten(1, 3)[None]
    if not weight.is_cuda:
        codes = twins.line_codes(taps)
        return _by_items(lambda x, out: twins.convolve_codes(twins.line_codes(x), codes, out))
    card = describe(weight.device)
    packed = int8_kernels.Int8Weight.of(int8_kernels.line_codes(taps, card))
    return _by_items(
        lambda x, out: int8_kernels.convolve_codes(int8_kernels.line_codes(x, card), packed, out, card)
    )


def _by_items(convolve: Convolve) -> Convolve:
    def run(x: Tensor, out: Tensor) -> None:
        for item in range(len(x)):
            convolve(x[item], out[item])

    return run


def bind_floats(weight: Tensor, stride: tuple[int, ...]) -> Convolve:
    """For the same weight. It runs on torch's own library, which is quickest with the channels last."""
    is_flat = weight.shape[1] == stride[0] == 1
    taps, steps = (weight[:, 0].movedim(3, 1), stride[1:]) if is_flat else (weight.movedim(4, 1), stride)
    # With some versions of cuDNN, torch would take a clip in halves to a far slower kernel of its own.
    asks_cudnn = weight.dtype in _HALVES and torch.backends.cudnn.is_acceptable(weight)
    plain = functional.conv2d if is_flat else functional.conv3d
    settings = (0,) * len(steps), steps, (1,) * len(steps), 1, torch.backends.cudnn.benchmark, False, False

    def convolve(x: Tensor, out: Tensor) -> None:
        x = (x.flatten(0, 1) if is_flat else x).movedim(-1, 1)
        y = torch.cudnn_convolution(x, taps, *settings) if asks_cudnn else plain(x, taps, None, steps)
        out.copy_(y.movedim(1, -1).view(out.shape))

    return convolve
