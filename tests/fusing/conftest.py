import gc

import pytest
import torch
from torch import nn

from paged_quant import runtime


@pytest.fixture(autouse=True)
def inference():
    with torch.inference_mode():
        yield


@pytest.fixture
def paged(device):
    """Gives streamed linear layers of these (inputs, outputs), and their model."""
    # An earlier test's model may be collected in mid-block. Its finalizer would run the waiting work early.
    gc.collect()
    made = []

    def build(*sizes, dtype=torch.float32, **options):
        torch.manual_seed(0)
        module = nn.ModuleList(nn.Linear(*size, dtype=dtype) for size in sizes)
        model = runtime.page_module(module, device, watermark_bytes=0, page_size=2 << 20, **options)
        made.append((module, model))
        return list(module), model

    yield build
    for _, model in made:
        model.close()
