"""Comparisons that say where they fail, and a layer with everything that a layer can have."""

import pytest
import torch

from paged_quant.harness.packed_weights import on_device
from paged_quant.quant.kernels.card import describe
from paged_quant.quant.kernels.gemm import RINGS, AmpereGemm
from paged_quant.quant.kernels.gemm_hopper import TILES, HopperGemm
from paged_quant.quant.ops import LowRank, Request, native
from paged_quant.quant.ops.arithmetic import Arithmetic
from paged_quant.quant.ops.planner import plan_first_of

EVERY_TILE = (*RINGS, *TILES)
GPU = torch.device("cuda", 0)
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def plan_of_tile(weight, tile):
    """The int8 matmul with this tile alone, be it a `Ring` for mma or a `Tile` for wgmma."""
    kind, card = AmpereGemm if tile in RINGS else HopperGemm, describe(GPU)
    if card.target < 80 or (kind is HopperGemm and card.target != 90):
        pytest.skip("the card cannot run this kernel")
    request = Request(weight, BF16, card, Arithmetic("int8", ""))
    return native.plan_with(kind(native.operands_of(request), card, (tile,)), request)


def assert_same_bits(actual, expected):
    """Any NaN equals any other: processors differ in which one they make."""
    actual, expected = actual.cpu(), expected.cpu()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[actual.itemsize]
    wrong = (actual.view(bits) != expected.view(bits)) & ~(actual.float().isnan() & expected.float().isnan())
    if wrong.any():
        places = wrong.nonzero()
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{len(places)} of {wrong.numel()} values differ, from {first} to {places[-1].tolist()}: "
            f"{actual[first].item()!r} is not {expected[first].item()!r}; error {error(actual, expected):.2g}"
        )


def error(actual, expected):
    expected = expected.cpu().double()
    return ((actual.cpu().double() - expected).norm() / expected.norm()).item()


def normal(*shape, dtype=BF16, size=1.0, seed=0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * size).to(dtype)


def plan_in_fp8(weight, dtype, device, capability, kernels="auto"):
    """The weight as it is stored, on a card where `auto` may prefer int8."""
    return plan_first_of(
        [Arithmetic("fp8", "")], Request(weight, dtype, describe(device, capability)), kernels
    )


class Layer:
    def __init__(self, weight, dtype=BF16, rank=0, bias=True):
        n, k = weight.shape
        self.weight, self.dtype = weight, dtype
        self.bias = normal(n, dtype=dtype, size=0.2, seed=1) if bias else None
        down, up = (
            normal(rank, k, dtype=dtype, size=k**-0.5, seed=2),
            normal(n, rank, dtype=dtype, size=0.1, seed=3),
        )
        self.low_rank = LowRank(down, up) if rank else None

    def bind(self, plan, device):
        bias = None if self.bias is None else self.bias.to(device)
        low_rank = self.low_rank and LowRank(*(part.to(device) for part in self.low_rank))
        arguments = (on_device(self.weight.tensors, device), bias, low_rank)
        linear = plan.bind(*arguments)
        return lambda x, _alive=arguments: linear(x)

    def exact(self, x):
        x = x.cpu().double()
        y = x @ self.weight.dequantize(F32).double().T
        if self.low_rank:
            y += x @ self.low_rank.down.double().T @ self.low_rank.up.double().T
        return y if self.bias is None else y + self.bias
