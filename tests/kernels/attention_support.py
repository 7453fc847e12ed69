"""What the tests of dense and of sparse attention share."""

import pytest
import torch

from paged_quant.quant.attention import Int8Attention, plan_attention
from paged_quant.quant.attention.twin import TwinCodes
from paged_quant.quant.kernels.attention import MMA, WGMMA
from paged_quant.tests.kernels.support import BF16, GPU, normal


class Route:
    def __init__(self, name):
        self.name, self.device = name, torch.device("cpu") if name == "twin" else GPU
        if name != "twin" and torch.cuda.get_device_capability() < (8, 0):
            pytest.skip("needs sm_80")
        if name == "wgmma" and torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs Hopper")

    def plan(self, head, dtype):
        plan = plan_attention(head, dtype, self.device, capability=(8, 0) if self.name == "mma" else None)
        assert plan.kernel == f"int8 {self.name}"
        return plan

    def twin(self, head, dtype):
        keys = (WGMMA[head] if self.name == "wgmma" else MMA).keys
        return Int8Attention("twin", head, dtype, lambda problem: TwinCodes(problem, keys))

    def __call__(self, q, k, v, scale=None, bias=None):
        q, k, v, bias = (each if each is None else each.to(self.device) for each in (q, k, v, bias))
        return self.plan(q.shape[3], q.dtype)(q, k, v, scale, bias).cpu()


KERNELS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("mma", "wgmma")]


def inputs(tokens=150, keys=300, heads=2, key_heads=None, head=128, dtype=BF16, items=1):
    shapes = (tokens, heads), *[(keys, key_heads or heads)] * 2
    return [normal(items, *shape, head, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


def exact(q, k, v, scale=None, bias=None):
    k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], 2) for each in (k, v))
    q, k, v = (each.double().transpose(1, 2) for each in (q, k, v))
    logits = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    logits += 0 if bias is None else bias[:, None, None]
    return (logits.softmax(3) @ v).transpose(1, 2).flatten(2)
