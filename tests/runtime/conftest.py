import gc

import pytest
import torch
from torch import nn

from paged_quant import runtime

PAGE = 2 << 20
WIDTH = 512


class Network(nn.Module):
    """Residual blocks of 2 MiB of bf16 weights each. `only` picks the blocks that run, and their order."""

    def __init__(self, blocks, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(64, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
            )
            for _ in range(blocks)
        )
        self.to(torch.bfloat16).requires_grad_(False)

    def forward(self, tokens, only=None):
        x = self.embed(tokens)
        for index in range(len(self.blocks)) if only is None else only:
            x = x + self.blocks[index](x)
        return x


@pytest.fixture
def network():
    return lambda blocks=8, seed=0: Network(blocks, seed)


@pytest.fixture
def paged(device, network):
    """Builds a network and pages it; returns both."""
    models = []

    def build(blocks=8, seed=0, **options):
        module = network(blocks, seed)
        models.append(runtime.page_module(module, device, page_size=PAGE, **options))
        return module, models[-1]

    yield build
    for model in models:
        model.close()
    gc.collect()


@pytest.fixture
def tokens(device):
    return torch.arange(48, device=device).view(2, 24)


@pytest.fixture
def error():
    def relative(value, reference):
        value, reference = value.float().cpu(), reference.float().cpu()
        return float((value - reference).norm() / reference.norm())

    return relative
